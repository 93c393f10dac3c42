"""Finds and reads the nodes' log files."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator
from typing import NamedTuple

from skate._observe import tables
from skate._observe.observer import Observer

_FOLLOW_S = 0.25
_TAIL_BYTES = 2**17


class Source(NamedTuple):
    node: str
    name: str
    pid: int | None = None
    """Only this process's lines."""


def of_job(job: str, pid: int | None = None) -> Source:
    """A job's own node has the output of all its workers, and its id begins the job's."""
    return Source(job[:12], f"job-{job}.log", pid)


def locate(observer: Observer, id: str, node: str | None = None) -> Source:
    """`id` is a file's name, or the id of a job, an actor or a task."""
    if ".log" in id:
        nodes = [one for one, files in observer.reports("logs", node).items() if id in files]
        if own := [one for one in nodes if id.startswith(f"job-{one}")] or nodes[:1] * (len(nodes) == 1):
            return Source(own[0], id)
        raise ValueError(
            f"{len(nodes)} nodes have a log named {id}. `skate logs` lists them, and --node-id chooses one."
        )
    for kind, field in (("jobs", None), ("actors", "pid"), ("tasks", "worker_pid")):
        if (row := tables.find(observer, kind, id)) is not None:
            if not row["job_id"] or (field and not row[field]):
                raise ValueError(f"{id} has not run, so it has no log.")
            return of_job(row["job_id"], row[field] if field else None)
    raise ValueError(f"The cluster knows of no job, actor or task {id}. `skate list` shows them.")


def page(observer: Observer, source: Source, offset: int) -> tuple[int, bytes]:
    if not (reports := observer.reports("log", source.node, name=source.name, offset=offset)):
        raise ConnectionError(f"The node {source.node}, which has {source.name}, has left the cluster.")
    start, content = reports[source.node]
    return start, content


class _Reader:
    def __init__(self, observer: Observer, source: Source, offset: int) -> None:
        self._observer, self._source = observer, source
        self.start = self._offset = page(observer, source, offset)[0] if offset else 0

    def lines(self) -> Iterator[str]:
        """Those that have been written since the last call."""
        mark = "" if self._source.pid is None else f" pid={self._source.pid})"
        while (found := page(self._observer, self._source, self._offset))[1]:
            start, content = found
            whole = content[: content.rfind(b"\n") + 1] or content
            self._offset = start + len(whole)
            yield from (line for line in whole.decode(errors="replace").splitlines(True) if mark in line)


def read(observer: Observer, source: Source, tail: int = -1, follow: bool = False) -> Iterator[str]:
    """`tail` is how many lines to begin with, or -1 for all."""
    reader = _Reader(observer, source, 0)
    for reach in itertools.count() if tail >= 0 else ():
        reader = _Reader(observer, source, -_TAIL_BYTES * 8**reach)
        if len(lines := list(reader.lines())) > tail or not reader.start:  # the first may be only the end of a line
            yield from lines[max(0, len(lines) - tail) :]
            break
    yield from reader.lines()
    while follow:
        time.sleep(_FOLLOW_S)
        yield from reader.lines()
