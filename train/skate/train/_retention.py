"""Decides which checkpoints to keep."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from skate.train._config import CheckpointConfig
from skate.train._metrics import score


def ranking(reports: Sequence[Mapping[str, Any]], metric: str | None, mode: str) -> list[int]:
    """The positions of `reports`, worst first. One without a score is worse than any with one, and the later wins."""
    sign = 1 if mode == "max" else -1

    def merit(position: int) -> tuple[bool, float, int]:
        value = None if metric is None else score(reports[position], metric)
        return value is not None, sign * (value or 0), position

    return sorted(range(len(reports)), key=merit)


def surplus(reports: Sequence[Mapping[str, Any]], config: CheckpointConfig) -> list[int]:
    """Given the metrics of each stored checkpoint, oldest first, the positions of those to delete.

    The latest stays beside the best `num_to_keep`, because a restart needs it.
    """
    if config.num_to_keep is None:
        return []
    order = ranking(reports, config.checkpoint_score_attribute, config.checkpoint_score_order)
    return sorted(position for position in order[: -config.num_to_keep] if position != len(reports) - 1)
