"""Algorithm 1 of Li et al., "Hyperband: A Novel Bandit-Based Approach to Hyperparameter Optimization"."""

from __future__ import annotations

import math
from typing import Any

from skate._common.checks import check_above
from skate.tune.experiment.trial import Trial
from skate.tune.schedulers.trial_scheduler import Controller, RankingScheduler

__all__ = ["HyperBandScheduler"]


class HyperBandScheduler(RankingScheduler):
    """Trials fill brackets in turn. A bracket's trials pause at each of its rounds, and the best go on."""

    def __init__(
        self,
        time_attr: str = "training_iteration",
        metric: str | None = None,
        mode: str | None = None,
        max_t: float = 81,
        reduction_factor: float = 3,
        stop_last_trials: bool = True,
    ) -> None:
        super().__init__(time_attr, metric, mode)
        check_above("max_t", max_t, 0)
        check_above("reduction_factor", reduction_factor, 1)
        self._max_t, self._eta, self._stops_last = max_t, reduction_factor, stop_last_trials
        self._s_max = max(0, int(math.log(max_t, reduction_factor) + 1e-9))
        self._forget_trials()

    def _forget_trials(self) -> None:
        self._brackets_made = 0
        self._filling: _Bracket | None = None
        self._bracket_of: dict[str, _Bracket] = {}

    def on_trial_add(self, tune_controller: Controller, trial: Trial) -> None:
        if self._filling is None or not self._filling.vacancies:
            s = self._s_max - self._brackets_made % (self._s_max + 1)
            size = math.ceil((self._s_max + 1) / (s + 1) * self._eta**s - 1e-9)
            self._filling = _Bracket(size, [self._max_t / self._eta ** (s - i) for i in range(s + 1)])
            self._brackets_made += 1
        self._filling.vacancies -= 1
        self._filling.entrants += 1
        self._filling.due[trial.trial_id] = None
        self._bracket_of[trial.trial_id] = self._filling

    def on_trial_result(self, tune_controller: Controller, trial: Trial, result: dict[str, Any]) -> str:
        if (bracket := self._bracket_of.get(trial.trial_id)) is None:  # it failed or lost, and has been restarted
            return self.STOP if (self._read(result) or (0, 0))[0] >= self._max_t else self.CONTINUE
        if (reading := self._read(result)) is None or reading[0] < bracket.times[0] - 1e-9:
            return self.CONTINUE
        if len(bracket.times) == 1:
            return self.STOP if self._stops_last else self.CONTINUE
        bracket.due.pop(trial.trial_id, None)
        bracket.merits[trial.trial_id] = reading[1]
        self._end_round_if_whole(tune_controller, bracket)
        return self.CONTINUE if trial.trial_id in bracket.due else self.PAUSE

    def on_trial_complete(self, tune_controller: Controller, trial: Trial, result: dict[str, Any]) -> None:
        self.on_trial_error(tune_controller, trial)

    def on_trial_error(self, tune_controller: Controller, trial: Trial) -> None:
        if (bracket := self._bracket_of.pop(trial.trial_id, None)) is not None:
            bracket.due.pop(trial.trial_id, None)
            bracket.merits.pop(trial.trial_id, None)
            self._end_round_if_whole(tune_controller, bracket)

    def choose_trial_to_run(self, tune_controller: Controller) -> Trial | None:
        if self._filling and not self._filling.due and not tune_controller.can_add_trials():
            self._filling.vacancies = 0
            self._end_round_if_whole(tune_controller, self._filling)
        for trial in [*tune_controller.get_trials(Trial.PENDING), *tune_controller.get_trials(Trial.PAUSED)]:
            bracket = self._bracket_of.get(trial.trial_id)
            if bracket is None or trial.trial_id in bracket.due or trial.status == Trial.PENDING:
                return trial
        return None

    def _end_round_if_whole(self, controller: Controller, bracket: _Bracket) -> None:
        if bracket.vacancies or bracket.due or not bracket.merits:
            return
        ranked = sorted(bracket.merits, key=bracket.merits.__getitem__, reverse=True)
        bracket.entrants = max(1, int(bracket.entrants / self._eta))
        bracket.due, bracket.merits = dict.fromkeys(ranked[: bracket.entrants]), {}
        del bracket.times[0]
        for trial_id in ranked[bracket.entrants :]:
            del self._bracket_of[trial_id]
            if (loser := controller.get_trial(trial_id)) is not None:
                controller.stop_trial(loser)


class _Bracket:
    def __init__(self, size: int, times: list[float]) -> None:
        self.vacancies, self.entrants = size, 0
        self.times = times
        """When this round and the later ones end."""
        self.due: dict[str, None] = {}
        """The trials that have yet to finish this round."""
        self.merits: dict[str, float] = {}
