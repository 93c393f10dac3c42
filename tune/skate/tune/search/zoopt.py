"""Refused, with a pointer to Optuna."""

from skate.tune.search._refused import Refused

__all__ = ["ZOOptSearch"]


class ZOOptSearch(Refused):
    pass
