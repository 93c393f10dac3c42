"""Decides what happens to each trial. It has no processes and no clock.

Its `on_` methods are the events. What it adds to `orders` and `notices` are the actions, which the caller carries out
only after it has committed the records. So no trial is ever ahead of them.
"""

from __future__ import annotations

import enum
import logging
import math
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from skate.train._metrics import flatten
from skate.tune import _endings as endings
from skate.tune._messages import Step
from skate.tune._naming import TrialMaker
from skate.tune._plan import Plan, Subject
from skate.tune._progress import counters_of, own_metrics, reported_names
from skate.tune._records import Records
from skate.tune._resources import Room, as_request
from skate.tune.error import TuneError, _MissingMetricError
from skate.tune.execution.placement_groups import PlacementGroupFactory
from skate.tune.experiment.trial import Trial
from skate.tune.schedulers import TrialScheduler
from skate.tune.search import Searcher

logger = logging.getLogger("skate.tune")

_LAST_REPORT_S = 1.0
"""How long a trial has to reach its next report once the experiment is ending."""
_LAST_SAVE_S = 60.0
_CLEANUP_S = 30.0


class Order(enum.Enum):
    LAUNCH = enum.auto()
    ADVANCE = enum.auto()
    SAVE = enum.auto()
    END = enum.auto()
    KILL = enum.auto()


@dataclass(eq=False)
class Run:
    """One stay of a trial in a process."""

    trial: Trial
    request: PlacementGroupFactory
    order: Order = Order.LAUNCH
    fate: str | None = None
    """The status that the trial is to have, as soon as it can be stopped."""
    reason: str | None = None
    """Why that status is TERMINATED, if it is."""
    deadline: float = math.inf
    has_begun: bool = False
    has_reported: bool = False
    has_failed: bool = False
    is_saved: bool = True
    wants_saving: bool = False

    def terminate(self, reason: str) -> None:
        """The first reason stands, unless the trial gets to its end before it can be stopped."""
        self.fate, self.reason = Trial.TERMINATED, reason if reason == endings.FINISHED else self.reason or reason


class Sweep:
    def __init__(self, plan: Plan, subject: Subject, records: Records, maker: TrialMaker, room: Room) -> None:
        self.trials = records.load_trials()
        self.now = 0.0
        """Seconds that the experiment has run, over all its drivers."""
        self.orders: dict[Run, Order] = {}
        self.notices: list[tuple[str, dict[str, Any]]] = []
        self.raised: BaseException | None = None
        self.halted_by: str | None = None
        """Why the experiment is ending early, if it is."""
        self._plan, self._subject, self._records, self._maker, self._room = plan, subject, records, maker, room
        self._options, self._scheduler, self._searcher = plan.options, plan.scheduler, plan.search_alg
        self._resources = subject.resources(plan.resources_per_trial)
        is_strict = os.environ.get("TUNE_DISABLE_STRICT_METRIC_CHECKING") != "1"
        self._required = plan.required_metrics() if is_strict else {}
        self._by_id = {trial.trial_id: trial for trial in self.trials}
        self._by_status: dict[str, dict[Trial, None]] = {status: {} for status in STATUSES}
        for trial in self.trials:
            self._by_status[trial.status][trial] = None
        self.endings = Counter((trial.status, trial.end_reason) for trial in self.trials)
        self._runs: dict[Run, None] = {}
        self._running: dict[Trial, Run] = {}
        samples = self._options.num_samples
        self.total = math.inf if samples == -1 else max(len(self.trials), self._searcher._trials_for(samples))
        self._searcher_is_waiting = False
        self._warned: set[str] = set()

    def resume(self, *, unfinished: bool, errored: bool, restarts_errored: bool) -> None:
        for trial in self.trials:
            if trial.status == Trial.ERROR and (errored or restarts_errored):
                if restarts_errored:
                    self._records.start_over(trial)
                trial.error, trial.num_failures = None, 0
                self._records.repair(trial)
                self._records.clear_error(trial)
                self._set_status(trial, Trial.PENDING)
            elif not trial.is_finished():
                self._records.repair(trial)
                if not unfinished:
                    self._finish(trial, Trial.TERMINATED, trial.end_reason or endings.INTERRUPTED)
                elif trial.status == Trial.RUNNING:
                    self._set_status(trial, Trial.PENDING)

    @property
    def is_over(self) -> bool:
        """Ask after `fill`."""
        return not self._runs

    @property
    def is_halting(self) -> bool:
        return self.halted_by is not None

    @property
    def has_requests_by_config(self) -> bool:
        return not isinstance(self._resources, PlacementGroupFactory)

    def count(self, status: str) -> int:
        return len(self._by_status[status])

    # What a scheduler is given

    def get_trials(self, status: str | None = None) -> Sequence[Trial]:
        return self.trials if status is None else list(self._by_status[status])

    def get_live_trials(self) -> set[Trial]:
        return {trial for status in (Trial.PENDING, Trial.RUNNING, Trial.PAUSED) for trial in self._by_status[status]}

    def get_trial(self, trial_id: str) -> Trial | None:
        return self._by_id.get(trial_id)

    def can_add_trials(self) -> bool:
        return len(self.trials) < self.total and not self._searcher_is_waiting

    def can_save(self, trial: Trial) -> bool:
        return self._subject.can_be_saved or trial not in self._running or self._running[trial].is_saved

    def save_trial(self, trial: Trial) -> None:
        if trial in self._running:
            self._running[trial].wants_saving = True

    def stop_trial(self, trial: Trial) -> None:
        if trial in self._running:
            self._running[trial].terminate(endings.SCHEDULER)
        elif not trial.is_finished():
            self._finish(trial, Trial.TERMINATED, endings.SCHEDULER)

    def clone_trial(self, trial: Trial, source: Trial, config: dict[str, Any]) -> None:
        self._records.clone(trial, source, config)
        self._notify("on_trial_clone", trial, source=source)
        if (run := self._running.get(trial)) is not None:
            run.fate, run.is_saved = run.fate or Trial.PAUSED, True

    # Starting trials

    def fill(self) -> None:
        """Start as many trials as there is room for."""
        while not self.is_halting and self._may_have_room():
            trial = self._scheduler.choose_trial_to_run(self)
            self._records.memory.scheduler_changed()
            if trial is not None:
                if not self._launch(trial):
                    return
            elif self.can_add_trials() and not self.count(Trial.PENDING):
                self._add_trial()
            else:
                break
        if not self._runs and not self.is_halting and (self.get_live_trials() or self._searcher_is_waiting):
            self._end_standstill()

    def _may_have_room(self) -> bool:
        if isinstance(self._resources, PlacementGroupFactory):
            return self._room.admits(self._resources)
        return not self._room.is_full

    def _add_trial(self) -> None:
        number = len(self.trials)
        suggestion = self._searcher.suggest(self._maker.trial_id(number))
        if suggestion is None:
            self._searcher_is_waiting = True
        elif isinstance(suggestion, str) and suggestion == Searcher.FINISHED:
            self.total = number
        else:
            trial = self._maker.make(number, suggestion)
            self.trials.append(trial)
            self._by_id[trial.trial_id] = trial
            self._by_status[trial.status][trial] = None
            self.endings[trial.status, None] += 1
            self._scheduler.on_trial_add(self, trial)
            self._records.add_trial(trial)
            self._records.memory.searcher_changed()

    def _launch(self, trial: Trial) -> bool:
        if trial.status not in (Trial.PENDING, Trial.PAUSED):
            raise TuneError(f"{type(self._scheduler).__name__} chose to run {trial}, which is {trial.status}.")
        request = trial.placement_group_factory = self._request(trial)
        if not self._room.admits(request):
            return False
        self._room.take(request)
        run = self._running[trial] = Run(trial, request)
        self._runs[run] = None
        self._set_status(trial, Trial.RUNNING)
        self._order(run, Order.LAUNCH)
        return True

    def _request(self, trial: Trial) -> PlacementGroupFactory:
        resources = self._resources
        return resources if isinstance(resources, PlacementGroupFactory) else as_request(resources(trial.config))

    def _end_standstill(self) -> None:
        """Nothing is running, so nothing could change the scheduler's or the searcher's mind."""
        who = self._scheduler if self.get_live_trials() else self._searcher
        logger.warning("The experiment ends here, because %s has nothing to run.", type(who).__name__)
        self.halt(endings.SCHEDULER)

    # Events

    def on_began(self, run: Run) -> None:
        trial, run.has_begun = run.trial, True
        if (limit := self._options.trial_timeout_s) is not None and not self.is_halting:
            used_s = counters_of(trial._checkpoints[-1].metrics).get("time_total_s", 0) if trial._checkpoints else 0
            run.deadline = self.now + limit - used_s
        self._notify("on_trial_start", trial)
        if trial._checkpoints:
            self._notify("on_trial_restore", trial)

    def on_step(self, run: Run, step: Step) -> None:
        trial, result = run.trial, None
        if step.result is not None:
            if not run.has_reported:
                run.has_reported = True
                self._records.rewind(trial)
            step.result["done"] |= step.is_last
            self._check_metrics(trial, step.result)
            result, run.is_saved = self._records.add_result(trial, step.result, step.saved, step.edits), False
            self._notify("on_trial_result", trial, result=result)
        elif step.saved is not None:
            self._records.add_checkpoint(trial, step.saved)
        if step.saved is not None:
            run.is_saved = True
            self._notify("on_trial_save", trial)
            self._notify("on_checkpoint", trial, checkpoint=trial._latest_of(trial._checkpoints))
        if step.is_last:
            run.terminate(endings.FINISHED)
        if result is not None:
            self._judge(run, result)
            if run.fate == Trial.TERMINATED and not result["done"]:
                self._records.amend_last_result(trial, done=True)
        self._go_on(run)

    def on_failed(
        self, run: Run, error: BaseException, *, may_retry: bool = True, reason: str = endings.FAILED
    ) -> None:
        trial, failures = run.trial, self._options.failures
        run.has_failed = True
        trial.num_failures += 1
        self._records.add_failure(trial, error)
        self._release(run, Order.KILL if run.order is Order.KILL else Order.END)
        may_retry &= self.halted_by in (None, *endings.RESUMABLE)
        if may_retry and (failures.max_failures == -1 or trial.num_failures <= failures.max_failures):
            self._notify("on_trial_recover", trial, error=error)
            self._set_aside(trial, Trial.PENDING)
            return
        trial.error = error
        self._finish(trial, Trial.ERROR, reason)
        if failures.fail_fast:
            self.raised = self.raised or (error if isinstance(failures.fail_fast, str) else None)
            self.halt(endings.FAIL_FAST)

    def on_storing_files(self, run: Run) -> None:
        """It has cleaned up, and the rest of its end may be a long upload."""
        run.deadline = self.now + self._options.sync.sync_timeout

    def on_ended(self, run: Run) -> None:
        """Its process is free, or gone."""
        del self._runs[run]
        self._room.give_back(run.request)

    def on_time(self, now: float) -> None:
        self.now = now
        budget = self._options.time_budget_s
        if budget is not None and now >= budget:
            self.halt(endings.TIME_BUDGET)
        elif not self.is_halting and self._plan.stop.stop_all():
            self.halt(endings.STOP_ALL)
        for run in self._runs:
            if now < run.deadline or run.order is Order.KILL:
                continue
            if run.order is Order.END:
                logger.warning("%s took too long to clean up, and has been killed.", run.trial)
                self._order(run, Order.KILL)
            elif self.is_halting:
                self._conclude(run, Order.KILL)
            else:
                run.order, limit = Order.KILL, self._options.trial_timeout_s
                error = TimeoutError(f"{run.trial} was stopped after running for trial_timeout_s={limit:g}.")
                self.on_failed(run, error, may_retry=False, reason=endings.TIMEOUT)

    def halt(self, reason: str) -> None:
        """End the experiment. By the reason, its unfinished trials are terminated, or left for a restore."""
        if self.is_halting:
            return
        self.halted_by = reason
        for trial in [*self._by_status[Trial.PENDING], *self._by_status[Trial.PAUSED]]:
            if not trial.is_finished():  # the scheduler may stop some when it hears of another's end
                self._set_aside(trial, trial.status)
        for run in list(self._running.values()):
            if reason not in endings.RESUMABLE:
                run.terminate(reason)
            run.fate = run.fate or Trial.PENDING
            run.deadline = self.now + (_LAST_SAVE_S if run.order is Order.SAVE else _LAST_REPORT_S)
            if not run.has_begun:
                self._conclude(run, Order.KILL)
            elif self.orders.get(run) is Order.ADVANCE:  # it is still waiting for the answer to its report
                self._go_on(run)

    # Deciding

    def _check_metrics(self, trial: Trial, result: dict[str, Any]) -> None:
        if missing := [name for name in self._required if name not in result]:
            flat = flatten(result)
            for name in missing if own_metrics(result) or not result["done"] else ():
                if name not in flat:
                    raise _MissingMetricError(
                        f"{trial} did not report {name!r}, which {self._required[name]} needs. Its metrics are "
                        f"{reported_names(result)}. If only some reports have it, set "
                        "TUNE_DISABLE_STRICT_METRIC_CHECKING=1."
                    )
        clock = self._scheduler._time_attr
        if clock and clock not in result and clock not in flatten(result) and not result["done"]:
            self._warn_once("The scheduler's time_attr is %r, but the metrics are %s.", clock, reported_names(result))

    def _judge(self, run: Run, result: dict[str, Any]) -> None:
        trial, flat = run.trial, flatten(result)
        self._searcher.on_trial_result(trial.trial_id, flat)
        self._searcher_is_waiting = False
        is_stopped = self._plan.stop(trial.trial_id, result)
        if result["done"]:
            run.terminate(endings.FINISHED)
        elif is_stopped:
            run.terminate(endings.STOP)
        # One that is told of every report again after a restore must be told of every report now.
        if run.fate == Trial.TERMINATED and not self._scheduler._is_repeatable:
            return
        decision = self._scheduler.on_trial_result(self, trial, flat)
        self._records.memory.scheduler_changed()
        if decision == TrialScheduler.STOP:
            run.terminate(endings.MAX_T if self._scheduler._is_at_max_t(flat) else endings.SCHEDULER)
        elif decision == TrialScheduler.PAUSE:
            run.fate = run.fate if run.fate == Trial.TERMINATED else Trial.PAUSED
        elif decision != TrialScheduler.CONTINUE:
            raise TuneError(f"{type(self._scheduler).__name__} answered {decision!r}, not CONTINUE, PAUSE or STOP.")

    def _go_on(self, run: Run) -> None:
        if run.fate == Trial.TERMINATED:
            # Otherwise a clone could end with no checkpoint but the one that it was given.
            has_only_a_copy = bool(run.trial._cloned_at) and run.trial.checkpoint is None
            wants_saving = self._options.checkpoints.checkpoint_at_end or has_only_a_copy
        else:
            wants_saving = run.wants_saving or run.fate is not None
        run.wants_saving = False
        if wants_saving and self._subject.can_be_saved and not run.is_saved:
            run.deadline = self.now + _LAST_SAVE_S if self.is_halting else run.deadline
            self._order(run, Order.SAVE)
        elif run.fate is None:
            self._order(run, Order.ADVANCE)
        else:
            if run.fate == Trial.PAUSED and not run.is_saved:
                self._warn_once("%s was paused without a checkpoint of its last report, so it repeats work.", run.trial)
            self._conclude(run, Order.END)

    def _conclude(self, run: Run, order: Order) -> None:
        assert run.fate is not None
        self._release(run, order)
        if run.reason is not None:
            self._finish(run.trial, Trial.TERMINATED, run.reason)
        else:
            self._set_aside(run.trial, run.fate)

    def _set_aside(self, trial: Trial, status: str) -> None:
        """Leave a trial to go on later, which may be after a restore, or end it if the experiment is over for good."""
        if self.halted_by is None:
            self._set_status(trial, status)
        elif self.halted_by in endings.RESUMABLE:
            self._set_status(trial, status, self.halted_by)
            self._notify("on_trial_interrupt", trial)
        else:
            self._finish(trial, Trial.TERMINATED, self.halted_by)

    def _release(self, run: Run, order: Order) -> None:
        del self._running[run.trial]
        run.deadline = self.now + _CLEANUP_S
        self._order(run, order)

    def _finish(self, trial: Trial, status: str, reason: str) -> None:
        if status == Trial.TERMINATED and trial.last_result:
            trial.last_result = trial.last_result | {"done": True}
        self._set_status(trial, status, reason)
        if status == Trial.ERROR:
            self._searcher.on_trial_complete(trial.trial_id, result=None, error=True)
            self._scheduler.on_trial_error(self, trial)
        else:
            flat = flatten(trial.last_result)
            self._searcher.on_trial_complete(trial.trial_id, result=flat or None, error=False)
            self._scheduler.on_trial_complete(self, trial, flat)
        self._searcher_is_waiting = False
        self._records.memory.searcher_changed()
        self._records.memory.scheduler_changed()
        self._notify("on_trial_error" if status == Trial.ERROR else "on_trial_complete", trial)

    def _set_status(self, trial: Trial, status: str, reason: str | None = None) -> None:
        del self._by_status[trial.status][trial]
        self._by_status[status][trial] = None
        self.endings[trial.status, trial.end_reason] -= 1
        self.endings[status, reason] += 1
        is_new_reason = reason != trial.end_reason
        trial.status, trial.end_reason = status, reason
        self._records.update(trial)
        if is_new_reason and not trial.is_finished():
            self._records.update_interruption(trial)

    def _order(self, run: Run, order: Order) -> None:
        run.order = self.orders[run] = order

    def _notify(self, hook: str, trial: Trial, **details: Any) -> None:
        self.notices.append((hook, {"trial": trial, **details}))

    def _warn_once(self, message: str, *values: Any) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning(message, *values)


STATUSES = (Trial.RUNNING, Trial.PENDING, Trial.PAUSED, Trial.TERMINATED, Trial.ERROR)
