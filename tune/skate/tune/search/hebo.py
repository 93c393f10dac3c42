"""Refused, with a pointer to Optuna."""

from skate.tune.search._refused import Refused

__all__ = ["HEBOSearch"]


class HEBOSearch(Refused):
    _sampler = "GPSampler"
