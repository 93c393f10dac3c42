"""Model-based and multi-objective search, by Optuna."""

from __future__ import annotations

import contextlib
import itertools
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import NormalDist
from typing import Any

from skate._common.checks import check_type, listed
from skate._common.packages import require
from skate.train._metrics import flatten, score
from skate.tune.search._space import draws_of, has_variables, label, refuse_grids, resolve, unflattened, variables
from skate.tune.search.basic_variant import checked_points
from skate.tune.search.sample import Categorical, Integer, Normal, Number, seed_from
from skate.tune.search.searcher import Searcher

__all__ = ["OptunaSearch"]

optuna = require("optuna", "tune")

_TAIL = 1e-6
"""Optuna has no normal distribution, so it searches the quantile, this far from either end."""
_METRICS = "skate_metrics"
"""The user attribute of a study that names what its values are."""


class OptunaSearch(Searcher):
    """`space` may be left to `param_space`. Or it is a dict of Optuna's distributions, or a function of its trial.

    Give lists as `metric` and `mode` for several objectives. `study` then has the Pareto front, as `best_trials`.

    In a `storage`, each searcher makes a study of its own, unless `study_name` names one with the same metrics and
    modes to go on with. A sampler that has run out of points ends the search.
    """

    _is_exhausted = False

    def __init__(
        self,
        space: Mapping[str, Any] | Callable[[Any], Mapping[str, Any] | None] | None = None,
        metric: str | list[str] | None = None,
        mode: str | list[str] | None = None,
        points_to_evaluate: Sequence[Mapping[str, Any]] | None = None,
        sampler: Any = None,
        study_name: str | None = None,
        storage: Any = None,
        seed: int | None = None,
        evaluated_rewards: Sequence[Any] | None = None,
    ) -> None:
        super().__init__(metric, mode)
        if not (space is None or isinstance(space, Mapping) or callable(space)):
            raise TypeError(f"space must be a dict, or a function that takes an Optuna trial, not {space!r}.")
        check_type("sampler", sampler, (optuna.samplers.BaseSampler, type(None)), "one of optuna.samplers")
        if sampler is not None and seed is not None:
            raise ValueError("seed would have no effect on your own sampler. Give the seed to the sampler.")
        self._points, self._rewards = checked_points(points_to_evaluate), list(evaluated_rewards or ())
        if self._rewards and len(self._rewards) != len(self._points):
            raise ValueError(f"Give one of evaluated_rewards for each of the {len(self._points)} points_to_evaluate.")
        self._space = space or None
        self._has_own_space = self._space is not None
        self._sampler, self._seed, self._study_name, self._storage = sampler, seed, study_name, storage
        self._is_repeatable = sampler is None and storage is None
        self._ot_study: Any = None  # programs reach for the study under this name
        self._running: dict[str, Any] = {}
        self._failed: dict[str, int] = {}

    @property
    def study(self) -> Any:
        if self._ot_study is None:
            self._begin()
        return self._ot_study

    def set_search_properties(self, metric: str | None, mode: str | None, config: dict[str, Any], **spec: Any) -> bool:
        self._adopt_goal(metric, mode)
        self._require_goal()
        if not self._has_own_space:
            if not has_variables(config):
                raise ValueError(
                    "OptunaSearch has nothing to search. Put search spaces in param_space, or give it a space."
                )
            refuse_grids(config, "OptunaSearch")
            self._space = config
        self._is_exhausted = False
        if self._storage is not None and self._ot_study is None:
            self._begin()  # a study that does not suit is then refused before the experiment starts
        return not self._has_own_space

    def _begin(self) -> None:
        self._require_goal()
        seed = seed_from(self._seed)
        self._rng = random.Random(seed)
        with _quietly():
            self._ot_study = self._open_study(self._sampler or optuna.samplers.TPESampler(seed=seed % 2**32))
        with self._telling():
            for number, point in enumerate(self._points):
                self._ot_study.enqueue_trial(self._parameters(point))
                if self._rewards:
                    self._ot_study.tell(self._ask()[0], self._rewards[number])

    def _open_study(self, sampler: Any) -> Any:
        metrics, modes = listed(self._metric), listed(self._mode)
        directions = ["minimize" if mode == "min" else "maximize" for mode in modes]
        options = {"storage": self._storage, "sampler": sampler, "directions": directions}
        if self._study_name:
            study = optuna.create_study(study_name=self._study_name, load_if_exists=True, **options)
        else:
            study = _new_study(options)
        its_metrics = study.user_attrs.get(_METRICS, metrics)
        its_modes = [direction.name[:3].lower() for direction in study.directions]
        if (its_metrics, its_modes) != (metrics, modes):
            raise ValueError(
                f"The Optuna study {self._study_name!r} has the modes {its_modes} for {its_metrics}, but this search "
                f"has {modes} for {metrics}. Give another study_name, or none."
            )
        study.set_user_attr(_METRICS, metrics)
        return study

    @contextlib.contextmanager
    def _telling(self) -> Iterator[None]:
        """A sampler calls `study.stop()` when it has no point left, which Optuna allows only inside `optimize`."""
        study = self.study
        study.stop = lambda: setattr(self, "_is_exhausted", True)
        try:
            with _quietly():
                yield
        finally:
            del study.stop

    def _parameters(self, point: Mapping[str, Any]) -> dict[str, Any]:
        if not has_variables(self._space):
            return flatten(point)
        domains = {label(path): domain for path, domain in variables(self._space)}
        return {name: _parameter(domains[name], drawn) for name, drawn in draws_of(self._space, point).items()}

    def suggest(self, trial_id: str) -> dict[str, Any] | str:
        if self._is_exhausted:
            return self.FINISHED
        self._running[trial_id], config = self._ask()
        self._notice_last_point(self._running[trial_id].number)
        return config

    def _notice_last_point(self, number: int) -> None:
        """These samplers say so only when a trial ends, and until then give out points that are already running."""
        if isinstance(self._sampler, optuna.samplers.BruteForceSampler):
            with self._telling():
                trial = self.study.get_trials(deepcopy=False)[number]
                self._sampler.after_trial(self.study, trial, optuna.trial.TrialState.FAIL, None)
        elif isinstance(self._sampler, optuna.samplers.GridSampler):
            marks = [trial.system_attrs for trial in self.study.get_trials(deepcopy=False)]
            if grid := marks[number].get("search_space"):
                given_out = {mark.get("grid_id") for mark in marks if mark.get("search_space") == grid}
                self._is_exhausted = len(given_out) == math.prod(map(len, grid.values()))

    def _ask(self) -> tuple[Any, dict[str, Any]]:
        if self._space is None:
            raise ValueError("OptunaSearch has no space yet. Give it one, or use it as an experiment's search_alg.")
        if callable(self._space):
            trial = self.study.ask()
            constants = self._space(trial)
            check_type("What the space function returns", constants, (Mapping, type(None)), "a dict or None")
            return trial, unflattened(trial.params) | dict(constants or {})
        if has_variables(self._space):
            trial = self.study.ask()
            return trial, resolve(self._space, self._rng, lambda name, domain: _draw(trial, name, domain))
        flat = flatten(self._space)
        drawn = {name: each for name, each in flat.items() if isinstance(each, optuna.distributions.BaseDistribution)}
        trial = self.study.ask(drawn)
        return trial, unflattened(flat | trial.params)

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        values = [score(result or {}, metric) for metric in listed(self._metric)]
        has_failed = error or None in values
        with self._telling():
            if (trial := self._running.pop(trial_id, None)) is not None:
                state = optuna.trial.TrialState.FAIL if has_failed else None
                self.study.tell(trial, None if has_failed else values, state, skip_if_finished=True)
                if has_failed:
                    self._failed[trial_id] = trial.number
            elif not has_failed and trial_id in self._failed:  # it has been run again, and Optuna's verdict is final
                first = self.study.get_trials(deepcopy=False)[self._failed.pop(trial_id)]
                self.study.add_trial(
                    optuna.trial.create_trial(params=first.params, distributions=first.distributions, values=values)
                )


def _new_study(options: dict[str, Any]) -> Any:
    """Under the first of "optuna", "optuna-2" and so on that the storage does not have."""
    for number in itertools.count(1):
        with contextlib.suppress(optuna.exceptions.DuplicatedStudyError):
            return optuna.create_study(study_name="optuna" if number == 1 else f"optuna-{number}", **options)


def _draw(trial: Any, name: str, domain: Number | Categorical) -> Any:
    if isinstance(domain, Categorical):
        options = _categories(domain)
        return options.index(trial.suggest_categorical(name, options))
    if isinstance(domain, Normal):
        return domain._settle(NormalDist(domain.mean, domain.sd).inv_cdf(trial.suggest_float(name, _TAIL, 1 - _TAIL)))
    step = None if domain.log else domain.q
    if isinstance(domain, Integer):
        return domain._settle(trial.suggest_int(name, domain.least, domain.most, step=int(step or 1), log=domain.log))
    return domain._settle(trial.suggest_float(name, domain.least, domain.most, step=step, log=domain.log))


def _parameter(domain: Any, drawn: Any) -> Any:
    if isinstance(domain, Categorical):
        return _categories(domain)[drawn]
    return NormalDist(domain.mean, domain.sd).cdf(drawn) if isinstance(domain, Normal) else drawn


def _categories(domain: Categorical) -> Sequence[Any]:
    """Optuna stores only simple values, and tells them apart by equality. Others go by their positions."""
    options = domain.categories
    are_simple = all(type(option) in (str, int, float, bool, type(None)) and option == option for option in options)
    return list(options if are_simple and len(set(options)) == len(options) else range(len(options)))


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(max(level, optuna.logging.WARNING))
    try:
        yield
    finally:
        optuna.logging.set_verbosity(level)
