"""Truncation selection and perturbation, from Jaderberg et al., "Population Based Training of Neural Networks"."""

from __future__ import annotations

import logging
import math
import numbers
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from skate._common.checks import check_above, check_amount, check_type
from skate.tune.experiment.trial import Trial
from skate.tune.schedulers.trial_scheduler import Controller, RankingScheduler, others_are_waiting
from skate.tune.search._space import copied
from skate.tune.search.sample import Categorical, Domain, seed_from

__all__ = ["PopulationBasedTraining"]

logger = logging.getLogger("skate.tune")


@dataclass
class _Member:
    ready_at: float
    """When it is next compared with the others."""
    time: float = 0
    merit: float | None = None
    """As of its last comparison. A clone has none until it has trained."""
    owes_a_turn: bool = False


class PopulationBasedTraining(RankingScheduler):
    """After each `perturbation_interval`, a trial among the worst becomes a mutated copy of one among the best.

    Trials that outnumber the room for them take turns. With `synch`, all wait for each other before they are compared.
    """

    def __init__(
        self,
        time_attr: str = "time_total_s",
        metric: str | None = None,
        mode: str | None = None,
        perturbation_interval: float = 60.0,
        burn_in_period: float = 0.0,
        hyperparam_mutations: Mapping[str, Any] | None = None,
        quantile_fraction: float = 0.25,
        resample_probability: float = 0.25,
        perturbation_factors: tuple[float, float] = (1.2, 0.8),
        custom_explore_fn: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
        log_config: bool = True,
        require_attrs: bool = True,
        synch: bool = False,
        *,
        seed: int | None = None,
    ) -> None:
        super().__init__(time_attr, metric, mode)
        check_above("perturbation_interval", perturbation_interval, 0)
        check_amount("burn_in_period", burn_in_period)
        if not 0 <= quantile_fraction <= 0.5:
            raise ValueError(f"quantile_fraction must be from 0 to 0.5, not {quantile_fraction!r}.")
        if not 0 <= resample_probability <= 1:
            raise ValueError(f"resample_probability must be from 0 to 1, not {resample_probability!r}.")
        if not hyperparam_mutations and custom_explore_fn is None:
            raise ValueError("PopulationBasedTraining needs hyperparam_mutations or custom_explore_fn.")
        _check_mutations("hyperparam_mutations", hyperparam_mutations or {})
        self._interval, self._first_at = perturbation_interval, max(perturbation_interval, burn_in_period)
        self._mutations, self._custom_explore = hyperparam_mutations or {}, custom_explore_fn
        self._fraction, self._resample_probability = quantile_fraction, resample_probability
        self._factors, self._requires_attrs, self._is_synchronous = perturbation_factors, require_attrs, synch
        self._rng = random.Random(seed_from(seed))
        self._forget_trials()

    def _forget_trials(self) -> None:
        self._members: dict[str, _Member] = {}
        self._at_barrier: set[str] = set()
        self._has_warned = False

    def set_search_properties(self, metric: str | None, mode: str | None, **spec: Any) -> bool:
        if spec.get("num_samples") == -1:
            raise ValueError("With PopulationBasedTraining, num_samples is the population's size and cannot be -1.")
        return super().set_search_properties(metric, mode)

    def on_trial_add(self, tune_controller: Controller, trial: Trial) -> None:
        self._members[trial.trial_id] = _Member(self._first_at)
        self._fill_in(trial.config, self._mutations)

    def on_trial_result(self, tune_controller: Controller, trial: Trial, result: dict[str, Any]) -> str:
        if (reading := self._read(result)) is None:
            if self._requires_attrs:
                raise ValueError(
                    f"PopulationBasedTraining needs {self._metric!r} and {self._time_attr!r} in every report, but "
                    f"{trial} reported only {sorted(result)}. Report them, or set require_attrs=False."
                )
            return self.CONTINUE
        member = self._members.setdefault(trial.trial_id, _Member(self._first_at))
        member.time = reading[0]
        if member.time >= member.ready_at:
            member.merit = reading[1]
            if self._is_synchronous:
                self._at_barrier.add(trial.trial_id)
                return self.PAUSE
            member.ready_at, member.owes_a_turn = member.time + self._interval, True
            worst, best = self._quantiles()
            if trial.trial_id in best:
                tune_controller.save_trial(trial)
            elif trial.trial_id in worst and self._exploit(tune_controller, trial, best):
                return self.PAUSE
        # A function can only be paused at a checkpoint, so it keeps its place until its next one.
        if member.owes_a_turn and tune_controller.can_save(trial):
            member.owes_a_turn = False
            if others_are_waiting(tune_controller):
                return self.PAUSE
        return self.CONTINUE

    def on_trial_complete(self, tune_controller: Controller, trial: Trial, result: dict[str, Any]) -> None:
        self.on_trial_error(tune_controller, trial)

    def on_trial_error(self, tune_controller: Controller, trial: Trial) -> None:
        self._members.pop(trial.trial_id, None)
        self._at_barrier.discard(trial.trial_id)

    def choose_trial_to_run(self, tune_controller: Controller) -> Trial | None:
        if pending := tune_controller.get_trials(Trial.PENDING):
            return pending[0]
        if tune_controller.can_add_trials():
            return None
        paused = tune_controller.get_trials(Trial.PAUSED)
        if self._at_barrier and len(self._at_barrier) == len(self._members) == len(paused):
            self._compare_all(tune_controller)
        free = [trial for trial in paused if trial.trial_id not in self._at_barrier]
        return min(free, key=lambda trial: self._members[trial.trial_id].time, default=None)

    def _compare_all(self, controller: Controller) -> None:
        worst, best = self._quantiles()
        for member in self._members.values():
            member.ready_at = member.time + self._interval
        for trial in filter(None, map(controller.get_trial, worst)):
            self._exploit(controller, trial, best)
        self._at_barrier.clear()

    def _quantiles(self) -> tuple[list[str], list[str]]:
        merits = {name: member.merit for name, member in self._members.items() if member.merit is not None}
        ranked = sorted(merits, key=merits.__getitem__)
        count = min(math.ceil(len(ranked) * self._fraction), len(ranked) // 2)
        return ranked[:count], [name for name in ranked[len(ranked) - count :] if merits[name] > -math.inf]

    def _exploit(self, controller: Controller, trial: Trial, best: list[str]) -> bool:
        sources = [source for source in map(controller.get_trial, best) if source and source._checkpoints]
        if not sources:
            if best and not self._has_warned and not controller.can_save(trial):
                self._has_warned = True
                logger.warning("Population-based training has no checkpoint to copy. Pass one to tune.report().")
            return False
        source = self._rng.choice(sources)
        config = self._explore(copied(source.config), self._mutations)
        if self._custom_explore is not None:
            config = self._custom_explore(config)
            check_type("What custom_explore_fn returns", config, dict, "the new config")
        controller.clone_trial(trial, source, config)
        time = (self._read(source._checkpoints[-1].metrics) or (self._members[source.trial_id].time,))[0]
        self._members[trial.trial_id] = _Member(time + self._interval, time)
        return True

    def _explore(self, config: dict[str, Any], mutations: Mapping[str, Any]) -> dict[str, Any]:
        for name, mutation in mutations.items():
            if isinstance(mutation, Mapping):
                self._explore(config[name], mutation)
            elif self._rng.random() < self._resample_probability:
                config[name] = self._sample(mutation, config)
            else:
                config[name] = self._perturbed(config[name], mutation, config)
        return config

    def _perturbed(self, value: Any, mutation: Any, config: dict[str, Any]) -> Any:
        options = mutation.categories if isinstance(mutation, Categorical) else mutation
        if isinstance(options, list | tuple | range):
            if value not in options:
                return self._sample(mutation, config)
            return options[min(max(options.index(value) + self._rng.choice((-1, 1)), 0), len(options) - 1)]
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            return self._sample(mutation, config)
        scaled = float(value) * self._rng.choice(self._factors)
        return round(scaled) if isinstance(value, numbers.Integral) else scaled

    def _sample(self, mutation: Any, config: dict[str, Any]) -> Any:
        if isinstance(mutation, Domain):
            return mutation._draw(self._rng, config)
        return mutation() if callable(mutation) else self._rng.choice(mutation)

    def _fill_in(self, config: dict[str, Any], mutations: Mapping[str, Any]) -> None:
        for name, mutation in mutations.items():
            if isinstance(mutation, Mapping):
                self._fill_in(config.setdefault(name, {}), mutation)
            elif name not in config:
                config[name] = self._sample(mutation, config)


def _check_mutations(name: str, mutations: Mapping[str, Any]) -> None:
    check_type(name, mutations, Mapping, "a dict")
    for key, mutation in mutations.items():
        if isinstance(mutation, Mapping) and "grid_search" not in mutation:
            _check_mutations(f"{name}[{key!r}]", mutation)
        elif not (
            callable(mutation) or isinstance(mutation, Domain) or (isinstance(mutation, list | tuple) and mutation)
        ):
            raise TypeError(f"{name}[{key!r}] must be a list, a function or a random search space, not {mutation!r}.")
