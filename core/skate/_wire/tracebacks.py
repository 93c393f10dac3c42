"""Formats an exception that users' code raised, and the stacks of code that is running."""

from __future__ import annotations

import itertools
import os
import sys
import threading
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
    unshown_notes = getattr(error, "__notes__", []) if sys.version_info < (3, 11) else []
    return "\n".join(["".join(summary.format()).rstrip(), *unshown_notes])


def format_stacks() -> str:
    """What this process's threads are running, without Skate's frames. One that runs no user's code is left out."""
    names, parts = {thread.ident: thread.name for thread in threading.enumerate()}, []
    for ident, top in sys._current_frames().items():
        frames = [frame for frame in traceback.extract_stack(top) if not frame.filename.startswith(_OWN_FILES)]
        if shown := list(itertools.dropwhile(_is_pythons, frames)):
            parts.append(f"Thread {names.get(ident, ident)}:\n{''.join(traceback.format_list(shown))}")
    return "".join(parts)


def _is_pythons(frame: traceback.FrameSummary) -> bool:
    is_standard = frame.filename.startswith(os.path.dirname(os.__file__)) and "-packages" not in frame.filename
    return is_standard or frame.filename.startswith(("<frozen", "<string>"))
