"""The interface of whatever proposes configs."""

from __future__ import annotations

import os
import pickle
from collections.abc import Sequence
from typing import Any

import cloudpickle

from skate._common.checks import check_choice
from skate.tune._progress import ANONYMOUS_METRIC

__all__ = ["Searcher"]


class Searcher:
    """Override `suggest` and `on_trial_complete`. An instance must pickle, since it is stored with the experiment."""

    FINISHED = "FINISHED"

    _metric: Any = None
    _mode: Any = None
    _adopted_goal: tuple[str | None, str | None] = (None, None)
    """The metric and mode that it took from an experiment, for lack of its own."""
    _is_repeatable = False
    """Whether a copy that is told the same makes the same suggestions. If not, it is stored after each one."""

    def __init__(self, metric: str | list[str] | None = None, mode: str | list[str] | None = None) -> None:
        if isinstance(metric, list | tuple) or isinstance(mode, list | tuple):
            if not (isinstance(metric, list | tuple) and isinstance(mode, list | tuple) and len(metric) == len(mode)):
                raise ValueError(f"Give one mode for each metric, not {mode!r} for {metric!r}.")
            metric, mode = list(metric), list(mode)
        for each in mode if isinstance(mode, list) else [mode]:
            check_choice("mode", each, ("min", "max", None))
        self._metric, self._mode = metric, mode

    @property
    def metric(self) -> Any:
        return self._metric

    @property
    def mode(self) -> Any:
        return self._mode

    def set_search_properties(self, metric: str | None, mode: str | None, config: dict[str, Any], **spec: Any) -> bool:
        """Take the experiment's metric, mode and `param_space`. Return whether this searcher will search that space."""
        self._adopt_goal(metric, mode)
        return False

    def suggest(self, trial_id: str) -> dict[str, Any] | str | None:
        """A config for a new trial, None to be asked again later, or `Searcher.FINISHED`."""
        raise NotImplementedError(f"{type(self).__name__} must define suggest(trial_id).")

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        """Hear a running trial's report, with nested metrics as `a/b`."""

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        """Hear that a trial has ended, with its last report if it has one and did not fail."""

    def save(self, checkpoint_path: str | os.PathLike[str]) -> None:
        """Write what this searcher knows to a file, for another experiment to start from."""
        with open(checkpoint_path, "wb") as file:
            cloudpickle.dump(vars(self), file)

    def restore(self, checkpoint_path: str | os.PathLike[str]) -> None:
        """Take up what `save` wrote. Like any pickle, that can run code."""
        with open(checkpoint_path, "rb") as file:
            saved = pickle.load(file)
        self._refuse_other_goal((saved.get("_metric"), saved.get("_mode")), (self._metric, self._mode))
        vars(self).update(saved)

    def _adopt_goal(self, metric: str | None, mode: str | None) -> None:
        self._refuse_other_goal(self._adopted_goal, (metric, mode))
        old_metric, old_mode = self._adopted_goal
        self._adopted_goal = old_metric if self._metric else metric, old_mode if self._mode else mode
        self._mode = self._mode or mode
        self._metric = self._metric or metric or (ANONYMOUS_METRIC if self._mode else None)

    def _refuse_other_goal(self, earlier: tuple[Any, Any], wanted: tuple[Any, Any]) -> None:
        for option, old, new in zip(("metric", "mode"), earlier, wanted, strict=True):
            if old and new and old != new:
                raise ValueError(
                    f"What this {type(self).__name__} knows is about {option}={old!r}, so it cannot search with "
                    f"{option}={new!r}. Make a new searcher."
                )

    def _require_goal(self) -> None:
        if not (self._metric and self._mode):
            raise ValueError(f"{type(self).__name__} needs a metric and a mode. Give them to it, or to TuneConfig.")

    def _trials_for(self, num_samples: int) -> int:
        return num_samples

    def _most_running(self) -> int | None:
        return None

    def _parts(self) -> Sequence[Searcher]:
        return ()
