"""An older name of `skate.tune.search.bayesopt`."""

from skate.tune.search.bayesopt import BayesOptSearch

__all__ = ["BayesOptSearch"]
