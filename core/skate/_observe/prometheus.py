"""The cluster's figures, and users' own, in Prometheus' text format."""

from __future__ import annotations

import collections
import itertools
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec

from skate._observe import tables
from skate._observe.observer import Observer
from skate._wire.series import Series

_Shape = tuple[str, str, tuple[float, ...]]

_VITALS = {
    "cpu_busy_s": ("skate_node_cpu_busy_seconds_total", "counter", "Time that the machine's CPUs have worked."),
    "memory_used": ("skate_node_memory_used_bytes", "gauge", "Memory that cannot be reclaimed."),
    "memory_total": ("skate_node_memory_bytes", "gauge", "The machine's or container's memory."),
    "store_used": ("skate_store_used_bytes", "gauge", "Objects in shared memory."),
    "store_total": ("skate_store_bytes", "gauge", "Room for objects in shared memory."),
    "spilled": ("skate_store_spilled_bytes", "gauge", "Objects on disk."),
    "workers": ("skate_workers", "gauge", "Worker processes, actors included."),
}
_GPU = {
    "busy": ("skate_gpu_busy_ratio", "gauge", "The share of time that the GPU worked."),
    "memory_used": ("skate_gpu_memory_used_bytes", "gauge", "The GPU's memory in use."),
}


class _Families:
    def __init__(self) -> None:
        self._lines: dict[str, list[str]] = {}

    def add(self, name: str, kind: str, about: str, labels: Mapping[str, str], value: float, suffix: str = "") -> None:
        head = [f"# HELP {name} {_escaped(about)}", f"# TYPE {name} {kind}"]
        pairs = ",".join('{}="{}"'.format(key, _escaped(text).replace('"', '\\"')) for key, text in labels.items())
        self._lines.setdefault(name, head).append(f"{name}{suffix}{{{pairs}}} {_number(value)}")

    def __str__(self) -> str:
        return "".join(f"{line}\n" for lines in self._lines.values() for line in lines)


def _escaped(text: str) -> str:
    return text.replace("\\", "\\\\").replace("\n", "\\n")


def _number(value: float) -> str:
    return {"inf": "+Inf", "-inf": "-Inf", "nan": "NaN"}.get(text := repr(float(value)), text)


def exposition(observer: Observer) -> str:
    families, nodes = _Families(), observer.nodes()
    for state, is_alive in (("ALIVE", True), ("DEAD", False)):
        count = sum(node.alive == is_alive for node in nodes)
        families.add("skate_nodes", "gauge", "Nodes, by state.", {"state": state}, count)
    for node, vitals in observer.reports("vitals").items():
        for key, (name, kind, about) in _VITALS.items():
            families.add(name, kind, about, {"node": node}, vitals[key])
        for gpu, (key, (name, kind, about)) in itertools.product(vitals["gpus"], _GPU.items()):
            families.add(name, kind, about, {"node": node, "gpu": gpu["id"]}, gpu[key])
        for name, total in vitals["total"].items():
            free = vitals["free"].get(name, 0)
            for state, amount in (("USED", total - free), ("AVAILABLE", free)) if not name.startswith("node:") else ():
                labels = {"node": node, "name": name, "state": state}
                families.add("skate_resources", "gauge", "What tasks and actors may reserve.", labels, amount)
    for node, report in observer.reports("task_counts").items():
        for name, _, state, count, seconds in report["rows"]:
            labels = {"node": node, "name": name}
            if state not in ("FINISHED", "FAILED"):
                families.add("skate_tasks", "gauge", "Unfinished tasks.", labels | {"state": state}, count)
                continue
            families.add("skate_tasks_ended_total", "counter", "Attempts at tasks.", labels | {"state": state}, count)
            if state == "FINISHED":
                families.add("skate_task_seconds_total", "counter", "Time spent running tasks.", labels, seconds)
    for row in tables.actor_summary(observer):
        for state, count in row["state_counts"].items():
            families.add("skate_actors", "gauge", "Actors.", {"name": row["class_name"], "state": state}, count)
    _add_users(families, observer.reports("meters"))
    return str(families)


def _add_users(families: _Families, reports: Mapping[str, Any]) -> None:
    rows = []
    for node, report in reports.items():
        about = "Updates of users' metrics that were past the limit on series."
        families.add("skate_metric_updates_dropped_total", "counter", about, {"node": node}, report["dropped"])
        rows += [(node, *row) for row in msgspec.convert(report["rows"], list[tuple[Series, list[float]]])]
    descriptions = {series.name: series.description for _, series, _ in reversed(rows) if series.description}
    names = _distinct_names({_shape(series) for _, series, _ in rows})
    for node, series, values in rows:
        for suffix, more, value in _samples(series, values):
            labels = {"node": node, **dict(series.tags), **more}
            families.add(names[_shape(series)], series.kind, descriptions.get(series.name, ""), labels, value, suffix)


def _shape(series: Series) -> _Shape:
    return series.name, series.kind, series.boundaries


def _distinct_names(shapes: set[_Shape]) -> dict[_Shape, str]:
    """Metrics of one name but of different kinds or boundaries cannot be added up, so each gets a name of its own.

    None keeps the plain name, which would otherwise mean now one and now another.
    """

    def claimed(name: str, kind: str) -> list[str]:
        return [name + suffix for suffix in (("", "_bucket", "_sum", "_count") if kind == "histogram" else ("",))]

    claims = collections.Counter(each for name, kind, _ in shapes for each in claimed(name, kind))
    names = {}
    for shape in shapes:
        name, kind, boundaries = shape
        mark = f"histogram_{zlib.crc32(repr(boundaries).encode()):08x}" if boundaries else kind
        names[shape] = f"{mark}:{name}" if any(claims[each] > 1 for each in claimed(name, kind)) else name
    return names


def _samples(series: Series, values: list[float]) -> Iterator[tuple[str, dict[str, str], float]]:
    if series.kind != "histogram":
        yield "", {}, values[0]
        return
    bounds: Iterable[str] = (*map(_number, series.boundaries), "+Inf")
    for bound, count in zip(bounds, itertools.accumulate(values[:-1]), strict=True):
        yield "_bucket", {"le": bound}, count
    yield "_sum", {}, values[-1]
    yield "_count", {}, sum(values[:-1])
