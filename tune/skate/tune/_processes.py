"""Carries out a sweep's orders on the cluster, and tells it what came of them."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import skate
from skate.exceptions import ActorUnschedulableError, RayError, RayTaskError, TaskUnschedulableError
from skate.train import Checkpoint, TrainContext
from skate.train._checkpoint import folder_of
from skate.train._delivery import pack
from skate.tune._artifacts import Shipment, WorkingFolder
from skate.tune._messages import Assignment, Greeting, Step
from skate.tune._progress import counters_of
from skate.tune._records import Records
from skate.tune._runner import TrialRunner
from skate.tune._sweep import Order, Run, Sweep
from skate.tune._workspace import Surroundings
from skate.tune.error import TuneError
from skate.tune.execution.placement_groups import PlacementGroupFactory
from skate.tune.experiment.trial import Trial
from skate.util import placement_group, remove_placement_group
from skate.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

logger = logging.getLogger("skate.tune")

_LOST_FILES = "The latest files in the folder of %s could not be stored: %s"

_Runner: Any = skate.remote(TrialRunner, enable_task_events=False)


@skate.remote(num_cpus=0, max_retries=0)
def _rescue(folder: WorkingFolder) -> Shipment:
    """The driver's copy of `folder` knows of nothing that was sent. So this sends every file, and removes none."""
    return folder.send_and_delete()


@dataclass(eq=False)
class _Process:
    request: PlacementGroupFactory
    group: Any = None
    actor: Any = None
    awaited: skate.ObjectRef[Any] | None = None
    folder: WorkingFolder | None = None
    """Its trial's temporary working folder, until the storage has all that is in it."""
    is_storing: bool = False
    is_reusable: bool = False


class Processes:
    def __init__(self, sweep: Sweep, records: Records, trainable: Any, surroundings: Surroundings, name: str) -> None:
        self._sweep, self._records, self._surroundings = sweep, records, surroundings
        self._plan = records.memory.plan
        self._trainable = skate.put(trainable)
        self._context = TrainContext(experiment_name=name)
        self._of: dict[Run, _Process] = {}
        self._idle: list[_Process] = []
        self._retiring: set[_Process] = set()
        self._awaited: dict[skate.ObjectRef[Any], tuple[_Process, Run | None, Callable[..., None]]] = {}
        self._may_have_files = set(sweep.trials)
        self._waiting_for_files: dict[Trial, tuple[Run, Greeting]] = {}

    @property
    def is_cleaning_up(self) -> bool:
        return bool(self._retiring)

    def obey(self) -> None:
        orders, self._sweep.orders = self._sweep.orders, {}
        for run, order in orders.items():
            if order is Order.LAUNCH:
                self._launch(run)
            elif order is Order.KILL:
                self._rescue_files(run)
                self._ended(run)
            elif order is Order.END:
                self._end(run)
            else:
                process = self._of[run]
                method = process.actor.advance if order is Order.ADVANCE else process.actor.save
                self._await(process, run, method.remote(), self._stepped)
        while self._idle:  # what no trial has taken would keep the next ones out
            self._retiring.add(process := self._idle.pop())
            self._await(process, None, process.actor.end.remote(False), self._retired)

    def collect(self, timeout_s: float) -> None:
        """Wait for some answer, and pass on all that have come."""
        refs = list(self._awaited)
        ready, others = skate.wait(refs, timeout=timeout_s) if refs else ([], [])
        if ready and others:
            ready += skate.wait(others, num_returns=len(others), timeout=0)[0]
        for ref in ready:
            process, run, handler = self._awaited.pop(ref)
            process.awaited = None
            if run is not None and run.order is Order.KILL:
                continue
            try:
                value = skate.get(ref)
            except RayError as error:
                self._failed(process, run, error)
            else:
                handler(run or process, value)

    def kill_all(self) -> None:
        for process in [*self._of.values(), *self._idle, *self._retiring]:
            with contextlib.suppress(RayError):  # the cluster may be what failed
                self._kill(process)

    def _await(self, process: _Process, run: Run | None, ref: Any, handler: Callable[..., None]) -> None:
        process.awaited = ref
        self._awaited[ref] = process, run, handler

    def _launch(self, run: Run) -> None:
        request = run.request
        if idle := next((process for process in self._idle if process.request == request), None):
            self._idle.remove(idle)
            self._of[run] = idle
            self._greet(run)
            return
        process = self._of[run] = _Process(request)
        if len(request.bundles) == 1:
            self._start_actor(run, None)
            return
        try:
            process.group = placement_group(list(filter(None, request.bundles)), request.strategy)
        except TaskUnschedulableError as error:
            self._failed(process, run, error)
        else:
            self._await(process, run, process.group.ready(), self._start_actor)

    def _start_actor(self, run: Run, _: object) -> None:
        process, own = self._of[run], dict(run.request.bundles[0])
        process.actor = _Runner.options(
            num_cpus=own.pop("CPU", 0),
            num_gpus=own.pop("GPU", 0),
            memory=own.pop("memory", None),
            resources=own,
            scheduling_strategy=process.group and PlacementGroupSchedulingStrategy(process.group, 0, True),
        ).remote()
        self._greet(run)

    def _greet(self, run: Run) -> None:
        process = self._of[run]
        self._await(process, run, process.actor.greet.remote(self._surroundings, run.trial._dirname), self._begin)

    def _begin(self, run: Run, greeting: Greeting) -> None:
        process, trial, sees_storage = self._of[run], run.trial, greeting.sees_storage
        has_run = trial in self._may_have_files
        if has_run and any(other.trial is trial and its.folder for other, its in self._of.items()):
            self._waiting_for_files[trial] = run, greeting
            return
        self._may_have_files.add(trial)
        process.folder = greeting.folder
        is_reachable = sees_storage and self._surroundings.folder is not None
        files = self._records.earlier_files(trial, is_reachable=is_reachable) if has_run and process.folder else []
        self._sweep.on_began(run)
        checkpoint = trial._latest_of(trial._checkpoints) or self._plan.first_checkpoint
        assignment = Assignment(
            replace(self._context, trial_id=trial.trial_id, trial_name=str(trial), trial_resources=run.request),
            trial.config,
            trial._dirname,
            checkpoint if checkpoint is None or (sees_storage and self._is_stored(checkpoint)) else pack(checkpoint),
            counters_of(trial._checkpoints[-1].metrics) if trial._checkpoints else {},
            trial._checkpoints_made,
            files,
        )
        self._await(process, run, process.actor.begin.remote(self._trainable, assignment), self._stepped)

    def _stepped(self, run: Run, step: Step) -> None:
        if step.files is not None:
            self._records.add_files(run.trial, step.files)
        self._sweep.on_step(run, step)

    def _is_stored(self, checkpoint: Checkpoint) -> bool:
        return folder_of(checkpoint).path.startswith(f"{self._records.folder.path}/")

    def _end(self, run: Run) -> None:
        process = self._of[run]
        if process.actor is None:
            self._ended(run)
        else:
            is_wanted = self._plan.options.reuse_actors and not run.has_failed
            self._await(process, run, process.actor.end.remote(is_wanted), self._cleaned_up)

    def _cleaned_up(self, run: Run, is_reusable: bool) -> None:
        process = self._of[run]
        process.is_reusable = is_reusable
        if process.folder is None:
            self._free(run)
        else:
            process.is_storing = True
            self._sweep.on_storing_files(run)
            self._await(process, run, process.actor.store_files.remote(), self._files_stored)

    def _files_stored(self, run: Run, files: Shipment) -> None:
        self._records.add_files(run.trial, files)
        self._of[run].folder, self._of[run].is_storing = None, False
        self._free(run)

    def _rescue_files(self, run: Run) -> None:
        """The trial's own process is too busy to send them, and its folder will go when it is killed."""
        if run not in self._of or (folder := self._of[run].folder) is None:
            return
        beside_it = NodeAffinitySchedulingStrategy(folder.node_id, soft=False)
        try:
            rescued = _rescue.options(scheduling_strategy=beside_it).remote(folder)
            self._records.add_files(run.trial, skate.get(rescued, timeout=self._plan.options.sync.sync_timeout))
        except RayError as error:
            logger.error(_LOST_FILES, run.trial, error)

    def _free(self, run: Run) -> None:
        if self._of[run].is_reusable:
            self._idle.append(self._of.pop(run))
        self._ended(run)

    def _ended(self, run: Run) -> None:
        if run in self._of:
            self._kill(self._of.pop(run))
        self._sweep.on_ended(run)
        if (waiting := self._waiting_for_files.pop(run.trial, None)) and waiting[0].order is Order.LAUNCH:
            self._begin(*waiting)

    def _retired(self, process: _Process, _: object) -> None:
        self._retiring.remove(process)
        self._kill(process)

    def _kill(self, process: _Process) -> None:
        if process.awaited is not None:
            del self._awaited[process.awaited]
            _disregard(process.awaited)
            process.awaited = None
        if process.actor is not None:
            skate.kill(process.actor)
        if process.group is not None:
            remove_placement_group(process.group)

    def _failed(self, process: _Process, run: Run | None, error: RayError) -> None:
        if not isinstance(error, RayTaskError):
            skate.nodes()  # raises if the whole cluster is gone, which must not be recorded as the trial's failure
        if run is None or run.order is Order.END:
            if process.is_storing:
                logger.error(_LOST_FILES, run and run.trial, error)
            elif run is None or not run.has_failed:
                logger.warning("A trial failed to clean up: %s", error)
            if run is None:
                self._retired(process, None)
            elif isinstance(error, RayTaskError) and not process.is_storing:
                self._cleaned_up(run, is_reusable=False)
            else:
                self._ended(run)
        elif isinstance(error, ActorUnschedulableError | TaskUnschedulableError):
            refusal = TuneError(f"No trial can have {run.request.bundles}. {error} Ask for less in with_resources().")
            if not self._sweep.has_requests_by_config:
                raise refusal from None
            self._sweep.on_failed(run, refusal, may_retry=False)
        else:
            self._sweep.on_failed(run, error)


def _disregard(ref: skate.ObjectRef[Any]) -> None:
    """Read the error of a call that was killed on purpose, or it would be logged as unhandled."""
    ref.future().add_done_callback(lambda future: future.cancelled() or future.exception())
