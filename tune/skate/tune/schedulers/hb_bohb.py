"""Refused. It can be imported, as libraries do without using it."""

from typing import Any

from skate.tune.schedulers.trial_scheduler import FIFOScheduler

__all__ = ["HyperBandForBOHB"]


class HyperBandForBOHB(FIFOScheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError("Skate does not support HyperBandForBOHB. Use ASHAScheduler with OptunaSearch.")
