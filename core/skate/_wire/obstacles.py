"""One link in the chain of reasons why something has not finished."""

from __future__ import annotations

from collections import Counter

from msgspec import Struct, field

from skate._wire.messages import Amounts

NAMED = 8


class Obstacle(Struct):
    """It reads as: subject, reason, link, and the subject of one of the blockers."""

    subject: str
    reason: str
    link: str = ""
    blockers: list[bytes] = field(default_factory=list)
    needs_all: bool = False
    """Otherwise the end of any one blocker lets it go on."""
    has_way_out: bool = False
    """It may go on even if none of them ever ends."""
    running: bytes | None = None
    """The task's id, if only its worker knows what it is waiting for."""
    is_settled: bool = False
    wanted: Amounts | None = None
    """The resources that it waits for, if any node's would do."""


class Holding(Struct):
    """Who holds some resources on one node."""

    holders: dict[str, int] = field(default_factory=dict)
    tasks: list[bytes] = field(default_factory=list)
    has_way_out: bool = False
    """A holder that is running nothing may be ended from outside."""

    def add(self, holder: str, running: list[bytes]) -> None:
        self.holders[holder] = self.holders.get(holder, 0) + 1
        self.tasks += running
        self.has_way_out |= not running


def with_holders(obstacle: Obstacle, holdings: list[Holding]) -> Obstacle:
    holders = sum((Counter(one.holders) for one in holdings), Counter[str]())
    if not holders:
        return Obstacle(obstacle.subject, f"{obstacle.reason}, and is about to start or held back to limit processes")
    listed = ", ".join(f"{count} x {holder}" if count > 1 else holder for holder, count in holders.most_common(NAMED))
    tasks = [task for one in holdings for task in one.tasks]
    has_way_out = len(tasks) > NAMED or any(one.has_way_out for one in holdings)
    reason = f"{obstacle.reason}, which is held by {listed}"
    return Obstacle(obstacle.subject, reason, ". One holder is ", tasks[:NAMED], has_way_out=has_way_out)


def duration(seconds: float) -> str:
    for unit, size, least in (("h", 3600, 7200), ("min", 60, 120), ("s", 1, 1), ("ms", 1e-3, 1e-3)):
        if seconds >= least:
            return f"{seconds / size:.3g} {unit}" if seconds / size < 999 else f"{seconds / size:,.0f} {unit}"
    return f"{max(seconds, 0) * 1e6:.0f} µs"
