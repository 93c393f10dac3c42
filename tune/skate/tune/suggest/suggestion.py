"""An older name of `skate.tune.search`."""

from skate.tune.search import ConcurrencyLimiter, Searcher

__all__ = ["ConcurrencyLimiter", "Searcher"]
