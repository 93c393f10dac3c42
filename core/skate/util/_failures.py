"""Describes an error that is caught before it reaches a worker, in the way that the worker would have."""

from __future__ import annotations

import os

from skate._wire.errors import Portable
from skate._wire.pickling import survives
from skate._wire.tracebacks import format_traceback
from skate.exceptions import RayError, RayTaskError


def capture(name: str, error: BaseException) -> tuple[str, Portable]:
    """Return the text and, to be pickled, the cause of a `RayTaskError`."""
    text = f"{name}() raised an exception (pid={os.getpid()}):\n{format_traceback(error)}"
    cause = error.cause if isinstance(error, RayTaskError) else error
    error.__traceback__ = None  # its frames would keep the call's arguments and results alive
    return text, Portable(cause if survives(type(cause)) else RayError(repr(cause)), survives)
