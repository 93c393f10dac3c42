"""Turns what the nodes remember of their tasks into a trace, and into a short reading of the run."""

from __future__ import annotations

import heapq
import json
import os
import statistics
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from skate._observe.observer import Observer, observing
from skate._observe.text import printable
from skate._wire.obstacles import duration

_STRAGGLER_TIMES, _STRAGGLER_LEAST_S, _LEAST_PEERS = 3, 0.1, 5
_TINY_S, _TINY_COUNT = 2e-4, 100
_TOLD = 3


class Run(NamedTuple):
    """One attempt at a task. Each time is the end of a stage, in seconds since 1970."""

    node: str
    id: str
    name: str
    job: str
    pid: int | None
    is_actors: bool
    state: str
    submitted: float
    had_inputs: float
    had_copies: float
    began: float
    loaded: float
    ended: float


class Timeline(NamedTuple):
    runs: list[Run]
    cpus: float
    dropped: int


def timeline(filename: str | os.PathLike[str] | None = None) -> list[dict[str, Any]] | None:
    """Write a trace for Perfetto, and print a reading of the run. Without a file, return the trace's events."""
    with observing() as observer:
        found = fetch(observer)
    if filename is None:
        return events(found)
    write(found, filename)
    print(printable("\n".join(reading(found))), file=sys.stderr)
    return None


def fetch(observer: Observer, most: int | None = None) -> Timeline:
    reports = observer.reports("attempts", most=most)
    runs = sorted(
        (Run(node, *row) for node, report in reports.items() for row in report["rows"]), key=lambda run: run.began
    )
    cpus, dropped = (sum(report[name] for report in reports.values()) for name in ("cpus", "dropped"))
    return Timeline(runs, cpus, dropped)


def write(found: Timeline, filename: str | os.PathLike[str]) -> None:
    with open(filename, "w", encoding="utf-8") as file:
        file.write(json.dumps(events(found)))


def lanes(runs: list[Run]) -> Iterator[tuple[Run, int]]:
    """Each run with its row among its process's, since an actor's calls may overlap."""
    busy: dict[tuple[str, int | None], list[tuple[float, int]]] = {}
    for run in runs:
        rows = busy.setdefault((run.node, run.pid), [])
        row = heapq.heappop(rows)[1] if rows and rows[0][0] <= run.began else len(rows)
        heapq.heappush(rows, (run.ended, row))
        yield run, row


def events(found: Timeline) -> list[dict[str, Any]]:
    """In the Trace Event Format. A node is a process there, and a worker a thread. Waits are asynchronous slices."""
    made: list[dict[str, Any]] = []
    processes: dict[str, int] = {}
    threads: dict[tuple[str, int | None, int], int] = {}

    def name(kind: str, text: str, **ids: int) -> None:
        made.append({"ph": "M", "name": f"{kind}_name", "args": {"name": text}, **ids})

    for number, (run, row) in enumerate(lanes(found.runs)):
        if (pid := processes.get(run.node)) is None:
            name("process", f"Node {run.node}", pid=(pid := processes.setdefault(run.node, len(processes) + 1)))
        if (tid := threads.get(key := (run.node, run.pid, row))) is None:
            label = f"{run.name.partition('.')[0] if run.is_actors else 'Worker'} (pid {run.pid})"
            name("thread", label, pid=pid, tid=(tid := threads.setdefault(key, 10**6 + len(threads))))
        place = {"pid": pid, "tid": tid, "args": {"task_id": run.id, "name": run.name, "state": run.state}}
        submitted, had_inputs, had_copies, began, loaded, ended = (round(time * 1e6) for time in run[-6:])
        for stage, start, end in (
            ("waiting for arguments", submitted, had_inputs),
            ("copying arguments", had_inputs, had_copies),
            ("queued", had_copies, began),
        ):
            if end > start:
                wait = {"name": stage, "cat": stage, "id2": {"local": hex(number)}, "pid": pid, "tid": tid}
                made += [wait | place | {"ph": "b", "ts": start}, wait | {"ph": "e", "ts": end}]
        if loaded > began:
            made.append(
                {"ph": "X", "name": "fetching arguments", "cat": "fetching", "ts": began, "dur": loaded - began} | place
            )
        made.append({"ph": "X", "name": run.name, "cat": "running", "ts": loaded, "dur": ended - loaded} | place)
    return made


def reading(found: Timeline) -> list[str]:
    if not (runs := found.runs):
        return ["No task has run yet."]
    span_s = max(run.ended for run in runs) - runs[0].began
    busy_s = _busy_s(runs)
    share = f", which is {busy_s / span_s / found.cpus:.0%} of {found.cpus:g} CPUs" if found.cpus and span_s else ""
    lines = [
        f"{len(runs):,} tasks in {duration(span_s)} kept {busy_s / (span_s or 1):.1f} workers busy on average{share}."
    ]
    if found.dropped:
        lines[0] += f" {found.dropped:,} older ones have been dropped."
    queued_s, loading_s = (
        statistics.median(run.began - run.had_copies for run in runs),
        sum(run.loaded - run.began for run in runs),
    )
    lines.append(f"The median task queued for {duration(queued_s)}.")
    if loading_s > max(0.3 * busy_s, _STRAGGLER_LEAST_S):
        lines.append(
            f"{loading_s / sum(run.ended - run.began for run in runs):.0%} of their time went on loading functions and "
            "arguments. Import heavy packages in the driver first, and pass large values as arrays."
        )
    by_name: dict[str, list[Run]] = {}
    for run in runs:
        by_name.setdefault(run.name, []).append(run)
    stragglers, tiny = [], []
    for name, alike in by_name.items():
        usual_s = statistics.median(run.ended - run.loaded for run in alike)
        slowest = max(alike, key=lambda run: run.ended - run.loaded)
        slowest_s = slowest.ended - slowest.loaded
        if len(alike) >= _LEAST_PEERS and slowest_s > max(_STRAGGLER_TIMES * usual_s, _STRAGGLER_LEAST_S):
            text = f"Straggler: a call of {name}() took {duration(slowest_s)}, and its median is {duration(usual_s)}"
            stragglers.append((slowest_s, f"{text} (task {slowest.id})."))
        if len(alike) >= _TINY_COUNT and usual_s < _TINY_S:
            remedy = "Give each call more to do" if slowest.is_actors else "Group them, as skate.map does"
            text = f"Too small: {len(alike):,} calls of {name}() took {duration(usual_s)} each"
            tiny.append((len(alike), f"{text}, less than sending one costs. {remedy}."))
    return lines + [text for findings in (stragglers, tiny) for _, text in sorted(findings, reverse=True)[:_TOLD]]


def _busy_s(runs: list[Run]) -> float:
    """Calls that overlap in one process count once."""
    total_s, until = 0.0, dict[tuple[str, int | None], float]()
    for run in runs:
        before = until.get(process := (run.node, run.pid), 0)
        total_s += max(0, run.ended - max(run.began, before))
        until[process] = max(before, run.ended)
    return total_s
