"""The methods of `multiprocessing.Pool`, which cut work into chunks for its workers."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import skate
from skate._checks import is_count
from skate.util._standard import chunked, cluster_cpus
from skate.util.multiprocessing._results import AsyncResult, Callback, IMapIterator
from skate.util.multiprocessing._workers import PoolWorker, Workers

__all__ = ["AsyncResult", "Pool"]

T = TypeVar("T")

_RemoteWorker = skate.remote(PoolWorker)


class Pool:
    """`processes` actors, by default one for each CPU of the cluster. `ray_remote_args` are their options."""

    def __init__(
        self,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] | None = None,
        maxtasksperchild: int | None = None,
        context: None = None,
        ray_address: str | None = None,
        ray_remote_args: Mapping[str, Any] | None = None,
    ) -> None:
        for name, count in (("processes", processes), ("maxtasksperchild", maxtasksperchild)):
            if count is not None:
                is_count(1)(name, count)
        if initializer is not None and not callable(initializer):
            raise TypeError(f"initializer must be a function, not {initializer!r}.")
        if context is not None:
            raise ValueError("Skate's Pool does not support context: its workers are actors. Leave it out.")
        worker = _RemoteWorker.options(**ray_remote_args or {})
        if not skate.is_initialized():
            skate.init(ray_address, ignore_reinit_error=True)
        self._processes = processes or cluster_cpus()
        start_actor = functools.partial(worker.remote, initializer, tuple(initargs or ()))
        self._workers = Workers(self._processes, start_actor, maxtasksperchild)
        self._is_open = True
        weakref.finalize(self, self._workers.close)

    def apply(
        self,
        func: Callable[..., T],
        args: Iterable[Any] | None = None,
        kwds: Mapping[str, Any] | None = None,
        *,
        kwargs: Mapping[str, Any] | None = None,
    ) -> T:
        value: T = self.apply_async(func, args, kwds, kwargs=kwargs).get()
        return value

    def apply_async(
        self,
        func: Callable[..., Any],
        args: Iterable[Any] | None = None,
        kwds: Mapping[str, Any] | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
        *,
        kwargs: Mapping[str, Any] | None = None,
    ) -> AsyncResult:
        """`kwds` is the standard library's name for the keyword arguments, and `kwargs` is Ray's."""
        self._check_open()
        result = AsyncResult(callback, error_callback, is_single=True)
        function = functools.partial(func, **kwds or {}, **kwargs or {})
        self._workers.add(function, [[() if args is None else tuple(args)]], result)
        return result

    def map(self, func: Callable[[Any], T], iterable: Iterable[Any], chunksize: int | None = None) -> list[T]:
        return self.starmap(func, zip(iterable), chunksize)

    def map_async(
        self,
        func: Callable[[Any], Any],
        iterable: Iterable[Any],
        chunksize: int | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> AsyncResult:
        return self.starmap_async(func, zip(iterable), chunksize, callback, error_callback)

    def starmap(
        self, func: Callable[..., T], iterable: Iterable[Iterable[Any]], chunksize: int | None = None
    ) -> list[T]:
        values: list[T] = self.starmap_async(func, iterable, chunksize).get()
        return values

    def starmap_async(
        self,
        func: Callable[..., Any],
        iterable: Iterable[Iterable[Any]],
        chunksize: int | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> AsyncResult:
        calls = list(iterable)
        if chunksize is None:
            chunksize = max(1, math.ceil(len(calls) / (4 * self._processes)))
        result = AsyncResult(callback, error_callback)
        self._add(func, calls, chunksize, result)
        return result

    def imap(self, func: Callable[[Any], Any], iterable: Iterable[Any], chunksize: int | None = 1) -> IMapIterator:
        result = IMapIterator(ordered=True)
        self._add(func, zip(iterable), 1 if chunksize is None else chunksize, result)
        return result

    def imap_unordered(
        self, func: Callable[[Any], Any], iterable: Iterable[Any], chunksize: int | None = 1
    ) -> IMapIterator:
        result = IMapIterator(ordered=False)
        self._add(func, zip(iterable), 1 if chunksize is None else chunksize, result)
        return result

    def close(self) -> None:
        """Accept no more work, and end the workers once they have done the rest."""
        self._is_open = False
        self._workers.close()

    def terminate(self) -> None:
        """Kill the workers. Unfinished results get an error."""
        self._is_open = False
        self._workers.terminate()

    def join(self) -> None:
        if self._is_open:
            raise ValueError("The Pool is still running. Call close() or terminate() before join().")
        self._workers.join()

    def __enter__(self) -> Pool:
        self._check_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.terminate()

    def _add(
        self,
        func: Callable[..., Any],
        calls: Iterable[Iterable[Any]],
        chunksize: int,
        result: AsyncResult | IMapIterator,
    ) -> None:
        self._check_open()
        is_count(1)("chunksize", chunksize)
        self._workers.add(skate.put(func), chunked(calls, chunksize), result)

    def _check_open(self) -> None:
        if not self._is_open:
            raise ValueError("The Pool is not running: it has been closed or terminated.")
