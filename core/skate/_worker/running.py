"""What a worker's engine knows about the code that is calling it."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar

from skate._wire.messages import Needs, Placement, Work


class Running:
    """A task or actor call in progress."""

    is_cancelled = False
    is_interruptible = False
    waits = 0
    """How many of its threads and callbacks are waiting for objects."""
    consumed = 0
    wake: Callable[[], object] | None = None
    """Tells a generator that it has been cancelled, or that more of its items have been consumed."""
    interrupt: Callable[[], object] | None = None

    def __init__(self, id: bytes, work: Work, needs: Needs, placement: Placement | None) -> None:
        self.id, self.work, self.needs, self.placement = id, work, needs, placement


current: ContextVar[Running | None] = ContextVar("running", default=None)
"""Set where several calls run at once."""
