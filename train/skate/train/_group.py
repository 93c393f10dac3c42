"""A group of ranks that are placed, run and stopped together. Use it from one thread."""

from __future__ import annotations

import contextlib
import itertools
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import skate
from skate.exceptions import GetTimeoutError, RayError, RayTaskError
from skate.train._backend import Backend, UnusableSetup
from skate.train._config import ScalingConfig
from skate.train._delivery import Parcel
from skate.train._lockstep import REPORT, RETURNED, Lockstep, Pulse
from skate.train._merging import Files
from skate.train._metrics import ScoreError
from skate.train._rank import (
    COMPARING,
    PULSE_S,
    STORING,
    Arrival,
    CheckpointWanted,
    Compare,
    Event,
    Latest,
    Report,
    TrainWorker,
    Upload,
)
from skate.train._reservation import reserve
from skate.train._seats import Seat, assign_seats
from skate.train._session import TrainContext
from skate.train.error import WorkerGroupError

_ECHO_S = 5.0
"""How long a living rank gets to show the error that made its peers fail."""
_SILENCE_S = 60.0
"""How long the cluster gets to declare a silent rank dead."""
_CLOSING_S = 2.0

Ref = skate.ObjectRef[Any]


class HopelessError(WorkerGroupError):
    """A failure that a restart would only repeat."""


class Listener:
    """Hears what the ranks ask of the driver while they run."""

    def on_reports(self, reports: list[Report]) -> Sequence[Compare | Upload | ScoreError | None]:
        """All ranks have reported. Say what each is to do with its checkpoint, or to raise."""
        raise NotImplementedError

    def on_digests(self, digests: list[Files]) -> Sequence[Upload]:
        """All ranks have read the files that were to be compared."""
        raise NotImplementedError

    def on_parcels(self, parcels: list[Parcel]) -> tuple[Latest | None, ScoreError | None]:
        """All ranks have sent their files. Give the stored checkpoint, and any error that they are to raise."""
        raise NotImplementedError

    def pack_latest(self) -> Parcel:
        raise NotImplementedError


class WorkerGroup:
    def __init__(
        self,
        scaling: ScalingConfig,
        backend: Backend,
        context: TrainContext | None = None,
        runtime_env: Mapping[str, Any] | None = None,
    ) -> None:
        """Wait until the workers have been placed and know their ranks."""
        self._backend = backend
        self._home = skate.get_runtime_context().get_node_id()
        self._workers: list[Any] = []
        self.seats: list[Seat] = []
        self._unread: list[dict[Ref, int]] = []
        """The calls of the latest round that have not been read, by rank."""
        self._held = contextlib.ExitStack()
        try:
            self._start(scaling, context or TrainContext(), runtime_env)
        except BaseException:
            self.stop()
            raise

    def __len__(self) -> int:
        return len(self._workers)

    def __enter__(self) -> WorkerGroup:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def _start(self, scaling: ScalingConfig, context: TrainContext, runtime_env: Mapping[str, Any] | None) -> None:
        # Ranks that are forked on one node can share one import. A GPU or an environment may mean a fresh process.
        if not (scaling.use_gpu or runtime_env):
            skate.util.preload("skate.train", self._backend.package)
        actor: Any = skate.remote(concurrency_groups={"driver": 2})(TrainWorker)
        for options in self._held.enter_context(reserve(scaling)):
            self._workers.append(actor.options(runtime_env=runtime_env, **options).remote(self._backend))
        places = self._gather([worker.locate.remote() for worker in self._workers])
        if len({(place.node_id, place.pid) for place in places}) < len(places):
            raise ValueError(f"In local mode there is only one process ({os.getpid()}), so use num_workers=1.")
        seated = sorted(
            zip(assign_seats(places, self._home), self._workers, strict=True), key=lambda s: s[0].world_rank
        )
        self.seats, self._workers = [seat for seat, _ in seated], [worker for _, worker in seated]
        self._rendezvous = self._gather([worker.seat.remote(seat, context) for seat, worker in seated])[0]

    def run(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        """Call a function on every rank, and return their results. After a `WorkerGroupError`, stop the group."""
        return self.run_each(function, [args] * len(self))

    def run_each(
        self, function: Callable[..., Any], args: Sequence[Sequence[Any]], listener: Listener | None = None
    ) -> list[Any]:
        """Like `run`, with each rank's own arguments."""
        calls = {
            worker.run.remote(self._rendezvous, function, *own): rank
            for rank, (worker, own) in enumerate(zip(self._workers, args, strict=True))
        }
        watch = _Watch(self._workers, listener or Listener())
        self._unread = [calls, watch.listening]
        results: dict[int, Any] = {}
        while calls or watch.listening:
            for ref in skate.wait([*calls, *watch.listening], timeout=2 * PULSE_S)[0]:
                rank = calls[ref] if ref in calls else watch.listening[ref]
                try:
                    value = skate.get(ref)
                except RayError as error:
                    calls.pop(ref, None)
                    raise self._blame(rank, error, calls, watch.lockstep) from None
                if calls.pop(ref, None) is None:
                    watch.hear(ref, value)
                else:
                    results[rank] = value[0]
                    watch.lockstep.park(rank, RETURNED, value[1], time.monotonic())
            if verdict := watch.lockstep.verdict(time.monotonic()):
                raise _out_of_step(*verdict)
        return [results[rank] for rank in range(len(self))]

    def stop(self) -> None:
        workers, self._workers = self._workers, []
        try:
            with contextlib.suppress(RayError):
                if workers and skate.is_initialized():
                    self._end(workers)
        finally:
            with contextlib.suppress(RayError):  # the cluster itself may be what failed
                self._held.close()

    def _end(self, workers: list[Any]) -> None:
        try:
            if self.seats:
                first = self.seats[0].whereabouts
                is_in_driver = (first.node_id, first.pid) == (self._home, os.getpid())
                closing = {worker.close.remote(is_in_driver): rank for rank, worker in enumerate(workers)}
                list(_outcomes(closing, _CLOSING_S))
        finally:
            for worker in workers:
                skate.kill(worker)
        # An error that nobody reads is printed, and the peers' would bury the first cause.
        list(_outcomes({ref: rank for calls in self._unread for ref, rank in calls.items()}, _CLOSING_S))

    def _gather(self, refs: list[Ref]) -> list[Any]:
        self._unread = [calls := {ref: rank for rank, ref in enumerate(refs)}]
        for rank, outcome in _outcomes(calls, None):
            if isinstance(outcome, RayError):
                raise self._error(rank, outcome)
        return skate.get(refs)

    def _blame(self, rank: int, error: RayError, others: dict[Ref, int], lockstep: Lockstep) -> WorkerGroupError:
        """Find the first cause. A broken link often shows before the death, exception or return that broke it."""
        if not self._is_echo(error):
            return self._error(rank, error)
        pings = {worker.ping.remote(): peer for peer, worker in enumerate(self._workers)}
        progress = dict(_outcomes(pings, _SILENCE_S))
        for peer, outcome in itertools.chain(progress.items(), _outcomes(others, _ECHO_S)):
            if isinstance(outcome, RayError) and not self._is_echo(outcome):
                return self._error(peer, outcome)
            if isinstance(outcome, tuple):
                lockstep.park(peer, RETURNED, outcome[1], time.monotonic())
        if len(progress) == len(self) and (verdict := lockstep.desertion(progress)):
            return _out_of_step(verdict[0], f"{verdict[1]}\n{self._error(rank, error)}")
        return self._error(rank, error)

    def _is_echo(self, error: RayError) -> bool:
        return isinstance(error, RayTaskError) and self._backend.is_peer_failure(error.cause)

    def _error(self, rank: int, error: RayError) -> WorkerGroupError:
        who = "A worker"
        if self.seats:
            where = self.seats[rank].whereabouts
            who = f"Rank {rank} of {len(self)} (pid {where.pid} on {where.address})"
        if not isinstance(error, RayTaskError):
            return WorkerGroupError(f"{who} was lost. {error}", {rank: error})
        if isinstance(error.cause, UnusableSetup):
            return HopelessError(str(error.cause), {rank: error})
        kind = HopelessError if isinstance(error.cause, ScoreError) else WorkerGroupError
        return kind(f"{who} raised {type(error.cause).__name__}.\n{error}", {rank: error})


def _out_of_step(rank: int, message: str) -> HopelessError:
    return HopelessError(message, {rank: RuntimeError(message)})


def _outcomes(calls: dict[Ref, int], timeout_s: float | None) -> Iterator[tuple[int, Any]]:
    """Each call's rank with its value or error, as they come, until the time runs out."""
    with contextlib.suppress(GetTimeoutError):
        for ref in skate.as_completed(list(calls), timeout=timeout_s):
            try:
                outcome = skate.get(ref)
            except RayError as error:
                outcome = error
            yield calls[ref], outcome


class _Watch:
    """Keeps one call waiting on each rank that is at work, and answers the ranks when they have all met."""

    def __init__(self, workers: list[Any], listener: Listener) -> None:
        self._workers, self._listener = workers, listener
        self._arrivals: dict[int, Arrival] = {}
        self.lockstep = Lockstep(len(workers))
        self.listening: dict[Ref, int] = {}
        for rank in range(len(workers)):
            self._listen(rank)

    def hear(self, ref: Ref, event: Event) -> None:
        rank = self.listening.pop(ref)
        match event:
            case Pulse():
                self.lockstep.pulse(rank, event, time.monotonic())
                self._listen(rank)
            case CheckpointWanted():
                self._listen(rank, [self._listener.pack_latest()])
            case Arrival(place, progress):
                self._arrivals[rank] = event
                if self.lockstep.park(rank, place, progress, time.monotonic()):
                    self._release(place)

    def _release(self, place: str) -> None:
        values = [self._arrivals.pop(rank).value for rank in range(len(self._workers))]
        answers: Sequence[Any] = values[:1] * len(values)
        if place == REPORT:
            answers = self._listener.on_reports(values)
        elif place == COMPARING:
            answers = self._listener.on_digests(values)
        elif place == STORING:
            answers = [self._listener.on_parcels([parcel for parcel in values if parcel])] * len(values)
        for rank, answer in enumerate(answers):
            self._listen(rank, [answer])

    def _listen(self, rank: int, answer: Sequence[Any] = ()) -> None:
        self.listening[self._workers[rank].listen.remote(answer)] = rank
