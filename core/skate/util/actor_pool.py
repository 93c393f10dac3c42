"""Spreads calls over a set of actors, one call to each at a time. A pool belongs to one thread."""

from __future__ import annotations

import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import skate
from skate._checks import check_timeout
from skate.actor import ActorHandle

__all__ = ["ActorPool"]

V = TypeVar("V")
Submitter = Callable[[ActorHandle[Any], V], Any]


@dataclass(eq=False)
class _Job:
    fn: Submitter[Any]
    value: Any
    ref: Any = None


class ActorPool:
    """Each `fn` takes an actor and a value, and returns a ref: `lambda actor, value: actor.work.remote(value)`."""

    def __init__(self, actors: Iterable[ActorHandle[Any]]) -> None:
        self._idle = deque(actors)
        self._waiting: deque[_Job] = deque()
        self._running: dict[_Job, ActorHandle[Any]] = {}
        self._finished: OrderedDict[_Job, None] = OrderedDict()
        self._unclaimed: OrderedDict[_Job, None] = OrderedDict()
        """Every job whose result has not been taken, in the order of submission."""

    def map(self, fn: Submitter[V], values: Iterable[V]) -> Iterator[Any]:
        """Submit every value now, and yield the results in the same order."""
        jobs = deque(self._add(fn, value) for value in values)

        def results() -> Iterator[Any]:
            while jobs:
                if (job := jobs.popleft()) in self._unclaimed:
                    yield self._result_of(job, None, False)

        return results()

    def map_unordered(self, fn: Submitter[V], values: Iterable[V]) -> Iterator[Any]:
        """Submit every value now, and yield the results as they come."""
        jobs = {self._add(fn, value) for value in values}

        def results() -> Iterator[Any]:
            while any(job in self._unclaimed for job in jobs):
                while (done := next((job for job in self._finished if job in jobs), None)) is None:
                    self._advance(None)
                jobs.remove(done)
                yield self._claim(done)

        return results()

    def submit(self, fn: Submitter[V], value: V) -> None:
        """Run `fn` with the next actor to be free. Take the result with `get_next` or `get_next_unordered`."""
        self._add(fn, value)

    def has_next(self) -> bool:
        """Whether any result has yet to be taken, finished or not."""
        return bool(self._unclaimed)

    def get_next(self, timeout: float | None = None, ignore_if_timedout: bool = False) -> Any:
        """Return the oldest result not yet taken. With `ignore_if_timedout`, a timeout also discards it."""
        return self._result_of(self._oldest(), check_timeout(timeout), ignore_if_timedout)

    def get_next_unordered(self, timeout: float | None = None, ignore_if_timedout: bool = False) -> Any:
        """Return the first result to finish. With `ignore_if_timedout`, a timeout also discards the oldest."""
        oldest, timeout = self._oldest(), check_timeout(timeout)
        if not self._finished and not self._advance(timeout):
            raise self._timed_out(oldest, ignore_if_timedout)
        return self._claim(next(iter(self._finished)))

    def has_free(self) -> bool:
        """Whether `submit` would start its call at once."""
        return bool(self._idle) and not self._waiting

    def pop_idle(self) -> ActorHandle[Any] | None:
        """Take an idle actor out of the pool, if there is one."""
        return self._idle.pop() if self.has_free() else None

    def push(self, actor: ActorHandle[Any]) -> None:
        """Add an actor to the pool."""
        if actor in self._idle or actor in self._running.values():
            raise ValueError(f"{actor!r} is already in this pool.")
        self._idle.append(actor)
        self._start_jobs()

    def _add(self, fn: Submitter[V], value: V) -> _Job:
        job = _Job(fn, value)
        self._unclaimed[job] = None
        self._waiting.append(job)
        self._start_jobs()
        return job

    def _start_jobs(self) -> None:
        while self._idle and self._waiting:
            job = self._waiting.popleft()
            try:
                job.ref = job.fn(self._idle[0], job.value)
                if not isinstance(job.ref, skate.ObjectRef | skate.ObjectRefGenerator):
                    raise TypeError(f"The pool's function must return what .remote() returns, not {job.ref!r}.")
            except BaseException:
                del self._unclaimed[job]
                raise
            job.value = None
            self._running[job] = self._idle.popleft()

    def _advance(self, timeout: float | None) -> bool:
        """Wait for any job to finish, and give its actor the next one. Return False if the time ran out first."""
        self._start_jobs()
        if not self._running:
            raise RuntimeError("This pool has work but no actors. Add one with push().")
        jobs = {job.ref: job for job in self._running}
        ready, _ = skate.wait(list(jobs), timeout=timeout)
        for ref in ready:
            self._idle.append(self._running.pop(jobs[ref]))
            self._finished[jobs[ref]] = None
        self._start_jobs()
        return bool(ready)

    def _oldest(self) -> _Job:
        if not self._unclaimed:
            raise StopIteration("Every result of this pool has been taken.")
        return next(iter(self._unclaimed))

    def _result_of(self, job: _Job, timeout: float | None, discard: bool) -> Any:
        deadline = None if timeout is None else time.monotonic() + timeout
        while job not in self._finished:
            if not self._advance(None if deadline is None else max(0, deadline - time.monotonic())):
                raise self._timed_out(job, discard)
        return self._claim(job)

    def _claim(self, job: _Job) -> Any:
        del self._finished[job], self._unclaimed[job]
        return skate.get(job.ref)

    def _timed_out(self, job: _Job, discard: bool) -> TimeoutError:
        if not discard:
            return TimeoutError("The pool's next result was not ready in time.")
        del self._unclaimed[job]
        self.push(self._running.pop(job))
        return TimeoutError("The pool's next result was not ready in time, and has been discarded.")
