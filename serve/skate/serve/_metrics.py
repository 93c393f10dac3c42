"""Counts of requests, in plain numbers that are cheap to keep and to send."""

from __future__ import annotations

import time
from bisect import bisect_left

import msgspec

from skate.serve._records import Key

LATENCY_BOUNDS_S = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Tally(msgspec.Struct):
    outcomes: dict[int | str, int] = {}
    buckets: list[int] = msgspec.field(default_factory=lambda: [0] * (len(LATENCY_BOUNDS_S) + 1))
    total_s: float = 0

    def add(self, outcome: int | str, began: float) -> float:
        """Count a request that began at this `time.monotonic()`, and return how long it took."""
        elapsed_s = time.monotonic() - began
        self.outcomes[outcome] = self.outcomes.get(outcome, 0) + 1
        self.buckets[bisect_left(LATENCY_BOUNDS_S, elapsed_s)] += 1
        self.total_s += elapsed_s
        return elapsed_s


class ReplicaMetrics(msgspec.Struct):
    key: Key
    replica: str
    tally: Tally
    ongoing: int
    queued: dict[Key, int]
    """The calls of its own handles that wait for a replica."""
