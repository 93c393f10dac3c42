"""Grid search and random search."""

from __future__ import annotations

import random
from collections.abc import Mapping, Sequence
from typing import Any

from skate._common.checks import check_count, check_type
from skate.tune.search._space import Grid, fixed_by, resolve
from skate.tune.search.sample import seed_from
from skate.tune.search.searcher import Searcher

__all__ = ["BasicVariantGenerator"]


class BasicVariantGenerator(Searcher):
    """Goes through the grid once for each sample, drawing the other values at random.

    A trial's config depends only on the seed and its number, so an extended experiment equals a longer one.
    """

    _is_repeatable = True

    def __init__(
        self,
        points_to_evaluate: Sequence[Mapping[str, Any]] | None = None,
        max_concurrent: int = 0,
        constant_grid_search: bool = False,
        random_state: Any = None,
    ) -> None:
        super().__init__()
        check_count("max_concurrent", max_concurrent, 0)
        self._points = checked_points(points_to_evaluate)
        self._max_concurrent, self._draws_once_a_grid = max_concurrent, constant_grid_search
        self._given_seed = None if random_state is None else seed_from(random_state)

    def set_search_properties(self, metric: str | None, mode: str | None, config: dict[str, Any], **spec: Any) -> bool:
        self._seed = seed_from(self._given_seed)
        self._first_grids = [Grid(fixed_by(config, point)) for point in self._points]
        self._grid = Grid(config)
        self._sample = self._position = 0
        return True

    def suggest(self, trial_id: str) -> dict[str, Any]:
        grid = self._first_grids[self._sample] if self._sample < len(self._first_grids) else self._grid
        rng = random.Random(f"{self._seed}/{self._sample}/{0 if self._draws_once_a_grid else self._position}")
        config = resolve(grid[self._position], rng)
        self._position += 1
        if self._position == grid.size:
            self._sample, self._position = self._sample + 1, 0
        return config

    def _trials_for(self, num_samples: int) -> int:
        others = max(0, num_samples - len(self._first_grids))
        return sum(grid.size for grid in self._first_grids) + others * self._grid.size

    def _most_running(self) -> int | None:
        return self._max_concurrent or None


def checked_points(points: Sequence[Mapping[str, Any]] | None) -> list[Mapping[str, Any]]:
    check_type("points_to_evaluate", points, (list, tuple, type(None)), "a list of dicts")
    for point in points or ():
        check_type("Each of points_to_evaluate", point, Mapping, "a dict")
    return list(points or ())
