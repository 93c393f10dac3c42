"""What operators use to measure their batches."""

from collections.abc import Callable
from typing import Any, TypeVar

from skate.train._sgd.meters import BATCH_COUNT, BATCH_SIZE, NUM_SAMPLES, AverageMeter, AverageMeterCollection

__all__ = ["BATCH_COUNT", "BATCH_SIZE", "NUM_SAMPLES", "AverageMeter", "AverageMeterCollection", "override"]

F = TypeVar("F", bound=Callable[..., Any])


def override(parent: type) -> Callable[[F], F]:
    """Decorate a method, to check that `parent` has one of its name."""

    def check(method: F) -> F:
        if not hasattr(parent, method.__name__):
            raise NameError(f"{parent.__name__} has no method {method.__name__!r} to override.")
        return method

    return check
