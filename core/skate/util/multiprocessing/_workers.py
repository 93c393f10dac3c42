"""A pool's actors, each fed by a thread of the pool's process with one chunk at a time."""

from __future__ import annotations

import functools
import itertools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from queue import SimpleQueue
from typing import Any, NamedTuple

import skate
from skate._session import connected_engine
from skate.actor import ActorHandle
from skate.exceptions import RayActorError, TaskCancelledError
from skate.util._standard import call_each, original_error
from skate.util.multiprocessing._results import AsyncResult, IMapIterator, Outcome

Calls = list[Iterable[Any]]
"""The positional arguments of several calls."""


class PoolWorker:
    def __init__(self, initializer: Callable[..., object] | None, initargs: tuple[Any, ...]) -> None:
        if initializer is not None:
            initializer(*initargs)
        self._globals = _copied_globals(initializer)

    def run(self, function: Callable[..., Any], calls: Calls) -> list[Any]:
        """Each function from a script arrives with its own copy of the globals. It must see the initializer's."""
        scope = _copied_globals(function)
        if scope.get("__name__") != self._globals.get("__name__"):
            return call_each(function, calls)
        scope.update(self._globals)
        try:
            return call_each(function, calls)
        finally:
            self._globals.update({name: scope[name] for name in self._globals.keys() & scope.keys()})


def _copied_globals(function: object) -> dict[str, Any]:
    """The globals of a function that was pickled by value. An imported one shares its module's already."""
    while isinstance(function, functools.partial):
        function = function.func
    scope: dict[str, Any] = getattr(function, "__globals__", {})
    return {} if scope is getattr(sys.modules.get(scope.get("__name__", "")), "__dict__", None) else scope


class _Chunk(NamedTuple):
    function: object
    calls: Calls
    number: int
    result: AsyncResult | IMapIterator


class Workers:
    def __init__(self, count: int, start_actor: Callable[[], ActorHandle[Any]], chunks_each: int | None) -> None:
        self._start_actor, self._chunks_each = start_actor, chunks_each
        self._jobs: SimpleQueue[Iterator[_Chunk] | None] = SimpleQueue()
        self._chunks = itertools.chain.from_iterable(iter(self._jobs.get, None))
        self._taking = threading.Lock()
        self._staffing = threading.Lock()
        self._is_terminated = False
        self._actors = {seat: start_actor() for seat in range(count)}
        self._threads = [
            threading.Thread(target=self._serve, args=(seat,), name="skate-pool", daemon=True) for seat in range(count)
        ]
        for thread in self._threads:
            thread.start()

    def add(self, function: object, chunks: Iterable[Calls], result: AsyncResult | IMapIterator) -> None:
        """`chunks` is read only as workers become free. `function` may be a ref to one."""
        self._jobs.put(self._numbered(function, chunks, result))

    def close(self) -> None:
        """End each worker once no work is left. A finalizer may call this."""
        self._jobs.put(None)

    def terminate(self) -> None:
        with self._staffing:
            self._is_terminated = True
            actors, self._actors = self._actors, {}
        self.close()
        for actor in actors.values() if skate.is_initialized() else ():
            skate.kill(actor)

    def join(self) -> None:
        for thread in self._threads:
            thread.join()

    def _numbered(
        self, function: object, chunks: Iterable[Calls], result: AsyncResult | IMapIterator
    ) -> Iterator[_Chunk]:
        count = 0
        try:
            for calls in chunks:
                self._check_running()
                yield _Chunk(function, calls, count, result)
                count += 1
        except Exception as error:
            result._deliver(count, error)
            count += 1
        result._expect(count)

    def _serve(self, seat: int) -> None:
        served = 0
        while chunk := self._take():
            outcome = self._run(seat, chunk)
            served += 1
            if served == self._chunks_each or isinstance(outcome, RayActorError):
                served = 0
                self._dismiss(seat)
            chunk.result._deliver(chunk.number, outcome)
            del chunk, outcome  # or they would stay in memory while the pool is idle
        self._dismiss(seat)

    def _take(self) -> _Chunk | None:
        with self._taking:
            return next(self._chunks, None)

    def _run(self, seat: int, chunk: _Chunk) -> Outcome:
        try:
            with self._staffing:
                self._check_running()
                if seat not in self._actors:
                    self._actors[seat] = self._start_actor()
                actor = self._actors[seat]
            values: list[Any] = actor.run.remote(chunk.function, chunk.calls).future().result()
        except Exception as error:
            return original_error(error)
        return values

    def _dismiss(self, seat: int) -> None:
        with self._staffing:
            self._actors.pop(seat, None)

    def _check_running(self) -> None:
        connected_engine()  # after skate.shutdown(), a new actor would start a new cluster
        if self._is_terminated:
            raise TaskCancelledError("The Pool was terminated before this call began.")
