"""Carries errors across Ray, and gives Ray's own errors Skate's classes."""

from __future__ import annotations

import contextlib
import pickle
from typing import Any

import ray

from skate import exceptions
from skate._ray.tables import Table
from skate._ray.values import Values
from skate.exceptions import RayActorError, RayError, RayTaskError
from skate.util._failures import capture

Retryable = RuntimeError
"""Of the errors that a worker raises, Ray is told to retry these alone.

Those errors have built-in classes, since a worker may meet one among its arguments before it has Skate.
"""

_CONSTRUCTOR_ERRORS = Table("skate-constructor-errors")
"""By actor. Ray itself keeps only their text."""
_KEPT_BYTES = 64 * 1024

_RENAMED = {"LocalRayletDiedError": "NodeDiedError", "RpcError": "RaySystemError"}


def carry(values: Values, name: str, error: BaseException, retry: bool = False) -> Exception:
    """What a worker raises in place of an error from the user's code."""
    text, cause = capture(name, error)
    carrier = (Retryable if retry else Exception)(text)
    vars(carrier)["skate"] = "RayTaskError", text, name, values.pack(cause, "the exception")
    return carrier


def carry_own(kind: type[RayError], text: str) -> Exception:
    """What a worker raises for its caller to get one of Skate's errors."""
    carrier = Exception(text)
    vars(carrier)["skate"] = kind.__name__, text
    return carrier


def record_constructor_error(actor_id: str, carrier: Exception) -> None:
    _, text, name, cause = vars(carrier)["skate"]
    if type(cause) is bytes and len(record := pickle.dumps((text, name, cause))) <= _KEPT_BYTES:
        _CONSTRUCTOR_ERRORS.put(actor_id, record)


def translate(error: Any, values: Values | None = None) -> Exception:
    """The error that Skate raises for one of Ray's."""
    if isinstance(error, ray.exceptions.RayTaskError):
        cause = error.cause
        if values is not None and (carried := vars(cause).get("skate")):
            kind, text, *details = carried
            return _task_error(values, text, *details) if details else _own(kind, text)
        if isinstance(cause, ray.exceptions.RayError):
            return translate(cause, values)
        return RayTaskError(getattr(error, "function_name", "a task"), str(error), cause).as_instanceof_cause()
    kinds = (_RENAMED.get(kind.__name__, kind.__name__) for kind in type(error).__mro__)
    kind, text = next(kind for kind in kinds if kind in exceptions.__all__), str(error)
    if kind == "ActorDiedError" and "placement group was removed" in text:
        kind = "ActorPlacementGroupRemoved"
    translated = _own("RaySystemError" if kind == "RayError" else kind, text)
    if isinstance(translated, RayActorError) and values is not None and getattr(error, "actor_init_failed", False):
        with contextlib.suppress(ray.exceptions.RayError):
            if record := _CONSTRUCTOR_ERRORS.get(error.actor_id):
                translated.cause = _task_error(values, *pickle.loads(record))
    return translated


def _own(kind: str, text: str) -> Exception:
    error: Exception = getattr(exceptions, kind)(text)
    return error


def _task_error(values: Values, text: str, *details: Any) -> RayTaskError:
    name, packed = details
    try:
        cause = values.unpack(packed)
    except Exception as error:
        cause = RayError(f"{text}\nThe exception could not be unpickled here: {error!r}")
    return RayTaskError(name, text, cause).as_instanceof_cause()
