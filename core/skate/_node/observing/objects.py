"""Reports on objects: which exist, what fills the store, who made them and what keeps them."""

from __future__ import annotations

import heapq
from itertools import chain

from skate._node.objects import Entry
from skate._node.observing.view import Report, Row, View, slices
from skate._wire.filters import Filter, matcher
from skate._wire.ids import CLIENT_BYTES, node_of, task_of, without_guest_mark
from skate._wire.messages import Failure, Parcel, blob_in, refs_in


def _size(entry: Entry) -> int:
    if (blob := blob_in(entry.payload)) is not None:
        return sum(blob.sizes)
    data = entry.payload.data if isinstance(entry.payload, Parcel) else entry.payload
    return len(data) if isinstance(data, bytes) else 0


def _code(view: View) -> dict[bytes, str]:
    """Functions and classes are objects too."""
    core = view.core
    specs = [actor.spec for actor in core.actors.known.values()]
    specs += [steward.request.spec for steward in view.cluster.stewards.known.values()] if view.cluster else []
    functions = {one.function: f"the function {one.work.name}" for one in core.definitions.values()}
    return functions | {spec.cls: f"the class {spec.class_name}" for spec in specs}


def objects(view: View, filters: list[Filter], limit: int) -> Report:
    """The largest of those that this node keeps track of."""
    core, code, matches = view.core, _code(view), matcher(filters)
    actors = view.cluster.stewards.known if view.cluster else core.actors.known
    others = code, core.definitions, actors, view.store.spans, core.groups.live, core.groups.removed
    largest: list[Row] = []
    totals: dict[str, list[int]] = {}
    for some in slices(core.objects.entries):
        rows = []
        for id in some:
            entry = core.objects.entries.get(id)
            if entry is None or node_of(id) != view.id or len(id) % 2 or any(id in table for table in others):
                continue
            blob, payload = blob_in(entry.payload), entry.payload
            if not entry.job.id:  # a placement group of a started cluster
                continue
            row = {
                "object_id": id.hex(),
                "object_size": _size(entry),
                "task_status": "PENDING" if payload is None else "FAILED" if type(payload) is Failure else "FINISHED",
                "place": None if payload is None else "inline" if blob is None else "disk" if blob.on_disk else "store",
                "node_id": (view.id if blob is None else blob.node()).hex(),
                "job_id": entry.job.id,
            }
            total = totals.setdefault(str(row["place"] or "pending"), [0, 0])
            total[0], total[1] = total[0] + 1, total[1] + _size(entry)
            rows.append(row)
        largest = heapq.nlargest(limit + 1, chain(largest, filter(matches, rows)), lambda row: row["object_size"])
        yield None
    return {"rows": largest, "totals": totals}


def spans(view: View, most: int) -> Row:
    """The largest parts of this node's store."""
    arena, spill = view.store.arena.allocator, view.store.spill.allocator
    largest = heapq.nlargest(most, view.store.spans.items(), lambda item: item[1])
    own = sum(size for size, _ in view.store.spans.values())
    return {
        "rows": [[id, *span] for id, span in largest],
        "count": len(view.store.spans),
        "own": own,
        "used": arena.used,
        "capacity": arena.capacity,
        "spilled": spill.used,
    }


def holders(view: View, ids: list[bytes]) -> Report:
    """For each id, what keeps it here: processes and tasks by name, and the objects whose values mention it."""
    core, wanted = view.core, set(ids)
    names: dict[bytes, set[str]] = {id: set() for id in ids}
    parents: dict[bytes, list[bytes]] = {id: [] for id in ids}
    clients = [*view.drivers, *view.workers()]
    for client in clients:
        for id in wanted & client.held:
            names[id].add(view.name_of(client))
    for job in {client.job for client in clients}:
        for id in wanted & job.held:
            names[id].add("its job, since its ref was pickled outside Skate")
    for id, name in _code(view).items():
        if id in wanted:
            names[id].add(name)
    for actor in core.actors.known.values():
        for id in wanted.intersection(actor.kept_to_start if actor.death is None else ()):
            names[id].add(f"the arguments of the actor {actor.spec.class_name}")
    for tasks in slices(core.tasks.unfinished.values()):
        for task in tasks:
            if task.away is None and (task.inputs or type(task.args) is not bytes):
                for id in wanted.intersection((*task.inputs, *refs_in(task.args))):
                    names[id].add(f"an unfinished call of {task.work.name}()")
        yield None
    for some in slices(core.objects.entries):
        for parent in some:
            if (entry := core.objects.entries.get(parent)) is not None and type(entry.payload) is not bytes:
                for id in wanted.intersection(refs_in(entry.payload)):
                    parents[id].append(parent)
        yield None
    return {id: [sorted(names[id]), parents[id][:8]] for id in ids if names[id] or parents[id]}


def makers(view: View, ids: list[bytes]) -> Report:
    """For each id, the task that returned it and the process that minted it, as far as this node knows them."""
    wanted, tasks = set(map(task_of, ids)), dict[bytes, str]()
    for some in chain(view.history.finished.slices(), slices(view.history.failed)):
        tasks |= {id: attempt.name for attempt in some if (id := without_guest_mark(attempt.id)) in wanted}
        yield None
    tasks |= {id: task.work.name for id in wanted if (task := view.core.tasks.unfinished.get(id)) is not None}
    clients = {client.id: view.name_of(client) for client in (*view.drivers, *view.workers())}
    return {id: [tasks.get(task_of(id)), clients.get(id[:CLIENT_BYTES])] for id in ids}
