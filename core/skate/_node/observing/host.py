"""Reports on the machine: its use, users' metrics, the node's log files and the files that jobs wrote."""

from __future__ import annotations

import contextlib
import os
from functools import partial
from pathlib import Path

from skate._cluster import copies
from skate._node.observing.view import Report, Row, View
from skate._node.resources import in_units
from skate._wire.launch import package_folder

_PAGE_BYTES = 2**20


def vitals(view: View) -> Report:
    pool, arena = view.core.pool, view.store.arena.allocator
    report = {
        "memory_used": view.memory.used,
        "memory_total": view.memory.total,
        "store_used": arena.used,
        "store_total": arena.capacity,
        "spilled": view.store.spill.allocator.used,
        "total": in_units(pool.total),
        "free": in_units(pool.free),
        "workers": len(view.processes),
    }
    return report | (yield partial(_machine, list(pool.total_gpus)))


def _machine(gpus: list[str]) -> Row:
    import psutil

    times = psutil.cpu_times()
    idle_s = times.idle + getattr(times, "iowait", 0)
    all_s = sum(times) - getattr(times, "guest", 0) - getattr(times, "guest_nice", 0)  # which `user` includes
    return {"cpu_busy_s": all_s - idle_s, "cpu_all_s": all_s, "gpus": _gpus(gpus) if gpus else []}


def _gpus(ids: list[str]) -> list[Row]:
    """Those that are only declared have no figures."""
    import pynvml

    rows = []
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            for id in ids:
                find = pynvml.nvmlDeviceGetHandleByIndex if id.isdigit() else pynvml.nvmlDeviceGetHandleByUUID
                device = find(int(id) if id.isdigit() else id)
                memory, share = pynvml.nvmlDeviceGetMemoryInfo(device), pynvml.nvmlDeviceGetUtilizationRates(device).gpu
                rows.append({"id": id, "busy": share / 100, "memory_used": memory.used, "memory_total": memory.total})
        finally:
            pynvml.nvmlShutdown()
    return rows


def meters(view: View) -> Row:
    return {"rows": view.meters.rows(), "dropped": view.meters.dropped}


def logs(view: View) -> Report:
    def sizes() -> dict[str, int]:
        found = {}
        for entry in os.scandir(f"{view.config.session_dir}/logs"):
            with contextlib.suppress(FileNotFoundError):
                if ".log" in entry.name:
                    found[entry.name] = entry.stat().st_size
        return found

    return (yield sizes)


def log(view: View, name: str, offset: int) -> Report:
    """A page of a file, and where it begins. A negative offset counts from the end."""
    if os.path.basename(name) != name or ".log" not in name:
        raise ValueError(f"{name!r} is not the name of a log.")

    def page() -> tuple[int, bytes]:
        with contextlib.suppress(FileNotFoundError), open(f"{view.config.session_dir}/logs/{name}", "rb") as file:
            size = os.fstat(file.fileno()).st_size
            start = max(0, size + offset) if offset < 0 else offset if offset <= size else 0  # it has been rotated
            return start, os.pread(file.fileno(), _PAGE_BYTES, start)
        return 0, b""

    return (yield page)


def outputs(view: View, name: str) -> Report:
    """A submitted job's folders on this machine, and the names of all those in which this node may run workers."""
    jobs = [id for id, part in view.cluster.jobs.parts.items() if not part.job.is_over] if view.cluster else []

    def look() -> Row:
        links = (link for job in jobs for link in Path(package_folder(view.config.session_dir, job)).glob("*"))
        return {"folders": list(map(str, copies.of_job(name))), "in_use": [link.resolve().name for link in links]}

    return (yield look)


def delete_outputs(view: View, name: str, spared: list[str]) -> Report:
    yield partial(copies.delete_job, name, spared)
    return True
