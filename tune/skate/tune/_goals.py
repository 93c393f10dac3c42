"""Keeps a mode that was given for one metric from being applied to another that it plainly does not suit."""

from __future__ import annotations

from skate.train import CheckpointConfig
from skate.train._retention import settle_order


def check_mode_carries_over(mode: str, given_for: str, metric: str, remedy: str) -> None:
    """Refuse, for example, to seek the lowest accuracy because the experiment seeks the lowest loss."""
    if _is_loss(metric) != _is_loss(given_for) and _is_loss(metric) != (mode == "min"):
        raise ValueError(f"mode={mode!r} was given for {given_for!r}, and may not suit {metric!r}. {remedy}")


def _is_loss(name: str) -> bool:
    """Whether retention would refuse to assume that its highest is best."""
    try:
        settle_order(CheckpointConfig(1, name))
    except ValueError:
        return True
    return False
