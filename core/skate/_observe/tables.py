"""Merges the nodes' reports into one list for each kind of thing."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from skate._observe.memory import holders_of, makers_of
from skate._observe.observer import Observer
from skate._session import DASHBOARD_KEY
from skate._wire.filters import Filter, matcher
from skate._wire.messages import KvGet

Row = dict[str, Any]
MOST_ROWS = 100_000


class Listing(NamedTuple):
    rows: list[Row]
    has_more: bool
    dropped: int
    """The old entries that nodes no longer remember."""


class Kind(NamedTuple):
    fetch: Callable[[Observer, list[Filter], int], tuple[list[Row], int]]
    shown: str
    """The fields of a table in a terminal. The first is the id."""
    others: str

    @property
    def fields(self) -> list[str]:
        return f"{self.shown} {self.others}".split()


def _gathered(observer: Observer, topic: str, **arguments: Any) -> tuple[list[Row], int]:
    reports = observer.reports(topic, **arguments)
    rows = [{"node_id": node} | row for node, report in reports.items() for row in report["rows"]]
    return rows, sum(report.get("dropped", 0) for report in reports.values())


def _tasks(observer: Observer, filters: list[Filter], limit: int) -> tuple[list[Row], int]:
    rows, dropped = _gathered(observer, "tasks", filters=filters, limit=limit)
    rows.sort(key=lambda row: (1, -end) if (end := row["end_time_ms"]) else (0, row["creation_time_ms"]))
    return rows, dropped


def _actors(observer: Observer, filters: list[Filter], limit: int) -> tuple[list[Row], int]:
    """Both the node that ran an actor and the one that made it may tell of its death. The first knows more."""
    rows, dropped = _gathered(observer, "actors")
    merged = {row["actor_id"]: row for row in sorted(rows, key=lambda row: (row["state"] == "DEAD", bool(row["pid"])))}
    placed = (row if row["pid"] else row | {"node_id": None} for row in merged.values())
    return sorted(placed, key=lambda row: (row["state"] == "DEAD", row["actor_id"])), dropped


def _objects(observer: Observer, filters: list[Filter], limit: int) -> tuple[list[Row], int]:
    if late := [key for key, _, _ in filters if key in ("made_by", "held_by")]:
        raise ValueError(f"Objects cannot be filtered by {late[0]}. `skate memory` groups them by it.")
    rows, _ = _gathered(observer, "objects", filters=filters, limit=limit)
    rows = sorted(rows, key=lambda row: -row["object_size"])[: limit + 1]
    ids = [bytes.fromhex(row["object_id"]) for row in rows]
    makers, holders = makers_of(observer, ids), holders_of(observer, ids)
    return [row | {"made_by": makers[id], "held_by": holders[id].names} for id, row in zip(ids, rows, strict=True)], 0


def _nodes(observer: Observer, filters: list[Filter], limit: int) -> tuple[list[Row], int]:
    return [
        {
            "node_id": node.id,
            "node_ip": node.address,
            "node_name": node.hostname,
            "is_head_node": "node:__internal_head__" in node.total,
            "state": "ALIVE" if node.alive else "DEAD",
            "resources_total": node.total,
            "resources_available": node.available,
        }
        for node in observer.nodes()
    ], 0


def _groups(observer: Observer, filters: list[Filter], limit: int) -> tuple[list[Row], int]:
    return [
        {
            "placement_group_id": group.id.hex(),
            "name": group.name,
            "state": group.state,
            "strategy": group.strategy,
            "bundles": group.bundles,
            "node_ids": group.nodes,
        }
        for group in reversed(observer.groups())
    ], 0


def _jobs(observer: Observer, filters: list[Filter], limit: int) -> tuple[list[Row], int]:
    submitted = []
    if (url := observer.ask(KvGet(DASHBOARD_KEY))) is not None:
        from skate.job_submission import JobSubmissionClient

        try:
            submitted = [job.dict() for job in JobSubmissionClient(f"http://{url.decode()}").list_jobs()]
        except OSError:  # the head's HTTP port listens on its own loopback
            observer.silent.add("the head's HTTP server")
    return with_drivers(observer, submitted), 0


def with_drivers(observer: Observer, submitted: Iterable[Row]) -> list[Row]:
    """Submitted jobs, and the other programs that have joined. The newest come first."""
    drivers = {  # a node does not see a program's exit code, so it cannot tell success from failure
        row["job_id"]: row | {"status": "ENDED" if row["end_time"] else "RUNNING"}
        for row in _gathered(observer, "drivers")[0]
    }
    rows = []
    for job in submitted:
        own = {name: job[name] for name in KINDS["jobs"].fields if job.get(name) is not None}
        names = {"type": str(job["type"]), "status": str(job["status"]), "end_time": job["end_time"]}
        rows.append(dict.fromkeys(KINDS["jobs"].fields) | drivers.pop(job["job_id"], {}) | own | names)
    return sorted([*rows, *drivers.values()], key=lambda row: -(row["start_time"] or 0))


KINDS = {
    "nodes": Kind(_nodes, "node_id node_ip node_name is_head_node state", "resources_total resources_available"),
    "tasks": Kind(
        _tasks,
        "task_id name state type attempt_number worker_pid node_id error_type",
        "func_or_class_name job_id actor_id parent_task_id worker_id error_message creation_time_ms start_time_ms "
        "end_time_ms",
    ),
    "actors": Kind(
        _actors,
        "actor_id class_name state name pid node_id num_pending_calls num_restarts",
        "job_id ray_namespace is_detached required_resources death_cause",
    ),
    "objects": Kind(_objects, "object_id object_size place task_status made_by held_by", "node_id job_id"),
    "placement-groups": Kind(_groups, "placement_group_id name state strategy bundles", "node_ids"),
    "jobs": Kind(_jobs, "job_id submission_id type status entrypoint", "message pid node_id start_time end_time"),
    "workers": Kind(
        lambda observer, filters, limit: _gathered(observer, "workers"),
        "worker_id pid node_id actor_id task_name",
        "worker_type is_alive ip job_id",
    ),
}


def listing(observer: Observer, kind: str, filters: Sequence[Filter] = (), limit: int = 100) -> Listing:
    if isinstance(limit, bool) or not isinstance(limit, int) or not 0 < limit <= MOST_ROWS:
        raise ValueError(f"limit must be from 1 to {MOST_ROWS:,}, not {limit!r}.")
    checked = [_checked(kind, one) for one in filters]
    rows, dropped = KINDS[kind].fetch(observer, checked, limit)
    rows = list(filter(matcher(checked), rows))
    return Listing(rows[:limit], len(rows) > limit, dropped)


def _checked(kind: str, given: Any) -> Filter:
    if not isinstance(given, tuple | list) or len(given) != 3 or given[1] not in ("=", "!="):
        raise ValueError(
            f'A filter is a field, "=" or "!=", and a value, as in ("state", "=", "FAILED"), not {given!r}.'
        )
    key, test, value = given
    if (key := str(key).lower()) not in (fields := KINDS[kind].fields):
        hint = "".join(f" Did you mean {near!r}?" for near in difflib.get_close_matches(key, fields, 1))
        raise ValueError(f"{kind.capitalize()} have no field {key!r}.{hint} Theirs are {', '.join(fields)}.")
    return key, test, str(value)


def find(observer: Observer, kind: str, id: str) -> Row | None:
    """Of a task that has run several times, the latest attempt."""
    keys = ("job_id", "submission_id") if kind == "jobs" else KINDS[kind].fields[:1]
    rows = [row for key in keys for row in listing(observer, kind, [(key, "=", id)]).rows]
    return max(rows, key=lambda row: row.get("attempt_number", 0), default=None)


def task_summary(observer: Observer) -> tuple[list[Row], int]:
    """By name, those with failures and then the busiest first. And the attempts that are no longer listed."""
    reports, summary = observer.reports("task_counts").values(), dict[str, Row]()
    for name, type, state, count, seconds in (row for report in reports for row in report["rows"] if row[3]):
        row = summary.setdefault(name, {"func_or_class_name": name, "type": type, "state_counts": {}, "seconds": 0.0})
        row["state_counts"][state] = row["state_counts"].get(state, 0) + count
        row["seconds"] += seconds
    ranked = sorted(
        summary.values(), key=lambda row: ("FAILED" not in row["state_counts"], -sum(row["state_counts"].values()))
    )
    return ranked, sum(report["dropped"] for report in reports)


def actor_summary(observer: Observer) -> list[Row]:
    summary: dict[str, Row] = {}
    for actor in listing(observer, "actors", limit=MOST_ROWS).rows:
        counts = summary.setdefault(name := actor["class_name"], {"class_name": name, "state_counts": {}})[
            "state_counts"
        ]
        counts[actor["state"]] = counts.get(actor["state"], 0) + 1
    return list(summary.values())


def object_summary(observer: Observer) -> list[Row]:
    summary: dict[str, Row] = {}
    for report in observer.reports("objects", filters=[], limit=0).values():
        for place, (count, size_bytes) in report["totals"].items():
            row = summary.setdefault(place, {"place": place, "total_objects": 0, "total_size_mb": 0.0})
            row["total_objects"] += count
            row["total_size_mb"] += size_bytes / 2**20
    return list(summary.values())
