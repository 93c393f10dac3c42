"""Keeps a mode that was given for one metric from being applied to another that it plainly does not suit."""

from __future__ import annotations

from skate.train._retention import is_loss


def check_mode_carries_over(mode: str, given_for: str, metric: str, remedy: str) -> None:
    """Refuse, for example, to seek the lowest accuracy because the experiment seeks the lowest loss."""
    if is_loss(metric) != is_loss(given_for) and is_loss(metric) != (mode == "min"):
        raise ValueError(f"mode={mode!r} was given for {given_for!r}, and may not suit {metric!r}. {remedy}")
