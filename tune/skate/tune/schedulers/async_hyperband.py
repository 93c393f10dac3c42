"""Asynchronous successive halving, after Li et al., "A System for Massively Parallel Hyperparameter Tuning"."""

from __future__ import annotations

import bisect
import math
from typing import Any

from skate._common.checks import check_above, check_count
from skate.tune.experiment.trial import Trial
from skate.tune.schedulers.trial_scheduler import Controller, RankingScheduler

__all__ = ["ASHAScheduler", "AsyncHyperBandScheduler"]


class AsyncHyperBandScheduler(RankingScheduler):
    """At each rung, a trial goes on only if it is in the top 1/`reduction_factor` of all that have got there.

    Rungs are at `grace_period` times each power of `reduction_factor`. Each further bracket starts a rung later.
    """

    _is_repeatable = True

    def __init__(
        self,
        time_attr: str = "training_iteration",
        metric: str | None = None,
        mode: str | None = None,
        max_t: float = 100,
        grace_period: float = 1,
        reduction_factor: float = 4,
        brackets: int = 1,
        stop_last_trials: bool = True,
    ) -> None:
        super().__init__(time_attr, metric, mode)
        check_above("max_t", max_t, 0)
        check_above("grace_period", grace_period, 0)
        check_above("reduction_factor", reduction_factor, 1)
        check_count("brackets", brackets, 1)
        if grace_period > max_t:
            raise ValueError(f"grace_period={grace_period} is beyond max_t={max_t}. Lower it, or raise max_t.")
        self._max_t, self._eta, self._stops_last = max_t, reduction_factor, stop_last_trials
        rungs = 1 + int(math.log(max_t / grace_period, reduction_factor) + 1e-9)
        times = [grace_period * reduction_factor**rung for rung in range(rungs)]
        self._brackets = [_Bracket(times[first:], reduction_factor) for first in range(min(brackets, rungs))]
        self._bracket_of: dict[str, _Bracket] = {}

    def _forget_trials(self) -> None:
        self._brackets = [_Bracket([rung.time for rung in each.rungs], self._eta) for each in self._brackets]
        self._bracket_of = {}

    def on_trial_result(self, tune_controller: Controller, trial: Trial, result: dict[str, Any]) -> str:
        if self._stops_last and self._is_at_max_t(result):
            return self.STOP
        if (reading := self._read(result)) is None:
            return self.CONTINUE
        time, merit = reading
        if trial.trial_id not in self._bracket_of:
            bracket = self._bracket_of[trial.trial_id] = min(self._brackets, key=lambda each: each.size / each.share)
            bracket.size += 1
        reached = [rung for rung in self._bracket_of[trial.trial_id].rungs if rung.time <= time]
        return self.CONTINUE if not reached or reached[-1].admits(trial.trial_id, merit, self._eta) else self.STOP


ASHAScheduler = AsyncHyperBandScheduler


class _Bracket:
    def __init__(self, times: list[float], eta: float) -> None:
        self.rungs = list(map(_Rung, times))
        self.share = eta ** len(times) / len(times)
        """In these proportions of the trials, every bracket takes about the same time."""
        self.size = 0


class _Rung:
    def __init__(self, time: float) -> None:
        self.time = time
        self._merits: list[float] = []
        self._verdicts: dict[str, bool] = {}

    def admits(self, trial_id: str, merit: float, eta: float) -> bool:
        """A trial is judged once, even if it comes by again after a restart."""
        if trial_id not in self._verdicts:
            bisect.insort(self._merits, merit)
            cutoff = self._merits[-max(1, int(len(self._merits) / eta))]
            self._verdicts[trial_id] = merit >= cutoff and (merit > -math.inf or self._merits[-1] == -math.inf)
        return self._verdicts[trial_id]
