"""Keeps one stage's tasks running, and hands their blocks on in order.

A stage is a generator that pulls from the one before it. It starts tasks only while it is being pulled from and has
room, which is all the back-pressure that there is, and closing it stops them.
"""

from __future__ import annotations

import contextlib
import statistics
import time
from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import skate
from skate import exceptions
from skate.data._execution.blocks import Block, Call, Ingredient, Origin, Payload, count_bytes
from skate.data._execution.crews import Crew, Ref, Stream
from skate.data._execution.demands import Demand
from skate.data._execution.stats import StageStats
from skate.data._execution.worker import Report

if TYPE_CHECKING:
    from skate.data._execution.run import Run

_TICK_S = 0.1
_STRAGGLER_TIMES, _STRAGGLER_LEAST_S = 3, 0.5
_CRASHES = (exceptions.WorkerCrashedError, exceptions.RayActorError, exceptions.NodeDiedError)
_CRASHES_AND_SHORTAGES = (*_CRASHES, exceptions.OutOfMemoryError)


@dataclass(eq=False)
class _Job:
    call: Call
    attempts: list[Ref] = field(default_factory=list)
    failures: int = 0
    blocks: list[Block] | None = None


@dataclass
class _Attempt:
    job: _Job
    stream: Stream
    began: float


@dataclass
class Dispatcher:
    run: Run
    stats: StageStats
    work: Ref
    demand: Demand
    crew: Crew
    width: int
    budget_bytes: float
    """How much may be under way or waiting to be taken."""
    starts_slowly: bool

    def __post_init__(self) -> None:
        self._window: deque[_Job] = deque()
        self._waiting: deque[_Job] = deque()
        self._running: dict[Ref, _Attempt] = {}
        self._durations: deque[float] = deque(maxlen=100)
        self._finished_bytes = self._typical_bytes = self._delivered = 0

    def results(self, calls: Iterator[Call]) -> Generator[list[Block]]:
        """Each call's blocks."""
        patience_s = 0.0
        try:
            while True:
                # Two in for one out fills the window, without a slow input holding back what is ready.
                has_launched = self._launch(calls) and (self._launch(calls) or True)
                if not self._window:
                    return
                if self._window[0].blocks is None:
                    self._collect(0 if has_launched else _TICK_S)
                else:
                    yield self._deliver()
        except exceptions.RayError:
            patience_s = _TICK_S  # the other tasks are likely to be failing at this very moment
            raise
        finally:
            self._stop(patience_s)

    def _launch(self, calls: Iterator[Call]) -> bool:
        if not self._waiting and self._may_grow() and (call := next(calls, None)):
            self._window.append(job := _Job(call))
            self._waiting.append(job)
        if not (self._waiting and self.crew.has_room(len(self._running))):
            return False
        self._attempt(self._waiting.popleft())
        return True

    def _may_grow(self) -> bool:
        if not self._window:
            return True
        if self.starts_slowly and len(self._window) > self._delivered:
            return False
        if len(self._running) >= 2 * self.width:
            return False
        expected = self._finished_bytes + self._typical_bytes * (len(self._running) + 1)
        is_bounded = self.budget_bytes < float("inf")
        return not is_bounded or (expected <= self.budget_bytes and len(self._window) < 4 * self.width)

    def _attempt(self, job: _Job) -> None:
        self.stats.note_start()
        stream = self.crew.launch(job.call)
        job.attempts.append(ended := stream.completed())
        self._running[ended] = _Attempt(job, stream, time.monotonic())

    def _deliver(self) -> list[Block]:
        blocks = self._window.popleft().blocks
        assert blocks is not None
        self._finished_bytes -= count_bytes(blocks)
        self._delivered += 1
        return blocks

    def _collect(self, timeout_s: float) -> None:
        self.run.tick()
        # Room is taken up only for a waiting job. Without one, its ref would stay ready, and end every wait at once.
        room = self.crew.awaited() if self._waiting else []
        ready, _ = skate.wait([*self._running, *room], timeout=timeout_s, fetch_local=False)
        if ready and ready[0] in self._running:
            self._conclude(ready[0])
        elif self.demand.speculative:
            self._back_up()

    def _conclude(self, ended: Ref) -> None:
        attempt = self._running.pop(ended)
        job = attempt.job
        job.attempts.remove(ended)
        try:
            *refs, last = attempt.stream
            report = skate.get(last)
        except exceptions.RayError as error:
            _ignore(ended)
            self.crew.note_end(attempt.stream, error)
            if not job.attempts:
                self._retry(job, error)
            return
        self.crew.note_end(attempt.stream, None)
        _cancel([self._running.pop(rival).stream for rival in job.attempts], 0)
        job.blocks = self._blocks(job.call, refs, report)
        job.call = Call()  # which frees its inputs
        self._typical_bytes = count_bytes(job.blocks)
        self._finished_bytes += self._typical_bytes
        self._durations.append(sum(report.seconds))
        self.stats.note_report(report)

    def _retry(self, job: _Job, error: exceptions.RayError) -> None:
        cause = error.cause if isinstance(error, exceptions.RayTaskError) else error
        chosen = self.demand.retry_exceptions
        was_lost = isinstance(cause, exceptions.ObjectLostError) and bool(job.call.inputs)
        is_chosen = cause is not error and (chosen is True or isinstance(cause, chosen or ()))
        if not (was_lost or is_chosen or isinstance(error, _CRASHES_AND_SHORTAGES)):
            raise error
        # An actor's death also fails the call that was queued behind the culprit.
        job.failures += getattr(error, "may_have_started", True)
        if 0 <= self.demand.max_retries < job.failures:
            sources = sorted({name for block in job.call.inputs for name in block.sources})
            sources += getattr(job.call.opener, "sources", [])
            rows = f", on rows from {', '.join(sources[:5])}" if sources else ""
            raise error from RuntimeError(f"The stage {self.stats.name} failed {job.failures} times{rows}.")
        if was_lost:
            self.run.restore([block.payload for block in job.call.inputs], error)
        self.stats.retries += 1
        self._waiting.append(job)

    def _back_up(self) -> None:
        """Start a second copy of the oldest task, if it is far slower than its peers and a worker is idle."""
        if self._durations and len(self._running) < self.width:
            overdue = time.monotonic() - max(_STRAGGLER_LEAST_S, _STRAGGLER_TIMES * statistics.median(self._durations))
            late = (one.job for one in self._running.values() if one.began < overdue and len(one.job.attempts) == 1)
            if job := next(late, None):
                self.stats.backups += 1
                self._attempt(job)

    def _blocks(self, call: Call, refs: list[Ref], report: Report) -> list[Block]:
        ingredients = [
            Ingredient(one.payload.origin or one.payload, one.payload.index, one.span) for one in call.inputs
        ]
        rows = [output.rows for output in report.outputs]
        origin = Origin(self.stats.name, self.work, self.demand, call.opener, ingredients, rows).kept()
        blocks = [
            Block(Payload(ref, report.node, origin, index), *output)
            for index, (ref, output) in enumerate(zip(refs, report.outputs, strict=True))
        ]
        return blocks[0].divide(call.parts) if len(blocks) == 1 and call.parts > 1 else blocks

    def _stop(self, patience_s: float) -> None:
        running, self._running = self._running, {}
        self._window.clear()
        self._waiting.clear()
        # The cluster may have gone before an abandoned iterator does.
        with contextlib.suppress(exceptions.RayError):
            if skate.is_initialized():
                _cancel([attempt.stream for attempt in running.values()], patience_s)
                self.crew.dismiss()


def _cancel(streams: list[Stream], patience_s: float) -> None:
    """A task may fail before its cancellation reaches it, so the errors of those that end in time are read."""
    if not (ends := {stream.completed(): stream for stream in streams}):
        return
    for stream in streams:
        skate.cancel(stream)
    for ended in skate.wait(list(ends), num_returns=len(ends), timeout=patience_s, fetch_local=False)[0]:
        for last in list(ends[ended])[-1:]:
            _ignore(last)


def _ignore(ref: skate.ObjectRef[Any]) -> None:
    """An error that nobody reads is logged."""
    with contextlib.suppress(exceptions.RayError):
        skate.get(ref)
