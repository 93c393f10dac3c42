"""The standard library's `multiprocessing.Pool`, on actors."""

from multiprocessing import TimeoutError

from skate.util.multiprocessing.pool import Pool

__all__ = ["Pool", "TimeoutError"]
