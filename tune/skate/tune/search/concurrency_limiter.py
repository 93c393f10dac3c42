"""Makes a searcher wait for results before it suggests more."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from skate._common.checks import check_count, check_type
from skate.tune.search.searcher import Searcher

__all__ = ["ConcurrencyLimiter"]


class ConcurrencyLimiter(Searcher):
    """Allows `max_concurrent` unfinished trials. With `batch`, all of them finish before the next ones begin."""

    def __init__(self, searcher: Searcher, max_concurrent: int, batch: bool = False) -> None:
        check_type("searcher", searcher, Searcher, "a Searcher")
        check_count("max_concurrent", max_concurrent, 1)
        self.searcher, self.max_concurrent, self.batch = searcher, max_concurrent, batch
        self.live_trials: set[str] = set()
        self._in_batch = 0
        self._is_repeatable = searcher._is_repeatable

    @property
    def metric(self) -> Any:
        return self.searcher.metric

    @property
    def mode(self) -> Any:
        return self.searcher.mode

    def set_search_properties(self, metric: str | None, mode: str | None, config: dict[str, Any], **spec: Any) -> bool:
        self.live_trials.clear()
        return self.searcher.set_search_properties(metric, mode, config, **spec)

    def suggest(self, trial_id: str) -> dict[str, Any] | str | None:
        if not self.live_trials:
            self._in_batch = 0
        if (self._in_batch if self.batch else len(self.live_trials)) >= self.max_concurrent:
            return None
        suggestion = self.searcher.suggest(trial_id)
        if isinstance(suggestion, dict):
            self.live_trials.add(trial_id)
            self._in_batch += 1
        return suggestion

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        self.searcher.on_trial_result(trial_id, result)

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        self.live_trials.discard(trial_id)
        self.searcher.on_trial_complete(trial_id, result=result, error=error)

    def save(self, checkpoint_path: str | os.PathLike[str]) -> None:
        self.searcher.save(checkpoint_path)

    def restore(self, checkpoint_path: str | os.PathLike[str]) -> None:
        self.searcher.restore(checkpoint_path)

    def _trials_for(self, num_samples: int) -> int:
        return self.searcher._trials_for(num_samples)

    def _most_running(self) -> int | None:
        return self.searcher._most_running()

    def _parts(self) -> Sequence[Searcher]:
        return [self.searcher]
