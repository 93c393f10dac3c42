"""Ray's searchers that Skate leaves to Optuna. They can be imported, as libraries do without using them."""

from __future__ import annotations

from typing import Any

from skate.tune.search.searcher import Searcher


class Refused(Searcher):
    _sampler = "TPESampler"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(
            f"Skate does not support {type(self).__name__}. Use skate.tune.search.optuna.OptunaSearch, "
            f"whose nearest method is sampler=optuna.samplers.{self._sampler}()."
        )
