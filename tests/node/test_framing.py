import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from skate._wire import messages as m
from skate._wire.framing import Decoder, FrameError, frame

ids = st.binary(min_size=1, max_size=16)
values = st.binary() | st.builds(m.Parcel, st.binary(), st.lists(ids))
messages = st.one_of(
    st.builds(m.Put, ids, values),
    st.builds(m.Submit, ids, ids, values, st.lists(ids), st.none() | ids),
    st.builds(m.Holds, st.dictionaries(ids, st.booleans())),
    st.builds(m.Ask, st.integers(0, 2**63), st.builds(m.KvGet, st.text())),
)


@given(st.lists(st.lists(messages)), st.integers(1, 200))
def test_messages_survive_any_cutting_of_the_stream(batches, step):
    stream, decoder = b"".join(map(frame, batches)), Decoder(m.ToNode)
    decoded = [
        message for start in range(0, len(stream), step) for message in decoder.feed(stream[start : start + step])
    ]
    assert decoded == [message for batch in batches for message in batch]


def check_is_refused_or_well_typed(stream):
    with contextlib.suppress(FrameError):
        assert all(isinstance(message, m.ToNode) for message in Decoder(m.ToNode).feed(stream))


@given(st.binary())
def test_arbitrary_bytes_are_refused_or_well_typed(body):
    check_is_refused_or_well_typed(body)
    check_is_refused_or_well_typed(len(body).to_bytes(4, "big") + body)


@given(st.lists(messages, min_size=1), st.lists(st.tuples(st.integers(0), st.integers(0, 255)), min_size=1))
def test_a_damaged_frame_is_refused_or_well_typed(batch, damage):
    stream = bytearray(frame(batch))
    for position, byte in damage:
        stream[position % len(stream)] = byte
    check_is_refused_or_well_typed(bytes(stream))


@pytest.mark.parametrize(
    "stream",
    [b"\xff\xff\xff\xff", (100_000).to_bytes(4, "big") + b"\x91" * 100_000, b"\0\0\0\5\xdd\xff\xff\xff\xff"],
    ids=["oversized", "deeply nested", "an array that claims billions of items"],
)
def test_a_frame_cannot_make_the_node_wait_or_allocate(stream):
    with pytest.raises(FrameError):
        Decoder(m.ToNode).feed(stream)
