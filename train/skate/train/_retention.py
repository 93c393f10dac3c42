"""Decides which checkpoints to keep."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from skate.train._config import CheckpointConfig
from skate.train._metrics import check_score, lookup, number, score

logger = logging.getLogger("skate.train")

_LOSS = re.compile(
    r"\b(\w*loss(es)?|errors?|err|r?msl?e|mae|[sw]?mape|mase|nll|perplexity|ppl|wer|cer|cross ?entropy)\b"
)
_REVERSED = re.compile(r"\b(neg|negative|minus|inverse|reduction|improvement|win)\b")


def settle_order(config: CheckpointConfig, modes: Mapping[str, str] | None = None) -> CheckpointConfig:
    """The config with an order. `modes` has the sweep's mode for each metric that it optimizes."""
    if config.checkpoint_score_order is not None:
        return config
    if (order := _implied_order(config, modes or {})) is None:
        raise ValueError(
            f"checkpoint_score_attribute={config.checkpoint_score_attribute!r} looks like a loss, but nothing says "
            'whether its lowest or its highest is best. Pass checkpoint_score_order="min" to CheckpointConfig to keep '
            'the lowest, or "max" to keep the highest.'
        )
    return replace(config, checkpoint_score_order=order)


def settle_stored_order(config: CheckpointConfig, modes: Mapping[str, str] | None = None) -> CheckpointConfig:
    """For a config from records that hold "max" whether or not it was given. In doubt, every checkpoint is kept."""
    if config.checkpoint_score_order == "min":
        return config
    if order := _implied_order(config, modes or {}):
        return replace(config, checkpoint_score_order=order)
    logger.warning(
        "The records do not say whether the lowest %r is the best, so every checkpoint is kept.",
        config.checkpoint_score_attribute,
    )
    return replace(config, num_to_keep=None)


def _implied_order(config: CheckpointConfig, modes: Mapping[str, str]) -> str | None:
    name = config.checkpoint_score_attribute or ""
    if name in modes:
        return modes[name]
    return None if config.num_to_keep is not None and is_loss(name) else "max"


def is_loss(name: str) -> bool:
    """Whether a metric's name plainly says that lower is better."""
    words = " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()
    return bool(_LOSS.search(words) and not _REVERSED.search(words))


def check_rankable(metrics: Mapping[str, Any], config: CheckpointConfig) -> None:
    """For a report that has a checkpoint: raise `ScoreError` if retention could not rank it."""
    if config.num_to_keep is not None and config.checkpoint_score_attribute is not None:
        check_score(metrics, config.checkpoint_score_attribute, "checkpoint_score_attribute")


def ranking(reports: Sequence[Mapping[str, Any]], metric: str | None, mode: str) -> list[int]:
    """The positions of `reports`, worst first. One without a score is worse than any with one, and the later wins."""
    sign = 1 if mode == "max" else -1

    def merit(position: int) -> tuple[bool, float, int]:
        value = None if metric is None else score(reports[position], metric)
        return value is not None, sign * (value or 0), position

    return sorted(range(len(reports)), key=merit)


def surplus(reports: Sequence[Mapping[str, Any]], config: CheckpointConfig) -> list[int]:
    """Given the metrics of each stored checkpoint, oldest first, the positions of those to delete.

    The latest stays beside the best `num_to_keep`, because a restart needs it. So does any that cannot be ranked.
    """
    if config.num_to_keep is None:
        return []
    metric = config.checkpoint_score_attribute
    order = ranking(reports, metric, config.checkpoint_score_order or "max")
    if metric is not None:
        values = [lookup(report, metric) for report in reports]
        # A loop may save more often than it evaluates. But until one has the score, its name may be a mistake.
        is_reported = any(number(value) is not None for value in values)
        order = [at for at in order if number(values[at]) is not None or (values[at] is None and is_reported)]
    return sorted(position for position in order[: -config.num_to_keep] if position != len(reports) - 1)
