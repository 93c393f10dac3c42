"""Decides when ranks may go on from a meeting, and when they never will because one is out of step.

A rank is parked while it waits in `report` or a barrier, and once it has returned. The others send a pulse twice
a second. A slow rank is never an error: only ranks that provably wait for each other are.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

REPORT = "report()"
RETURNED = "returned"
PATIENCE_S = 2.5
_IDLE_SHARE = 0.05


@dataclass(frozen=True)
class Progress:
    steps: int = 0
    """Forward passes of prepared models that lead to averaging."""
    averagings: int = 0
    """Those begun in shared memory."""
    collectives: int = 0
    """Those begun in the process group."""


@dataclass(frozen=True)
class Pulse:
    progress: Progress
    in_collective: bool
    """Whether the training thread is in code that may wait for peers."""
    cpu_s: float
    spins: bool = False
    """NCCL waits in any later use of the GPU, and busily. Its count of collectives is exact, though."""


class Lockstep:
    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self._reports = 0
        self._parked: dict[int, str] = {}
        self._progress: dict[int, Progress] = {}
        self._still: dict[int, tuple[float, Pulse]] = {}
        """By rank, the first of the latest pulses that show no sign of work, and its time."""
        self._heard_at: dict[int, float] = {}
        self._mismatched_at: float | None = None

    def park(self, rank: int, place: str, progress: Progress, now: float) -> bool:
        """Return whether all ranks have now met in one place, and so go on."""
        self._parked[rank], self._progress[rank] = place, progress
        self._still.pop(rank, None)
        if place != next(iter(self._parked.values())) and self._mismatched_at is None:
            self._mismatched_at = now
        if len(self._parked) < self._world_size or self._mismatched_at is not None:
            return False
        self._parked.clear()
        self._reports += place == REPORT
        return True

    def pulse(self, rank: int, pulse: Pulse, now: float) -> None:
        if rank in self._parked:
            return
        self._progress[rank], self._heard_at[rank] = pulse.progress, now
        since, first = self._still.get(rank, (now, pulse))
        is_idle = pulse.in_collective and pulse.cpu_s - first.cpu_s <= _IDLE_SHARE * (now - since)
        if is_idle or (pulse.spins and self._is_ahead_of_parked(rank)):
            self._still[rank] = (since, first) if pulse.progress == first.progress else (now, pulse)
        else:
            self._still.pop(rank, None)

    def verdict(self, now: float) -> tuple[int, str] | None:
        """The rank that is out of step and a description, if the ranks can never meet again."""
        if len(self._parked) + len(self._still) < self._world_size and self._mismatched_at is None:
            return None
        stuck = [rank for rank, (since, _) in self._still.items() if self._heard_at[rank] - since >= PATIENCE_S]
        nobody_moves = len(self._parked) + len(stuck) == self._world_size
        if self._mismatched_at is not None:
            is_hopeless = nobody_moves or now - self._mismatched_at > 2 * PATIENCE_S
        elif self._parked:
            is_hopeless = nobody_moves and any(map(self._is_ahead_of_parked, stuck))
        else:
            is_hopeless = nobody_moves and len({(at.steps, at.averagings) for at in self._progress.values()}) > 1
        return self._explain(sorted([*self._parked, *stuck])) if is_hopeless else None

    def desertion(self, progress: Mapping[int, Progress]) -> tuple[int, str] | None:
        """The verdict on a link that broke with every rank alive: one that has returned may have closed it."""
        self._progress.update(progress)
        return self._explain(sorted(progress)) if RETURNED in self._parked.values() else None

    def _is_ahead_of_parked(self, rank: int) -> bool:
        own = self._progress[rank]
        parked = (self._progress[other] for other in self._parked)
        return any(own.collectives > other.collectives or own.averagings > other.averagings for other in parked)

    def _explain(self, ranks: list[int]) -> tuple[int, str]:
        states = {rank: self._describe(rank) for rank in ranks}
        counts = Counter(states.values())
        odd = min(ranks, key=lambda rank: (counts[states[rank]], -rank))
        groups = {state: [rank for rank in ranks if states[rank] == state] for state in [states[odd], *counts]}
        lines = "".join(f"\n  {_name(members)}: {state}" for state, members in groups.items())
        return odd, (
            f"Rank {odd} is out of step with the others, after {_count(self._reports, 'report')}.{lines}\n"
            "Every rank must take the same number of steps, and call report() equally often. Give them equally many "
            "batches, as prepare_data_loader() does, or put the loop in `with model.join():`."
        )

    def _describe(self, rank: int) -> str:
        place, progress = self._parked.get(rank), self._progress[rank]
        if place is None:
            doing = "waits in a gradient step or another collective"
        else:
            doing = "has returned from the training function" if place == RETURNED else f"waits in {place}"
        has_steps = any(each.steps for each in self._progress.values())
        return f"{doing}, having begun {_count(progress.steps, 'step')}" if has_steps else doing


def _name(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:8]))}{more}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
