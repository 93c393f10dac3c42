"""The interface of whatever decides which trials go on."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from skate._common.checks import check_choice, check_type
from skate.train._metrics import score
from skate.tune._progress import ANONYMOUS_METRIC
from skate.tune.experiment.trial import Trial

__all__ = ["FIFOScheduler", "TrialScheduler"]


class Controller(Protocol):
    """What a scheduler may know of its experiment, and ask of it."""

    def get_trials(self, status: str | None = None) -> Sequence[Trial]:
        """All trials, or those with a status, in the order that they got it."""

    def get_trial(self, trial_id: str) -> Trial | None: ...

    def can_add_trials(self) -> bool:
        """Whether a new trial will be asked for if the scheduler chooses none."""

    def can_save(self, trial: Trial) -> bool:
        """Whether the trial that is reporting could be paused without losing work."""

    def save_trial(self, trial: Trial) -> None:
        """Have a class trainable that is reporting make a checkpoint before it goes on."""

    def stop_trial(self, trial: Trial) -> None: ...

    def clone_trial(self, trial: Trial, source: Trial, config: dict[str, Any]) -> None:
        """Pause `trial`, to go on from the latest checkpoint of `source` with `config`."""


class TrialScheduler:
    """Subclass `FIFOScheduler`. An instance must pickle, since it is stored with the experiment."""

    CONTINUE = "CONTINUE"
    PAUSE = "PAUSE"
    STOP = "STOP"

    _metric: str | None = None
    _mode: str | None = None
    _time_attr: str | None = None
    _own_goal: tuple[str | None, str | None] | None = None
    """The metric and mode that it had before any experiment gave it theirs."""
    _is_repeatable = False
    """Whether it only answers, and would answer the same again. If not, it is stored after every change."""

    @property
    def metric(self) -> str | None:
        return self._metric

    def set_search_properties(self, metric: str | None, mode: str | None, **spec: Any) -> bool:
        """Take the experiment's metric and mode, unless this scheduler has its own."""
        own_metric, own_mode = self._own_goal = self._own_goal or (self._metric, self._mode)
        self._metric, self._mode = own_metric or metric, own_mode or mode
        return True

    def on_trial_add(self, tune_controller: Controller, trial: Trial) -> None:
        """Hear of a new trial."""

    def on_trial_result(self, tune_controller: Controller, trial: Trial, result: dict[str, Any]) -> str:
        """Answer a report, whose nested metrics are named `a/b`, with `CONTINUE`, `PAUSE` or `STOP`."""
        return self.CONTINUE

    def on_trial_complete(self, tune_controller: Controller, trial: Trial, result: dict[str, Any]) -> None:
        """Hear that a trial has ended without failing."""

    def on_trial_error(self, tune_controller: Controller, trial: Trial) -> None:
        """Hear that a trial has failed, and will not be retried."""

    def choose_trial_to_run(self, tune_controller: Controller) -> Trial | None:
        """Pick a pending or paused trial, now that there may be room. With None, a new trial is asked for."""
        if pending := tune_controller.get_trials(Trial.PENDING):
            return pending[0]
        return None if tune_controller.can_add_trials() else next(iter(tune_controller.get_trials(Trial.PAUSED)), None)

    def _is_at_max_t(self, result: Mapping[str, Any]) -> bool:
        """Whether a trial that it stops at this report has had all the time that any can have."""
        return False

    def _forget_trials(self) -> None:
        """A new experiment begins, whose trials must not be judged against an earlier one's."""


class FIFOScheduler(TrialScheduler):
    """Runs every trial to its end, in order."""


class RankingScheduler(FIFOScheduler):
    """Compares trials by a metric, as their progress in `time_attr` grows."""

    _max_t = math.inf

    def __init__(self, time_attr: str, metric: str | None, mode: str | None) -> None:
        check_type("time_attr", time_attr, str, "the name of a metric")
        check_type("metric", metric, (str, type(None)), "the name of a metric")
        check_choice("mode", mode, ("min", "max", None))
        self._time_attr, self._metric, self._mode = time_attr, metric, mode

    def set_search_properties(self, metric: str | None, mode: str | None, **spec: Any) -> bool:
        super().set_search_properties(metric, mode)
        if self._mode is None:
            raise ValueError(f"{type(self).__name__} needs a metric and a mode. Give them to it, or to TuneConfig.")
        self._metric = self._metric or ANONYMOUS_METRIC
        return True

    def _is_at_max_t(self, result: Mapping[str, Any]) -> bool:
        return (score(result, str(self._time_attr)) or 0) >= self._max_t - 1e-9

    def _read(self, result: Mapping[str, Any]) -> tuple[float, float] | None:
        """A report's time and merit, if it has them. More merit is better, and NaN has the least."""
        assert self._metric is not None and self._time_attr is not None
        if (time := score(result, self._time_attr)) is None or self._metric not in result:
            return None
        value = score(result, self._metric)
        return time, -math.inf if value is None else value if self._mode == "max" else -value


def others_are_waiting(controller: Controller) -> bool:
    return controller.can_add_trials() or any(map(controller.get_trials, (Trial.PENDING, Trial.PAUSED)))
