"""What workers write, on its way through the node to their driver."""

from __future__ import annotations

from typing import TypeAlias

from skate._wire.messages import Message

# A worker slips these into its own output, each followed by the rest of a line. They keep their place among the
# lines that its C libraries and subprocesses write there.
MARK = b"\0skate:"
LABEL = MARK + b"L"
"""Names the function or actor that the following lines are from."""
RECORD = MARK + b"R"
"""The fields of a `logging.LogRecord`, in JSON."""


class Output(Message):
    is_error: bool
    text: str


class Logged(Message):
    prefix: str
    record: bytes


class Notice(Message):
    text: str


ToPrinter: TypeAlias = Output | Logged | Notice
