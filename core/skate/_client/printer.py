"""Prints workers' output in the driver, and hands their log records to its `logging`."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import sys
from itertools import groupby

from skate._wire.framing import Decoder
from skate._wire.output import Logged, Notice, Output, ToPrinter

logger = logging.getLogger("skate")


def print_until_closed(descriptor: int) -> None:
    with contextlib.suppress(ConnectionError):
        for messages in Decoder[ToPrinter](ToPrinter).batches(descriptor):
            for is_error, run in groupby(messages, key=lambda message: getattr(message, "is_error", None)):
                with contextlib.suppress(Exception):  # a closed stream or a broken handler must not stall workers
                    if is_error is None:
                        for message in run:
                            _log(message)
                    else:
                        _write(is_error, "".join(message.text for message in run if isinstance(message, Output)))
    os.close(descriptor)


def _write(is_error: bool, text: str) -> None:
    stream = sys.stderr if is_error else sys.stdout
    encoding = getattr(stream, "encoding", None) or "utf-8"
    stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
    stream.flush()


def _log(message: ToPrinter) -> None:
    if isinstance(message, Notice):
        logger.warning("%s", message.text)
    elif isinstance(message, Logged):
        try:
            fields = json.loads(message.record)
        except ValueError:  # another process wrote into the middle of it
            _write(True, f"{message.prefix}{message.record.decode(errors='replace')}\n")
            return
        target = logging.getLogger(fields["name"])
        was_shown = fields.pop("was_shown")
        if target.isEnabledFor(fields["levelno"]) and (target.hasHandlers() or not was_shown):
            target.handle(logging.makeLogRecord(fields | {"msg": message.prefix + fields["msg"]}))
