"""How an experiment searches."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from skate._common.checks import check_choice, check_count, check_type
from skate.tune.experiment.trial import Trial
from skate.tune.schedulers import TrialScheduler
from skate.tune.search import Searcher
from skate.tune.stopper import seconds

__all__ = ["TuneConfig"]


@dataclass
class TuneConfig:
    """There are `num_samples` trials for each point of the grid, and no end to them with -1."""

    mode: str | None = None
    metric: str | None = None
    search_alg: Searcher | str | None = None
    scheduler: TrialScheduler | str | None = None
    num_samples: int = 1
    max_concurrent_trials: int | None = None
    time_budget_s: float | timedelta | None = None
    reuse_actors: bool | None = False
    trial_name_creator: Callable[[Trial], str] | None = None
    trial_dirname_creator: Callable[[Trial], str] | None = None
    chdir_to_trial_dir: bool = True
    trial_timeout_s: float | timedelta | None = None

    def __post_init__(self) -> None:
        check_choice("mode", self.mode, ("min", "max", None))
        check_type("metric", self.metric, (str, type(None)), "one metric's name (give several to OptunaSearch)")
        check_type("search_alg", self.search_alg, (Searcher, str, type(None)), "an instance of a Searcher")
        check_type("scheduler", self.scheduler, (TrialScheduler, str, type(None)), "an instance of a TrialScheduler")
        check_count("num_samples", self.num_samples, -1)
        if self.max_concurrent_trials is not None:
            check_count("max_concurrent_trials", self.max_concurrent_trials, 0)
        for name in ("time_budget_s", "trial_timeout_s"):
            if (duration := getattr(self, name)) is not None:
                seconds(name, duration)
        check_choice("reuse_actors", self.reuse_actors, (True, False, None))
        for name in ("trial_name_creator", "trial_dirname_creator"):
            creator: Any = getattr(self, name)
            if not (creator is None or callable(creator)):
                raise TypeError(f"{name} must be a function that takes a trial, not {creator!r}.")
