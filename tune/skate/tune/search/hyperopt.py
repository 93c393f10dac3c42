"""Search by HyperOpt's tree of Parzen estimators."""

from __future__ import annotations

import math
import random
from collections.abc import Mapping, Sequence
from typing import Any

from skate._common.checks import check_count
from skate._common.packages import require
from skate.train._metrics import flatten, score
from skate.tune.search._space import branch_label, draws_of, has_variables, label, refuse_grids, resolve, variables
from skate.tune.search.basic_variant import checked_points
from skate.tune.search.sample import Categorical, Integer, Normal, Number, seed_from
from skate.tune.search.searcher import Searcher

__all__ = ["HyperOptSearch"]


class HyperOptSearch(Searcher):
    """`space` may be left to `param_space`, or be made of `hyperopt.hp`'s expressions."""

    _is_repeatable = True

    def __init__(
        self,
        space: Mapping[str, Any] | None = None,
        metric: str | None = None,
        mode: str | None = None,
        points_to_evaluate: Sequence[Mapping[str, Any]] | None = None,
        n_initial_points: int = 20,
        random_state_seed: int | None = None,
        gamma: float = 0.25,
    ) -> None:
        super().__init__(metric, mode)
        check_count("n_initial_points", n_initial_points, 0)
        self._hpopt_trials = _hyperopt().Trials()
        self._space, self._has_own_space = space, bool(space)
        self._points = checked_points(points_to_evaluate)
        self._tpe_options = {"n_startup_jobs": n_initial_points, "gamma": gamma}
        self._rng = random.Random(seed_from(random_state_seed))
        self._records: dict[str, dict[str, Any]] = {}

    def set_search_properties(self, metric: str | None, mode: str | None, config: dict[str, Any], **spec: Any) -> bool:
        self._adopt_goal(metric, mode)
        self._require_goal()
        if self._has_own_space:
            return False
        if not has_variables(config):
            raise ValueError("HyperOptSearch has nothing to search. Put search spaces in param_space.")
        refuse_grids(config, "HyperOptSearch")
        self._space = config
        return True

    def suggest(self, trial_id: str) -> dict[str, Any]:
        if self._space is None:
            raise ValueError("HyperOptSearch has no space yet. Give it one, or use it as an experiment's search_alg.")
        hyperopt, trials, is_ours = _hyperopt(), self._hpopt_trials, has_variables(self._space)
        domain = hyperopt.Domain(None, _expressions(self._space, "") if is_ours else self._space)
        seed = self._rng.randrange(2**31)
        (record,) = hyperopt.tpe.suggest(trials.new_trial_ids(1), domain, trials, seed, **self._tpe_options)
        misc = record["misc"]
        if self._points:
            point = self._points.pop(0)
            for name, value in (draws_of(self._space, point) if is_ours else _own_draws(self._space, point)).items():
                misc["vals"][name], misc["idxs"][name] = [value], [misc["tid"]]
        trials.insert_trial_docs([record])
        trials.refresh()
        record = self._records[trial_id] = trials.trials[-1]
        drawn = {name: values[0] for name, values in record["misc"]["vals"].items() if values}
        if not is_ours:
            return dict(hyperopt.space_eval(self._space, drawn))

        def draw(name: str, domain: Number | Categorical) -> Any:
            if isinstance(domain, Categorical):
                return int(drawn[name]) if name in drawn else self._rng.randrange(len(domain))
            return domain._settle(drawn[name]) if name in drawn else domain._draw(self._rng, {})

        return resolve(self._space, self._rng, draw)

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        hyperopt, record = _hyperopt(), self._records[trial_id]
        value = None if error else score(result or {}, self._metric)
        record["state"] = hyperopt.JOB_STATE_DONE
        if value is None:
            record["result"] = {"status": hyperopt.STATUS_FAIL}
        else:
            record["result"] = {"status": hyperopt.STATUS_OK, "loss": value if self._mode == "min" else -value}
        self._hpopt_trials.refresh()


def _hyperopt() -> Any:
    return require("hyperopt")


def _expressions(space: Any, prefix: str) -> dict[str, Any]:
    named = {"/".join(filter(None, [prefix, label(path)])): domain for path, domain in variables(space)}
    return {name: _expression(name, each) for name, each in named.items() if isinstance(each, Number | Categorical)}


def _expression(name: str, domain: Number | Categorical) -> Any:
    hp = _hyperopt().hp
    if isinstance(domain, Categorical):
        branches = [_expressions(option, branch_label(name, index)) for index, option in enumerate(domain.categories)]
        return hp.choice(name, branches)
    if isinstance(domain, Normal):
        return hp.normal(name, domain.mean, domain.sd)
    if domain.lower == domain.upper:
        return domain.lower
    if domain.log:
        return hp.loguniform(name, math.log(domain.lower), math.log(domain.upper))
    if isinstance(domain, Integer):
        step = domain.q or 1
        return hp.quniform(name, domain.least - step / 2, domain.most + step / 2, step)
    return hp.uniform(name, domain.lower, domain.upper)


def _own_draws(space: Mapping[str, Any], point: Mapping[str, Any]) -> dict[str, Any]:
    """HyperOpt knows a value by its expression's label, and an option of `hp.choice` by its position."""
    hyperopt, expressions, draws = _hyperopt(), flatten(space), {}
    for key, value in flatten(point).items():
        if key not in expressions:
            raise ValueError(f"points_to_evaluate has {key!r}, but the space has only {list(expressions)}.")
        expression = hyperopt.pyll.as_apply(expressions[key])
        if expression.name == "switch":
            expression, *options = expression.pos_args
            value = [hyperopt.pyll.rec_eval(option) for option in options].index(value)
        for node in hyperopt.pyll.dfs(expression):
            if node.name == "hyperopt_param":
                draws[node.arg["label"].obj] = value
    return draws
