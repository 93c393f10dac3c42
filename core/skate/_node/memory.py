"""Watches memory, from a thread of its own, so that the node can act before the kernel does."""

from __future__ import annotations

import re
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from skate._node.machine import memory_limit, read
from skate._processes import children_of

_INTERVAL_S = 0.1
_THRESHOLD = 0.95


class MemoryWatch:
    def __init__(
        self, workers_limit: int | None, pids: Callable[[], list[int]], report: Callable[[dict[int, int], str], None]
    ) -> None:
        """`report` is given the bytes that each process uses with its descendants, and the nature of the shortage."""
        self.total, self._cgroup = memory_limit()
        self.is_short, self.used = False, 0
        self._workers_limit, self._pids, self._report = workers_limit, pids, report

    def start(self) -> None:
        threading.Thread(target=self._watch, name="skate-memory", daemon=True).start()

    def _watch(self) -> None:
        while True:
            time.sleep(_INTERVAL_S)
            used = self.used = self._used()
            self.is_short = used > _THRESHOLD * self.total
            if not self.is_short and self._workers_limit is None:
                continue
            usage = {pid: _footprint(pid) for pid in self._pids()}
            if self.is_short:
                self._report(usage, f"the node uses {_mib(used)} of its {_mib(self.total)}")
            elif self._workers_limit is not None and (used := sum(usage.values())) > self._workers_limit:
                self._report(usage, f"workers use {_mib(used)}, over the memory_limit of {_mib(self._workers_limit)}")

    def _used(self) -> int:
        """What the kernel could not reclaim."""
        if self._cgroup is None:
            import psutil

            return self.total - int(psutil.virtual_memory().available)
        used = read(self._cgroup / "memory.current") or read(self._cgroup / "memory.usage_in_bytes")
        stats = dict(line.split() for line in read(self._cgroup / "memory.stat").splitlines())
        cache = (stats.get(f"total_{name}", stats.get(name, 0)) for name in ("active_file", "inactive_file"))
        return int(used or 0) - sum(map(int, cache))


def _footprint(pid: int) -> int:
    """Its share of anonymous memory, which leaves out the store and counts what it has from its fork server fairly."""
    if sys.platform != "linux":
        import psutil

        try:
            return int(psutil.Process(pid).memory_info().rss)
        except psutil.Error:
            return 0
    found = re.search(r"Pss_Anon:\s+(\d+)", read(Path(f"/proc/{pid}/smaps_rollup")))
    return (int(found[1]) * 1024 if found else 0) + sum(map(_footprint, children_of(pid)))


def _mib(size: int) -> str:
    return f"{size / 2**20:,.0f} MiB"
