"""An older name of `skate.tune.search`."""

from skate.tune.search import BasicVariantGenerator, ConcurrencyLimiter, Searcher, grid_search

__all__ = ["BasicVariantGenerator", "ConcurrencyLimiter", "Searcher", "grid_search"]
