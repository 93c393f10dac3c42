"""A `concurrent.futures.Executor` whose calls are tasks. Any thread may use it."""

from __future__ import annotations

import atexit
import concurrent.futures
import contextlib
import functools
import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, ParamSpec, TypeVar

import skate
from skate._checks import is_count
from skate._session import connected_engine, running_engine
from skate.util._standard import call_each, chunked, cluster_cpus, original_error

P = ParamSpec("P")
T = TypeVar("T")


class Executor(concurrent.futures.Executor):
    """Runs up to `max_workers` calls at once, by default one for each CPU of the cluster. `options` are a task's.

    The other calls wait here rather than in the cluster, which is why `Future.cancel` can promise that they never ran.
    """

    def __init__(self, max_workers: int | None = None, **options: Any) -> None:
        if max_workers is not None:
            is_count(1)("max_workers", max_workers)
        if "num_returns" in options:
            raise ValueError("An Executor cannot take num_returns: each call has one future.")
        self._task = skate.remote(executor_call, **options)
        self._max_workers = max_workers or cluster_cpus()  # libraries such as Dask read this attribute
        self._changed = threading.Condition()
        self._waiting: deque[tuple[Future[Any], Callable[[], skate.ObjectRef[Any]]]] = deque()
        self._running: dict[Future[Any], skate.ObjectRef[Any] | None] = {}
        self._is_shut_down = self._is_aborted = False

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        running_engine()
        future: Future[T] = Future()
        with self._changed:
            if self._is_shut_down:
                raise RuntimeError("Cannot submit to an Executor after its shutdown().")
            self._waiting.append((future, functools.partial(self._task.remote, fn, *args, **kwargs)))
            _busy.add(self)
        self._start_calls()
        return future

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        **newer: Any,
    ) -> Iterator[T]:
        """Each task takes `chunksize` calls. Arguments that later Pythons add, such as `buffersize`, are passed on."""
        is_count(1)("chunksize", chunksize)
        if chunksize == 1:
            return super().map(fn, *iterables, timeout=timeout, **newer)
        chunks = chunked(zip(*iterables, strict=False), chunksize)
        results = super().map(functools.partial(call_each, fn), chunks, timeout=timeout, **newer)
        return itertools.chain.from_iterable(results)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._changed:
            self._is_shut_down = True
            waiting = [future for future, _ in self._waiting] if cancel_futures else []
        for future in waiting:
            future.cancel()
        self._start_calls()
        if wait:
            with self._changed:
                self._changed.wait_for(lambda: not self._waiting and not self._running)

    def _abort(self) -> None:
        """Shut down, and interrupt the running calls too."""
        self._is_aborted = True
        self.shutdown(wait=False, cancel_futures=True)
        with self._changed:
            running = list(filter(None, self._running.values()))
        for ref in running if skate.is_initialized() else ():
            skate.cancel(ref)

    def _start_calls(self) -> None:
        while call := self._take_next():
            future, start = call
            try:
                connected_engine()  # after skate.shutdown(), .remote() would start a new cluster
                ref = start()
            except BaseException as error:
                future.set_exception(error)
                with self._changed:
                    del self._running[future]
                if not isinstance(error, Exception):
                    raise
            else:
                self._running[future] = ref
                if self._is_aborted and skate.is_initialized():  # `_abort` may have looked before there was a ref
                    skate.cancel(ref)
                ref.future().add_done_callback(functools.partial(self._finish, future))

    def _take_next(self) -> tuple[Future[Any], Callable[[], skate.ObjectRef[Any]]] | None:
        with self._changed:
            while self._waiting and (len(self._running) < self._max_workers or self._waiting[0][0].cancelled()):
                future, start = self._waiting.popleft()
                if future.set_running_or_notify_cancel():
                    self._running[future] = None
                    return future, start
            if not self._running:
                _busy.discard(self)
                self._changed.notify_all()
            return None

    def _finish(self, future: Future[Any], source: Future[Any]) -> None:
        if (error := source.exception()) is None:
            future.set_result(source.result())
        else:
            future.set_exception(original_error(error))
        with self._changed:
            del self._running[future]
        self._start_calls()


def executor_call(fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    return fn(*args, **kwargs)


_busy: set[Executor] = set()


@atexit.register
def _finish_pending_calls() -> None:
    """A program does not end before its futures have. This runs before Skate's own, earlier, exit hook."""
    with contextlib.suppress(KeyboardInterrupt):
        for executor in list(_busy):
            executor.shutdown()


os.register_at_fork(after_in_child=_busy.clear)
