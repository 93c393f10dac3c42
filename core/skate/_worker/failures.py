"""Describes an exception that users' code raised, for its caller."""

from __future__ import annotations

import contextlib
import os
import pickle

from skate._client.payloads import Kept, Payloads
from skate._processes import deleted_folder_note
from skate._wire.errors import Portable
from skate._wire.messages import Failure, Work
from skate._wire.pickling import survives
from skate._wire.tracebacks import format_traceback
from skate.exceptions import RayTaskError

_TEXT_CHARS = 1_000_000


class SetupError(Exception):
    """The worker's `runtime_env` is not as it was asked to be."""


def failure_of(error: BaseException, work: Work, payloads: Payloads, kept: Kept) -> Failure:
    if isinstance(error, SetupError):
        return Failure("RuntimeEnvSetupError", str(error))
    text = f"{work.name}() raised an exception (pid={os.getpid()}):\n{format_traceback(error)}"
    if note := deleted_folder_note():
        text = f"{text.rstrip()}\n{note}"
    if len(text) > _TEXT_CHARS:
        text = f"{text[: _TEXT_CHARS // 2]}\n[...]\n{text[-_TEXT_CHARS // 2 :]}"
    failure = Failure("RayTaskError", text.encode(errors="backslashreplace").decode(), function=work.name)
    cause = error.cause if isinstance(error, RayTaskError) else error
    with contextlib.suppress(Exception):  # the text alone must do
        failure.cause = payloads.pack(Portable(cause, survives), kept, "the exception")
    return failure


def is_retried(error: BaseException, work: Work) -> bool:
    if isinstance(work.retry_on, bool):
        return work.retry_on and isinstance(error, Exception)
    with contextlib.suppress(Exception):  # a class that cannot be imported here has not been raised here
        return isinstance(error, pickle.loads(work.retry_on))
    return False
