"""An older name of `skate.tune.search.optuna`."""

from skate.tune.search.optuna import OptunaSearch

__all__ = ["OptunaSearch"]
