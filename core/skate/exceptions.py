"""The errors that Skate raises. They keep Ray's names, so existing `except` clauses catch them."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

from skate._wire.errors import Portable, clone_as

__all__ = [
    "ActorAlreadyExistsError",
    "ActorDiedError",
    "ActorPlacementGroupRemoved",
    "ActorUnavailableError",
    "ActorUnschedulableError",
    "AuthenticationError",
    "GetTimeoutError",
    "NodeDiedError",
    "ObjectLostError",
    "ObjectStoreFullError",
    "OutOfDiskError",
    "OutOfMemoryError",
    "OwnerDiedError",
    "RayActorError",
    "RayError",
    "RaySystemError",
    "RayTaskError",
    "RuntimeEnvSetupError",
    "TaskCancelledError",
    "TaskPlacementGroupRemoved",
    "TaskTimeoutError",
    "TaskUnschedulableError",
    "WorkerCrashedError",
]


class RayError(Exception):
    """The base of every error that the runtime raises."""


class RayTaskError(RayError):
    """A task or method raised `cause`. Where Python allows, this is an instance of the cause's class too."""

    def __init__(self, function_name: str, traceback_str: str, cause: BaseException) -> None:
        Exception.__init__(self, traceback_str)
        self.function_name = function_name
        self.traceback_str = traceback_str
        self.cause = cause

    def __str__(self) -> str:
        return self.traceback_str

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.function_name, self.traceback_str, Portable(self.cause))

    def as_instanceof_cause(self) -> RayTaskError:
        """Return this error as an instance of both `RayTaskError` and the class of its cause."""
        cause = self.cause
        # SystemExit and KeyboardInterrupt ended the task. They should not silently end its caller too.
        if isinstance(self, type(cause)) or not isinstance(cause, Exception):
            return self
        try:
            both: RayTaskError = clone_as(_joint_class(type(cause)), cause)  # type: ignore[arg-type]
            vars(both).update(function_name=self.function_name, traceback_str=self.traceback_str, cause=cause)
        except Exception:  # the class refuses subclasses
            return self
        return both


@functools.lru_cache(maxsize=256)
def _joint_class(cause_class: type[Exception]) -> type[RayTaskError]:
    def __getattr__(self: RayTaskError, name: str) -> Any:
        if name != "cause":
            with contextlib.suppress(Exception):  # anything but AttributeError would break the printing of it
                return getattr(self.cause, name)
        raise AttributeError(f"{cause_class.__name__!r} object has no attribute {name!r}")

    name = f"RayTaskError({cause_class.__name__})"
    return type(name, (RayTaskError, cause_class), {"__module__": __name__, "__getattr__": __getattr__})


def _restore(function_name: str, traceback_str: str, cause: BaseException) -> RayTaskError:
    return RayTaskError(function_name, traceback_str, cause).as_instanceof_cause()


class RayActorError(RayError):
    """An actor could not answer a call."""

    may_have_started: bool = True
    """False only when the call certainly never began, so that it is safe to make again."""

    cause: BaseException | None = None
    """What the actor's constructor raised, if that is why."""


class ActorDiedError(RayActorError):
    """The actor died."""


class ActorUnavailableError(RayActorError):
    """The actor cannot be reached for now."""


class ActorPlacementGroupRemoved(ActorDiedError):
    """The actor's placement group was removed."""


class ActorUnschedulableError(RayError):
    """The actor asks for something that the cluster does not have."""


class ActorAlreadyExistsError(ValueError, RayError):
    """The name is taken."""


class TaskUnschedulableError(RayError):
    """The task or placement group asks for something that the cluster does not have."""


class TaskPlacementGroupRemoved(RayError):
    """The task's placement group was removed."""


class TaskCancelledError(RayError):
    """The task was cancelled."""


class TaskTimeoutError(RayError, TimeoutError):
    """The task ran past its `timeout_s`, and its worker was stopped."""


class GetTimeoutError(RayError, TimeoutError):
    """`get` stopped waiting. The tasks go on."""


class WorkerCrashedError(RayError):
    """The task's process died, and no retries are left."""


class OutOfMemoryError(RayError):
    """The task or actor was stopped because its node ran short of memory."""


class ObjectStoreFullError(RayError):
    """Neither shared memory nor the spill file has room."""


class OutOfDiskError(ObjectStoreFullError):
    """Shared memory has no room, and the disk that objects spill to is full."""


class ObjectLostError(RayError):
    """The object's value no longer exists."""


class OwnerDiedError(ObjectLostError):
    """The node that kept track of the object has died."""


class RuntimeEnvSetupError(RayError):
    """The `runtime_env` could not be prepared."""


class RaySystemError(RayError):
    """The runtime is not running, or has been taken past one of its limits."""


class NodeDiedError(RaySystemError):
    """A node that the call depends on has died."""


class AuthenticationError(RayError, ConnectionError):
    """The cluster refused the token."""
