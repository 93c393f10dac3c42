"""`skate.map`: an ordered, lazy, parallel map that chooses its own chunk size."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from typing import Any, NamedTuple, TypeVar, overload

from skate import _engine
from skate._api import cluster_resources, get
from skate._checks import is_count, is_flag
from skate._refs import ObjectRef, _completer
from skate._session import running_engine
from skate.exceptions import RaySystemError, RayTaskError
from skate.remote_function import RemoteFunction
from skate.util._failures import capture
from skate.util._progress import ProgressBar

T = TypeVar("T")

_CHUNK_SECONDS = 0.02
"""Long enough that a task's own cost is about a hundredth of it, and short enough to keep the workers even."""
_BYTES_PER_SECOND = 1e9
"""About how fast results are stored."""
_LARGEST_CHUNK = 4096
_TASKS_PER_SLOT = 4
_PER_ITEM_OPTIONS = ("retry_exceptions", "timeout_s", "max_calls")
"""These would mean something else if they applied to a chunk."""


@overload
def map(
    fn: RemoteFunction[..., T],
    items: Iterable[Any],
    *,
    chunk_size: int | None = None,
    max_in_flight: int | None = None,
    progress: bool = False,
) -> Generator[T, None, None]: ...
@overload
def map(
    fn: Callable[[Any], T],
    items: Iterable[Any],
    *,
    chunk_size: int | None = None,
    max_in_flight: int | None = None,
    progress: bool = False,
) -> Generator[T, None, None]: ...
def map(
    fn: Any,
    items: Iterable[Any],
    *,
    chunk_size: int | None = None,
    max_in_flight: int | None = None,
    progress: bool = False,
) -> Generator[Any, None, None]:
    """Yield `fn(item)` for each item, in order, computed by tasks. `fn` is a plain function or a remote one.

    Nothing runs until the first result is asked for. From then on, at most `max_in_flight` tasks of `chunk_size`
    items are ahead of the caller. Closing or dropping the iterator cancels them.
    """
    for name, count in (("chunk_size", chunk_size), ("max_in_flight", max_in_flight)):
        if count is not None:
            is_count(1)(name, count)
    is_flag("progress", progress)
    if not callable(fn) or hasattr(fn, "remote") != isinstance(fn, RemoteFunction):
        raise TypeError(f"map() takes a plain or remote function, not {fn!r}. For actors, see skate.util.ActorPool.")
    task = fn if isinstance(fn, RemoteFunction) else RemoteFunction(fn, {})
    if task._routine.returns != 1 or task._routine.parameters.is_generator:
        raise ValueError(
            f"map() needs one result for each item, but {task.__name__} is a generator or has num_returns."
        )
    task._routine.parameters.check((None,), {})
    if option := next((name for name in _PER_ITEM_OPTIONS if task._given.get(name)), None):
        if chunk_size not in (None, 1):
            raise ValueError(f"{task.__name__} has {option}, which applies to each item, so chunk_size can only be 1.")
        chunk_size = 1
    total = len(items) if isinstance(items, Sized) else None
    return _results(task, iter(items), total, chunk_size, max_in_flight, progress)


class ChunkSizer:
    """Decides how many items the next task takes, from what earlier ones cost."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._size = 1

    def record(self, count: int, seconds: float) -> None:
        # A few quick items prove little about the rest, so the size grows by steps, though it shrinks at once.
        affordable = int(_CHUNK_SECONDS * count / max(seconds, 1e-9))
        self._size = max(1, min(affordable, max(self._size, 4 * count), _LARGEST_CHUNK))

    def size(self, remaining: int | None) -> int:
        """Chunks shrink towards a known end, so that the workers finish together."""
        return self._size if remaining is None else max(1, min(self._size, remaining // (2 * self._slots)))


class _Batch(NamedTuple):
    values: list[Any]
    seconds: float
    failure: tuple[str, Any] | None
    """The traceback and exception of the item that follows `values`."""


class _OverChunk:
    """Stands in for the user's function, so that it is sent once and its tasks keep their name."""

    def __init__(self, function: Callable[[Any], Any], name: str) -> None:
        self._function = function
        self.__name__ = name

    def __call__(self, *items: Any) -> _Batch:
        values, began = [], time.perf_counter()
        try:
            for item in items:
                values.append(self._function(item))
        except Exception as error:
            return _Batch(values, 0, capture(self.__name__, error))
        # Results that are quick to make may still be large. The first one stands for the rest.
        size_bytes = len(values) * _size_of(values[0])
        return _Batch(values, time.perf_counter() - began + size_bytes / _BYTES_PER_SECOND, None)


def _size_of(value: object) -> int:
    size = getattr(value, "nbytes", None)
    return size if isinstance(size, int) else sys.getsizeof(value, 0)


def _results(
    task: RemoteFunction[..., Any],
    items: Iterator[Any],
    total: int | None,
    chunk_size: int | None,
    max_in_flight: int | None,
    progress: bool,
) -> Generator[Any, None, None]:
    engine, slots = running_engine(), _slots(task)
    is_chunked = chunk_size != 1
    if is_chunked:
        task = RemoteFunction(_OverChunk(task._function, task.__name__), task._given)
    sizer, submitted = ChunkSizer(slots), 0
    in_flight: deque[tuple[ObjectRef[Any], float]] = deque()
    input_error: Exception | None = None
    bar = ProgressBar(task.__name__, total) if progress else None
    run_later = _completer()
    try:
        while True:
            while input_error is None and len(in_flight) < (max_in_flight or _TASKS_PER_SLOT * slots):
                began = time.perf_counter()
                chunk, input_error = _take(items, chunk_size or sizer.size(total and total - submitted))
                if not chunk:
                    break
                in_flight.append((task.remote(*chunk), time.perf_counter() - began))
                submitted += len(chunk)
            if not in_flight:
                break
            result, sending_s = get(in_flight[0][0]), in_flight.popleft()[1]
            batch: _Batch = result if is_chunked else _Batch([result], 0, None)
            # Time spent here counts too, or chunks of large or slow-coming items would grow out of bounds.
            sizer.record(len(batch.values), batch.seconds + sending_s)
            if bar:
                bar.advance(len(batch.values))
            yield from batch.values
            if batch.failure:
                raise RayTaskError(task.__name__, *batch.failure).as_instanceof_cause()
        if input_error:
            raise input_error
    finally:
        # The garbage collector may run this anywhere, even inside the engine, so another thread does the cancelling.
        if in_flight:
            run_later(functools.partial(_cancel, engine, [ref for ref, _ in in_flight]))
        if bar:
            bar.close()


def _take(items: Iterator[Any], count: int) -> tuple[list[Any], Exception | None]:
    """An error in the input is held back, so that the results before it still arrive."""
    chunk: list[Any] = []
    try:
        chunk.extend(itertools.islice(items, count))
    except Exception as error:
        return chunk, error
    return chunk, None


def _slots(task: RemoteFunction[..., Any]) -> int:
    """How many of these tasks the cluster can run at once."""
    total = cluster_resources()
    demand = task._routine.options.demand(for_actor=False) or {"CPU": 1}
    return max(1, min(math.floor(total.get(name, 0) / amount) for name, amount in demand.items()))


def _cancel(engine: _engine.Engine, refs: list[ObjectRef[Any]]) -> None:
    with contextlib.suppress(RaySystemError):  # Skate has shut down, which ended them anyway
        for ref in reversed(refs):  # the last first, or each freed worker would start the next
            engine.cancel(ref, False, True)
