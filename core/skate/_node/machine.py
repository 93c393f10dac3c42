"""Finds what this process may use of the machine: CPUs and memory."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from pathlib import Path

STORE_SHARE = 0.3
"""Of memory, unless the user says otherwise."""

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def cgroup_folders(controller: str, root: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> Iterator[Path]:
    """This process's cgroup and those above it, in either version. A container sees only some of them."""
    for line in read(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(",") or not controllers:
            own = Path(path.lstrip("/"))
            for folder in (own, *own.parents):
                yield root / (controller if controllers else "") / folder


def read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def cpu_count(root: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    limits: list[float] = [len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1]
    for folder in cgroup_folders("cpu", root, membership):
        fields = read(folder / "cpu.max").split() or [read(folder / f"cpu.cfs_{n}_us") for n in ("quota", "period")]
        if all(field.isdigit() for field in fields):
            limits.append(int(fields[0]) / int(fields[1]))
    return max(1, int(min(limits)))


def memory_limit(root: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> tuple[int, Path | None]:
    """The bytes of memory, and the cgroup that limits them if one does."""
    found: tuple[int, Path | None] = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), None
    for folder in cgroup_folders("memory", root, membership):
        limit = read(folder / "memory.max") or read(folder / "memory.limit_in_bytes")
        if limit.isdigit() and int(limit) < found[0]:
            found = int(limit), folder
    return found
