"""An older name of `skate.tune.search.sample`."""

from skate.tune.search.sample import Categorical, Domain, Float, Function, Integer

__all__ = ["Categorical", "Domain", "Float", "Function", "Integer"]
