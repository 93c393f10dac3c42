"""Formats an exception that users' code raised."""

from __future__ import annotations

import os
import traceback

_OWN_FILES = os.path.dirname(os.path.dirname(__file__)) + os.sep


def format_traceback(error: BaseException) -> str:
    """Without Skate's own frames."""
    try:
        return _format(error)
    except Exception:  # its `__getattr__` raises something other than AttributeError, say
        stand_in = type(type(error).__name__, (Exception,), {"__module__": type(error).__module__})(*error.args)
        return _format(stand_in.with_traceback(error.__traceback__))


def _format(error: BaseException) -> str:
    summary = traceback.TracebackException.from_exception(error)
    parts = [summary]
    for part in parts:
        part.stack[:] = [frame for frame in part.stack if not frame.filename.startswith(_OWN_FILES)]
        parts += filter(None, [part.__cause__, part.__context__, *(getattr(part, "exceptions", None) or ())])
    return "".join(summary.format()).rstrip()
