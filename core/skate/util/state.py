"""Lists a cluster's nodes, tasks, actors, objects, placement groups, jobs and logs."""

from __future__ import annotations

import fnmatch
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from skate._observe import logs, tables
from skate._observe.observer import DEFAULT_TIMEOUT_S, observing
from skate._wire.filters import Filter

__all__ = [
    "State",
    "get_actor",
    "get_job",
    "get_log",
    "get_node",
    "get_objects",
    "get_placement_group",
    "get_task",
    "get_worker",
    "list_actors",
    "list_jobs",
    "list_logs",
    "list_nodes",
    "list_objects",
    "list_placement_groups",
    "list_tasks",
    "list_workers",
    "summarize_actors",
    "summarize_objects",
    "summarize_tasks",
]


class State(dict[str, Any]):
    """One thing's fields, as keys and as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"There is no field {name!r}. The fields are {', '.join(self)}.")
        return self[name]

    def asdict(self) -> dict[str, Any]:
        return dict(self)


class _Lister(Protocol):
    def __call__(
        self,
        address: str | None = None,
        filters: Sequence[Filter] | None = None,
        limit: int = 100,
        timeout: float = DEFAULT_TIMEOUT_S,
        detail: bool = False,
        raise_on_missing_output: bool = True,
    ) -> list[State]: ...


class _Getter(Protocol):
    def __call__(self, id: Any, address: str | None = None, timeout: float = DEFAULT_TIMEOUT_S) -> State | None: ...


def _lister(kind: str) -> _Lister:
    def list_(
        address: str | None = None,
        filters: Sequence[Filter] | None = None,
        limit: int = 100,
        timeout: float = DEFAULT_TIMEOUT_S,
        detail: bool = False,
        raise_on_missing_output: bool = True,
    ) -> list[State]:
        """Every field is always there, whatever `detail` is. It warns if there are more than `limit`."""
        with observing(address, timeout) as observer:
            found = tables.listing(observer, kind, filters or (), limit)
        if observer.silent and raise_on_missing_output:
            silent = ", ".join(sorted(observer.silent))
            raise ConnectionError(
                f"There was no answer from {silent}. For the rest, pass raise_on_missing_output=False."
            )
        if found.has_more:
            warnings.warn(f"There are more than {limit:,} {kind}. Raise limit, or pass filters.", stacklevel=2)
        return list(map(State, found.rows))

    return list_


def _getter(kind: str) -> _Getter:
    def get(id: Any, address: str | None = None, timeout: float = DEFAULT_TIMEOUT_S) -> State | None:
        """None if the cluster does not know it, or no longer remembers it."""
        with observing(address, timeout) as observer:
            row = tables.find(observer, kind, id if isinstance(id, str) else id.hex())
        return None if row is None else State(row)

    return get


list_actors, get_actor = _lister("actors"), _getter("actors")
list_jobs, get_job = _lister("jobs"), _getter("jobs")
list_nodes, get_node = _lister("nodes"), _getter("nodes")
list_objects = _lister("objects")
list_placement_groups, get_placement_group = _lister("placement-groups"), _getter("placement-groups")
list_tasks, get_task = _lister("tasks"), _getter("tasks")
list_workers, get_worker = _lister("workers"), _getter("workers")


def get_objects(id: Any, address: str | None = None, timeout: float = DEFAULT_TIMEOUT_S) -> list[State]:
    """A list of the one object, or of none."""
    return list(filter(None, [_getter("objects")(id, address, timeout)]))


def summarize_tasks(address: str | None = None, timeout: float = DEFAULT_TIMEOUT_S) -> dict[str, Any]:
    """Attempts by function and state, over the nodes' whole lives."""
    with observing(address, timeout) as observer:
        rows, _ = tables.task_summary(observer)
    names = {
        "total_tasks": "NORMAL_TASK",
        "total_actor_tasks": "ACTOR_TASK",
        "total_actor_scheduled": "ACTOR_CREATION_TASK",
    }
    totals = {
        name: sum(sum(row["state_counts"].values()) for row in rows if row["type"] == kind)
        for name, kind in names.items()
    }
    return {
        "cluster": {"summary": {row["func_or_class_name"]: row for row in rows}, **totals, "summary_by": "func_name"}
    }


def summarize_actors(address: str | None = None, timeout: float = DEFAULT_TIMEOUT_S) -> dict[str, Any]:
    with observing(address, timeout) as observer:
        rows = tables.actor_summary(observer)
    total = sum(sum(row["state_counts"].values()) for row in rows)
    return {
        "cluster": {"summary": {row["class_name"]: row for row in rows}, "total_actors": total, "summary_by": "class"}
    }


def summarize_objects(address: str | None = None, timeout: float = DEFAULT_TIMEOUT_S) -> dict[str, Any]:
    with observing(address, timeout) as observer:
        rows = tables.object_summary(observer)
    totals = {name: sum(row[name] for row in rows) for name in ("total_objects", "total_size_mb")}
    return {"cluster": {"summary": {row["place"]: row for row in rows}, **totals, "summary_by": "place"}}


def list_logs(
    address: str | None = None, node_id: str | None = None, glob_filter: str = "*", timeout: float = DEFAULT_TIMEOUT_S
) -> dict[str, list[str]]:
    """The names of files, by node."""
    with observing(address, timeout) as observer:
        return {
            node: sorted(fnmatch.filter(files, glob_filter))
            for node, files in observer.reports("logs", node_id).items()
        }


def get_log(
    address: str | None = None,
    node_id: str | None = None,
    *,
    filename: str | None = None,
    actor_id: str | None = None,
    task_id: str | None = None,
    job_id: str | None = None,
    follow: bool = False,
    tail: int = -1,
    timeout: float = DEFAULT_TIMEOUT_S,
) -> Iterator[str]:
    """Yields lines. Those of a task are all that its worker has written."""
    if len(given := [one for one in (filename, actor_id, task_id, job_id) if one]) != 1:
        raise ValueError("Give exactly one of filename, actor_id, task_id and job_id.")
    with observing(address, timeout) as observer:
        yield from logs.read(observer, logs.locate(observer, given[0], node_id), tail, follow)
