"""Refused, with a pointer to Optuna."""

from skate.tune.search._refused import Refused

__all__ = ["NevergradSearch"]


class NevergradSearch(Refused):
    _sampler = "CmaEsSampler"
