"""Searchers propose the configs of trials."""

from skate.tune.search import sample
from skate.tune.search.basic_variant import BasicVariantGenerator
from skate.tune.search.concurrency_limiter import ConcurrencyLimiter
from skate.tune.search.sample import grid_search
from skate.tune.search.searcher import Searcher

__all__ = ["BasicVariantGenerator", "ConcurrencyLimiter", "Searcher", "grid_search", "sample"]
