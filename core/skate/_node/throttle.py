"""Limits how many tasks are in progress at once, beyond what resources do.

A blocked task lends its CPUs, and a task may ask for none. Either way the next would start at once, in a process of
its own, until every queued task had one. So past a base, each depth of nesting may grow only at a set pace.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass

_PACE_S = 0.01
_PACE_WHILE_BLOCKED_S = 0.1
_PACE_BEHIND_A_QUEUE_S = 2.0
_RECOVERY_S = 30.0


@dataclass
class Level:
    leases: int = 0
    blocked: int = 0
    allowed: int = 0
    full_since: float | None = None


class Throttle:
    def __init__(self, cpus: float) -> None:
        self._base = 2 * max(1, math.ceil(cpus))
        self.levels: defaultdict[int, Level] = defaultdict(lambda: Level(allowed=self._base))
        self.wake_at = math.inf
        """When something that was refused would be allowed."""
        self.deepest_queued = 0
        self._cap: int | None = None
        self._capped_at = 0.0

    def allows(self, depth: int, now: float) -> bool:
        if self._cap is not None and self.running() >= self._cap:
            return False
        level = self.levels[depth]
        if level.leases < level.allowed:
            level.full_since = None
            return True
        if level.full_since is None:
            level.full_since = now
        due = level.full_since + self._pace(depth, level)
        if now < due:
            self.wake_at = min(self.wake_at, due)
            return False
        level.allowed, level.full_since = level.leases + 1, None
        return True

    def _pace(self, depth: int, level: Level) -> float:
        if not level.blocked:
            return _PACE_S
        if self.deepest_queued <= depth:
            return _PACE_WHILE_BLOCKED_S
        # Their children are queueing already, and one more parent would most likely only add to that queue.
        return math.ldexp(_PACE_BEHIND_A_QUEUE_S, min(level.allowed - self._base, 5))

    def running(self) -> int:
        return sum(level.leases - level.blocked for level in self.levels.values())

    def make_room(self, now: float) -> bool:
        """Memory ran short. Allow one task fewer than there is now, and return whether that is possible."""
        running = self.running()
        self._cap, self._capped_at = max(1, min(running - 1, self._cap or running)), now
        return running > 1

    def relax(self, now: float, is_idle: bool) -> None:
        if is_idle:
            self._cap = None
        elif self._cap is not None and now - self._capped_at > _RECOVERY_S:
            self._cap, self._capped_at = self._cap + 1, now

    def shrink(self) -> None:
        """Spare workers have been retired, so growing again means starting processes again."""
        for level in self.levels.values():
            level.allowed = max(self._base, level.leases)
