"""Workers that have nothing to run."""

from __future__ import annotations

from collections import OrderedDict

from skate._node.clients import Flavor, Worker

_KEPT_S = 2.0
_MOST_SPARE = 32
"""Tasks that each have an environment of their own leave a worker each."""


class IdleWorkers:
    def __init__(self, kept: int) -> None:
        self._kept = kept
        self._by_flavor: dict[Flavor, OrderedDict[Worker, None]] = {}
        self.since: dict[Worker, float] = {}
        """Oldest first."""

    def add(self, worker: Worker, now: float) -> None:
        if (line := self._by_flavor.get(worker.flavor)) is None:
            line = self._by_flavor[worker.flavor] = OrderedDict()
        line[worker] = None
        if not worker.is_up:
            line.move_to_end(worker, last=False)
        self.since[worker] = now

    def take(self, flavor: Flavor) -> Worker | None:
        """The one that ran last, whose caches are warm."""
        if not (line := self._by_flavor.get(flavor)):
            return None
        worker = next(reversed(line))
        self.discard(worker)
        return worker

    def has_one_up(self, flavor: Flavor) -> bool:
        line = self._by_flavor.get(flavor)
        return line is not None and any(worker.is_up for worker in reversed(line))

    def discard(self, worker: Worker) -> None:
        self.since.pop(worker, None)
        if (line := self._by_flavor.get(worker.flavor)) is not None:
            line.pop(worker, None)
            if not line:
                del self._by_flavor[worker.flavor]

    def surplus(self, now: float) -> list[Worker]:
        """Take out those that have long been idle, beyond the number that is always kept."""
        spare = list(self.since)[: max(0, len(self.since) - self._kept)]
        recent = spare[-_MOST_SPARE:]
        spare = spare[:-_MOST_SPARE] + [one for one in recent if now - self.since[one] > _KEPT_S and one.is_up]
        for worker in spare:
            self.discard(worker)
        return spare
