"""The median stopping rule of Golovin et al., "Google Vizier: A Service for Black-Box Optimization"."""

from __future__ import annotations

import bisect
import math
import statistics
from typing import Any

from skate._common.checks import check_amount, check_count
from skate.tune.experiment.trial import Trial
from skate.tune.schedulers.trial_scheduler import Controller, RankingScheduler, others_are_waiting

__all__ = ["MedianStoppingRule"]


class MedianStoppingRule(RankingScheduler):
    """Stops a trial whose best so far is worse than the median of the others' running averages at the same time.

    Without `hard_stop` it is paused instead, and goes on to its end once no new trial is left. While too few others
    have got as far, a trial gives way to them after each `min_time_slice`, if that is set.
    """

    _is_repeatable = True

    def __init__(
        self,
        time_attr: str = "time_total_s",
        metric: str | None = None,
        mode: str | None = None,
        grace_period: float = 60.0,
        min_samples_required: int = 3,
        min_time_slice: float = 0,
        hard_stop: bool = True,
    ) -> None:
        super().__init__(time_attr, metric, mode)
        check_amount("grace_period", grace_period)
        check_count("min_samples_required", min_samples_required, 1)
        check_amount("min_time_slice", min_time_slice)
        self._grace_period, self._least_others = grace_period, min_samples_required
        self._time_slice, self._is_hard = min_time_slice, hard_stop
        self._forget_trials()

    def _forget_trials(self) -> None:
        self._curves: dict[str, _Curve] = {}

    def on_trial_result(self, tune_controller: Controller, trial: Trial, result: dict[str, Any]) -> str:
        if (reading := self._read(result)) is None or reading[0] < self._grace_period:
            return self.CONTINUE
        time, merit = reading
        own = self._curves.setdefault(trial.trial_id, _Curve())
        own.add(time, merit)
        others = [curve for curve in self._curves.values() if curve.times[0] <= time <= curve.times[-1]]
        if len(others) - 1 < self._least_others:
            if 0 < self._time_slice <= time - own.paused_at and others_are_waiting(tune_controller):
                own.paused_at = time
                return self.PAUSE
            return self.CONTINUE
        median = statistics.median(curve.average_by(time) for curve in others if curve is not own)
        if own.has_lost or (own.best >= median and own.best > -math.inf):
            return self.CONTINUE
        own.has_lost = not self._is_hard
        return self.STOP if self._is_hard else self.PAUSE


class _Curve:
    def __init__(self) -> None:
        self.times: list[float] = []
        self._sums: list[float] = []
        self.best, self.paused_at, self.has_lost = -math.inf, 0.0, False

    def add(self, time: float, merit: float) -> None:
        kept = bisect.bisect_left(self.times, time)  # a restarted trial goes over old ground
        self.times[kept:] = [time]
        total = merit + (self._sums[kept - 1] if kept else 0)
        self._sums[kept:] = [-math.inf if math.isnan(total) else total]
        self.best = max(self.best, merit)

    def average_by(self, time: float) -> float:
        count = bisect.bisect_right(self.times, time)
        return self._sums[count - 1] / count
