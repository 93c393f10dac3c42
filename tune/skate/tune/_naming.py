"""Gives a new trial its config, its name and its folder."""

from __future__ import annotations

import random
import re
from typing import Any

from skate._common.checks import check_folder_name, check_type
from skate.train._metrics import flatten
from skate.train._storage import Folder
from skate.tune._configs import described
from skate.tune._plan import Plan
from skate.tune.experiment.trial import Trial
from skate.tune.search._space import copied, label, merged, resolve, value_at, variables

_LONGEST_DIRNAME = 130


class TrialMaker:
    def __init__(self, plan: Plan, trainable_name: str, experiment_id: str, folder: Folder) -> None:
        self._plan, self._trainable_name, self._prefix, self._folder = plan, trainable_name, experiment_id[:5], folder
        self._paths = [path for path, _ in variables(plan.param_space)]
        self._taken: set[str] = set()

    def trial_id(self, number: int) -> str:
        return f"{self._prefix}_{number:05d}"

    def make(self, number: int, suggestion: Any) -> Trial:
        check_type("What a searcher suggests", suggestion, dict, "a dict, None or Searcher.FINISHED")
        trial_id = self.trial_id(number)
        config = copied(merged(self._plan.param_space, suggestion))
        if any(variables(config)):  # a searcher may leave some of the space to chance
            config = resolve(config, random.Random(trial_id))
        trial = Trial(self._trainable_name, trial_id, config, self._folder)
        if self._paths:
            trial.evaluated_params = flatten({label(path): value_at(config, path) for path in self._paths})
        else:
            constants = flatten(self._plan.param_space)
            trial.evaluated_params = {name: each for name, each in flatten(suggestion).items() if name not in constants}
        values = [f"{name.rpartition('/')[2]}={_short(value)}" for name, value in trial.evaluated_params.items()]
        trial.experiment_tag = safe_name("_".join(filter(None, [str(number), ",".join(sorted(values))])))
        if self._plan.trial_name_creator is not None:
            trial._name = str(self._plan.trial_name_creator(trial))
        trial._dirname = self._dirname(trial)
        return trial

    def _dirname(self, trial: Trial) -> str:
        if self._plan.trial_dirname_creator is None:
            name = safe_name(str(trial))[: _LONGEST_DIRNAME // 2]
            unique = name if trial.trial_id in name else f"{name}_{trial.trial_id}"
            return f"{unique}_{trial.experiment_tag}"[:_LONGEST_DIRNAME]
        dirname = self._plan.trial_dirname_creator(trial)
        check_folder_name("What trial_dirname_creator returns", dirname)
        if "/" in dirname:
            raise ValueError(f"trial_dirname_creator must return one folder's name, without '/', not {dirname!r}.")
        is_taken = dirname in self._taken or self._folder.exists(dirname)
        self._taken.add(dirname)
        return f"{dirname}_{trial.trial_id}" if is_taken else dirname


def _short(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(described(value))[:40]


def safe_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_=,.+-]+", "_", text)
