"""Ways for ranks to meet that need no framework. Every rank must make the same calls in the same order."""

from __future__ import annotations

from typing import TypeVar

from skate.train._session import current_or_default

__all__ = ["barrier", "broadcast_from_rank_zero"]

T = TypeVar("T")


def barrier() -> None:
    """Wait until every rank has called it."""
    current_or_default().meet("barrier()", None)


def broadcast_from_rank_zero(data: T) -> T:
    """Give every rank a copy of rank 0's `data`, which must pickle."""
    session = current_or_default()
    shared: T = session.meet("broadcast_from_rank_zero()", data if session.context.world_rank == 0 else None)
    return shared
