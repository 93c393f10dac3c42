"""What the stand-ins for the standard library's pools have in common."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import skate
from skate._session import running_engine
from skate.exceptions import RayTaskError

T = TypeVar("T")


class RemoteTraceback(Exception):
    """Shows where in a worker an error was raised."""


def original_error(error: BaseException) -> BaseException:
    """The exception as the task raised it, caused by its traceback there, as the standard pools deliver it."""
    if not isinstance(error, RayTaskError):
        return error
    error.cause.__cause__ = RemoteTraceback(error.traceback_str)
    return error.cause


def cluster_cpus() -> int:
    """How many workers a pool has by default. It starts Skate if need be."""
    running_engine()
    return max(1, int(skate.cluster_resources().get("CPU", 1)))


def chunked(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    while chunk := list(itertools.islice(remaining, size)):
        yield chunk


def call_each(function: Callable[..., T], calls: Iterable[Iterable[Any]]) -> list[T]:
    return [function(*args) for args in calls]
