"""A worker's standard streams and log records, which its node relays to the driver."""

from __future__ import annotations

import contextlib
import functools
import json
import logging
import os
import sys
from collections.abc import Mapping
from typing import Any

from skate._wire.output import LABEL, RECORD

_label = ""
_levels: Mapping[str, int] = {}


class _Forwarder(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            fields = {name: value for name, value in vars(record).items() if name not in ("args", "exc_info")}
            fields["msg"] = record.getMessage()
            if record.exc_info:
                fields["exc_text"] = logging.Formatter().formatException(record.exc_info)
            fields["was_shown"] = self._has_company(logging.getLogger(record.name))
            _write(2, RECORD + json.dumps(fields, default=repr, skipkeys=True).encode())
        except Exception:
            self.handleError(record)

    def _has_company(self, logger: logging.Logger) -> bool:
        if any(not isinstance(handler, _Forwarder | logging.NullHandler) for handler in logger.handlers):
            return True
        return logger.parent is not None and self._has_company(logger.parent)


def install() -> None:
    for number, name in ((1, "stdout"), (2, "stderr")):
        stream = open(number, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    set_label("worker")
    forwarder = _Forwarder()
    logging.root.addHandler(forwarder)
    basic_config = logging.basicConfig

    @functools.wraps(basic_config)
    def configure(**options: Any) -> None:
        """With the forwarder in place it would do nothing. A task that sets up logging gets what it asks for."""
        logging.root.removeHandler(forwarder)
        basic_config(**options)

    logging.basicConfig = configure


def set_label(name: str) -> None:
    global _label
    if name != _label:
        _label = name
        line = LABEL + f"{' '.join(name.split())} pid={os.getpid()}".encode(errors="replace")
        with contextlib.suppress(OSError):  # a task has closed them
            _write(1, line)
            _write(2, line)


def set_levels(levels: Mapping[str, int]) -> None:
    global _levels
    for name in {*levels, *_levels}:
        if levels.get(name) != _levels.get(name):
            logging.getLogger(name).setLevel(levels.get(name, logging.NOTSET))
    _levels = levels


def flush() -> None:
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    except Exception:  # a task has closed or replaced them
        pass


def _write(descriptor: int, line: bytes) -> None:
    rest = memoryview(line + b"\n")
    while rest:
        rest = rest[os.write(descriptor, rest) :]
