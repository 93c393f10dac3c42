"""Reports on tasks, actors, workers and drivers. Rows have the fields of `util.state`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from itertools import chain, islice
from typing import Any

from skate._node.actors import Actor
from skate._node.clients import Worker
from skate._node.history import Attempt, type_of
from skate._node.observing.view import Report, Row, View, slices, wall_offset
from skate._node.resources import in_units
from skate._node.tasks import Task
from skate._wire.filters import Filter, matcher
from skate._wire.ids import without_guest_mark

_ERROR_TYPES = {
    "RayTaskError": "TASK_EXECUTION_EXCEPTION",
    "WorkerCrashedError": "WORKER_DIED",
    "ActorDiedError": "ACTOR_DIED",
    "ActorUnavailableError": "ACTOR_UNAVAILABLE",
    "NodeDiedError": "NODE_DIED",
    "OutOfMemoryError": "OUT_OF_MEMORY",
    "TaskCancelledError": "TASK_CANCELLED",
}


def is_running(task: Task) -> bool:
    """A worker that runs one at a time may have been sent more."""
    if (worker := task.worker) is None or not worker.is_up:
        return False
    return worker.running() is task or (isinstance(worker.host, Actor) and worker.host.spec.mode != "serial")


def began(task: Task, worker: Worker) -> float:
    """The node is not told, but it is when the task could first have begun."""
    last = worker.last_run if worker.running() is task else None
    return max(worker.busy_since, task.ready or task.submitted, 0 if last is None else last.began + last.seconds)


def state_of(view: View, task: Task) -> str:
    if task.worker is not None:
        if not is_running(task):
            return "SUBMITTED_TO_WORKER"
        lease = view.core.scheduler.leases.get(task.worker)
        return "RUNNING_IN_RAY_GET" if lease is not None and lease.is_blocked else "RUNNING"
    if task.missing:
        return "PENDING_ARGS_FETCH" if task.fetching else "PENDING_ARGS_AVAIL"
    return "PENDING_ACTOR_TASK_ORDERING_OR_CONCURRENCY" if task.work.method else "PENDING_NODE_ASSIGNMENT"


def _own(view: View, tasks: Iterable[Task]) -> list[Task]:
    """One that has been sent away is the other node's to report."""
    unfinished = view.core.tasks.unfinished
    return [task for task in tasks if task.away is None and task.work.is_listed and task.id in unfinished]


def _as_attempt(task: Task) -> Attempt:
    worker = task.worker
    actor = getattr(task.venue, "id", task.source) if task.work.method else None if worker is None else worker.actor
    origin = task.id, task.work.name, task.caller.job.id, task.parent or task.origin, task.retries_used
    start = began(task, worker) if worker is not None and is_running(task) else 0
    worker_id, pid = (None, None) if worker is None else (worker.id, worker.pid)
    return Attempt(*origin, task.submitted, task.fetching, task.ready, start, 0, 0, worker_id, pid, actor)


def _row(view: View, attempt: Attempt, state: str, offset: float) -> Row:
    kind, text = attempt.error or (None, None)
    has_ended, has_begun = state in ("FINISHED", "FAILED"), attempt.worker is not None and attempt.began
    return {
        "task_id": without_guest_mark(attempt.id).hex(),
        "attempt_number": attempt.number,
        "name": attempt.name,
        "func_or_class_name": attempt.name,
        "state": state,
        "type": type_of(attempt.id, attempt.actor is not None),
        "job_id": attempt.job,
        "actor_id": attempt.actor and attempt.actor.hex(),
        "parent_task_id": attempt.parent and without_guest_mark(attempt.parent).hex(),
        "node_id": view.id.hex(),
        "worker_id": attempt.worker and attempt.worker.hex(),
        "worker_pid": attempt.pid,
        "error_type": kind and _ERROR_TYPES.get(kind, kind),
        "error_message": text,
        "creation_time_ms": round(1000 * (attempt.submitted + offset)),
        "start_time_ms": round(1000 * (attempt.began + offset)) if has_begun else None,
        "end_time_ms": round(1000 * (attempt.began + attempt.seconds + offset)) if has_ended else None,
    }


def tasks(view: View, filters: list[Filter], limit: int) -> Report:
    """The oldest that are unfinished, then the latest that have ended. One past the limit shows that more exist."""
    history, offset = view.history, wall_offset()
    matches, admits = matcher(filters), matcher([one for one in filters if one[0] in ("state", "name", "task_id")])

    def rows_of(items: list[Any], state: str | None) -> Iterable[Row]:
        """Making a row takes many times as long as ruling one out."""
        for item in _own(view, items) if state is None else items:
            found, name = (state_of(view, item), item.work.name) if isinstance(item, Task) else (str(state), item.name)
            if admits({"state": found, "name": name, "task_id": without_guest_mark(item.id).hex()}):
                yield _row(view, _as_attempt(item) if isinstance(item, Task) else item, found, offset)

    rows: list[Row] = []
    sources: dict[str | None, Callable[[], Iterable[list[Any]]]] = {
        None: lambda: slices(view.core.tasks.unfinished.values()),
        "FAILED": lambda: slices(reversed(history.failed)),
        "FINISHED": history.finished.slices,
    }
    wanted = next((str(value).upper() for key, test, value in filters if (key, test) == ("state", "=")), None)
    for state, source in sources.items():
        if wanted is None or wanted == state or (state is None and wanted not in sources):
            for some in source():
                if len(rows) > limit:
                    break
                for row in filter(matches, rows_of(some, state)):
                    rows.append(row)
                    if len(rows) > limit:
                        break
                yield None
    return {"rows": rows, "dropped": _dropped(view)}


def _dropped(view: View) -> int:
    history = view.history
    ended = sum(tally.finished + tally.failed for tally in history.tallies.values())
    return ended - len(history.finished) - len(history.failed)


def task_counts(view: View) -> Report:
    """By name. These cover the node's whole life, whatever has been dropped."""
    live: Counter[tuple[str, str, str]] = Counter()
    for some in slices(view.core.tasks.unfinished.values()):
        live.update(
            (task.work.name, type_of(task.id, bool(task.work.method)), state_of(view, task))
            for task in _own(view, some)
        )
        yield None
    rows = [[*key, count, 0.0] for key, count in live.items()]
    for name, tally in view.history.tallies.items():
        rows += [
            [name, tally.type, "FINISHED", tally.finished, tally.seconds],
            [name, tally.type, "FAILED", tally.failed, 0],
        ]
    return {"rows": rows, "dropped": _dropped(view)}


def attempts(view: View, most: int | None) -> Report:
    """Those that are running, and the latest that reached a worker. Each has the fields of a timeline's `Run`."""
    history, offset, now = view.history, wall_offset(), view.history.clock()
    running = [
        _as_attempt(task) for worker in view.workers() for task in _own(view, worker.queue.values()) if is_running(task)
    ]
    for attempt in running:
        attempt.seconds = now - attempt.began
    finished = chain.from_iterable(history.finished.slices())
    recent = [*islice(reversed(history.failed), most), *islice(finished, most)]
    rows = []
    for is_over, source in ((False, running), (True, recent)):
        for some in slices(source):
            for one in some:
                state = "RUNNING" if not is_over else "FAILED" if one.error else "FINISHED"
                ready = one.ready or one.submitted
                times = one.submitted, one.fetching or ready, ready, one.began, one.began + one.loading_s
                ids = without_guest_mark(one.id).hex(), one.name, one.job, one.pid, one.actor is not None, state
                if one.worker is not None:
                    rows.append([*ids, *(time + offset for time in times), one.began + one.seconds + offset])
            yield None
    return {"rows": rows, "dropped": _dropped(view), "cpus": in_units(view.core.pool.total).get("CPU", 0)}


def actors(view: View) -> Row:
    rows = [actor.describe() for actor in view.core.actors.known.values() if actor.death is None]
    if cluster := view.cluster:
        rows += filter(None, (one.describe() for one in cluster.stewards.known.values() if one.death is None))
    rows += reversed(view.history.dead_actors)
    return {"rows": rows, "dropped": view.history.deaths - len(view.history.dead_actors)}


def workers(view: View) -> Row:
    def row(worker: Worker) -> Row:
        task = worker.running()
        ids = {"worker_id": worker.id.hex(), "job_id": worker.job.id, "actor_id": worker.actor and worker.actor.hex()}
        facts = {"worker_type": "WORKER", "is_alive": True, "pid": worker.pid, "ip": view.config.address}
        return ids | facts | {"task_name": task and task.work.name}

    return {"rows": list(map(row, view.workers()))}


def drivers(view: View) -> Row:
    offset = wall_offset()
    rows = [
        {
            "job_id": job,
            "submission_id": None,
            "type": "DRIVER",
            "entrypoint": driver["entrypoint"],
            "message": None,
            "pid": driver["pid"],
            "start_time": round(1000 * (driver["began"] + offset)),
            "end_time": driver["ended"] and round(1000 * (driver["ended"] + offset)),
        }
        for job, driver in view.history.drivers.items()
    ]
    return {"rows": rows}
