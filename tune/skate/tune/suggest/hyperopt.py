"""An older name of `skate.tune.search.hyperopt`."""

from skate.tune.search.hyperopt import HyperOptSearch

__all__ = ["HyperOptSearch"]
