from hypothesis import given
from hypothesis import strategies as st

from skate._node.logs import Lines
from skate._wire.output import LABEL, RECORD, Logged, Output

STREAM = LABEL + "f pid=1\nnaïve\r\n\n10%\r20%\nhalf".encode() + RECORD + b"{}\n a line\ncut" + LABEL + b"g pid=1\nlast"


@given(st.integers(1, len(STREAM)))
def test_lines_are_whole_and_labelled_however_they_are_read(step):
    lines = Lines(is_error=False)
    chunks = [STREAM[start : start + step] for start in range(0, len(STREAM), step)]
    assert [message for chunk in [*chunks, b""] for message in lines.feed(chunk)] == [
        *(Output(False, f"(f pid=1) {text}\n") for text in ("naïve", "", "10%", "20%")),
        Logged("(f pid=1) ", b"{}"),
        Output(False, "(f pid=1) half a line\n"),
        Output(False, "(f pid=1) cut\n"),
        Output(False, "(g pid=1) last\n"),
    ]
