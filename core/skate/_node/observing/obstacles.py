"""Says what stands in the way of a task, actor or object, as far as this node knows. The observer follows the chain."""

from __future__ import annotations

from skate._node.actors import Actor
from skate._node.clients import Worker
from skate._node.groups import Group
from skate._node.lanes import Lane
from skate._node.observing.view import View
from skate._node.observing.work import began, is_running
from skate._node.resources import Pool, describe
from skate._node.tasks import Task
from skate._wire import ids as names
from skate._wire.messages import Amounts, Failure
from skate._wire.obstacles import NAMED, Holding, Obstacle, duration, with_holders


def obstacles(view: View, ids: list[bytes]) -> dict[bytes, Obstacle]:
    return {id: obstacle for id in ids if (obstacle := _about(view, id)) is not None}


def _about(view: View, id: bytes) -> Obstacle | None:
    core = view.core
    if names.is_death_id(id):
        return Obstacle("the end of an actor", "has not come")
    own = names.task_of(id) if len(id) % 2 == 0 else id
    for known in (id, own, names.constructor_id(id), names.stay_id(id)):
        for task in filter(None, map(core.tasks.unfinished.get, (known, names.guest_id(known)))):
            if task.away is None and task.work.name:
                return _about_task(view, task)
    if (actor := core.actors.known.get(id)) is not None:
        subject = f"the actor {actor.spec.class_name}"
        if actor.death is not None or actor.worker is None:
            return Obstacle(subject, "has died", is_settled=True)
        calls = _running(actor.worker)
        return Obstacle(subject, "is busy" if calls else "is alive and idle", " with ", calls, is_settled=not calls)
    if (entry := core.objects.entries.get(id)) is not None and entry.payload is not None:
        subject, error = f"the object {id.hex()}", entry.payload
        if isinstance(error, Failure):
            return Obstacle(subject, f"is an error: {error.text.strip().splitlines()[-1][:300]}", is_settled=True)
        return Obstacle(subject, "is ready", is_settled=True)
    return None


def _running(worker: Worker, group: str | None = None) -> list[bytes]:
    tasks = (
        task for task in worker.queue.values() if is_running(task) and group in (None, task.work.concurrency_group)
    )
    return [names.without_guest_mark(task.id) for task in tasks]


def _about_task(view: View, task: Task) -> Obstacle:
    is_start = names.is_constructor_id(task.id) or names.is_stay_id(task.id)
    subject = f"the start of the actor {task.work.name}" if is_start else f"{task.work.name}()"
    worker, entries = task.worker, view.core.objects.entries
    if worker is not None and is_running(task):
        elapsed = duration(view.history.clock() - began(task, worker))
        place = f"pid {worker.pid}" + (f" on {view.config.address}" if view.cluster else "")
        return Obstacle(subject, f"has been running for {elapsed} ({place})", running=names.without_guest_mark(task.id))
    if worker is not None and not worker.is_up:
        packages = ", which may be installing packages" if worker.flavor.env.pip else ""
        return Obstacle(subject, f"is waiting for a new worker to start{packages}")
    if task.missing:
        if not (missing := [id for id in task.inputs if id in entries and entries[id].payload is None]):
            return Obstacle(subject, "is waiting for its arguments to be copied from another node")
        which = "its argument" if len(task.inputs) == 1 else f"its ref argument {task.inputs.index(missing[0]) + 1}"
        others = f" (and {len(missing) - 1:,} more)" if len(missing) > 1 else ""
        return Obstacle(subject, f"is waiting for {which}{others}", ", the result of ", missing[:NAMED], needs_all=True)
    if task.work.method:
        return _about_call(subject, task)
    if worker is not None:
        return Obstacle(subject, "is queued at a worker", ", behind ", _running(worker))
    return _about_resources(view, subject, task.place.lane)


def _about_call(subject: str, task: Task) -> Obstacle:
    if not isinstance(actor := task.venue, Actor):  # it has yet to be sent to the actor's node
        return Obstacle(subject, "is waiting", " for ", [task.source])
    if actor.describe()["state"] != "ALIVE" or actor.worker is None:
        return Obstacle(subject, "is waiting", " for ", [actor.id])
    if (first := actor.first_in_line(task)) is not None:
        return Obstacle(subject, "must keep its caller's order", ", behind ", [names.without_guest_mark(first.id)])
    calls = _running(actor.worker, task.work.concurrency_group)
    reason = f"is queued at the actor {actor.spec.class_name}"
    return Obstacle(subject, reason, ", which is busy with ", calls[:NAMED], has_way_out=len(calls) > NAMED)


def _about_resources(view: View, subject: str, lane: Lane) -> Obstacle:
    shape, cluster = lane.shape, view.cluster
    asked = describe(shape.resources)
    if shape.placement is not None and not (lane.group and lane.group.pools):
        return Obstacle(subject, "is waiting", " for ", [shape.placement.group])
    if cluster and not shape.is_guest and not cluster.targets.candidates(lane):
        return Obstacle(subject, f"needs {asked}, which no node has. It will wait until one joins")
    if lane.group is None:
        return Obstacle(subject, f"needs {asked}", wanted=shape.resources)
    pools = lane.bundles(lane.group.pools)
    return with_holders(
        Obstacle(subject, f"needs {asked} in its placement group"), [_holding(view, shape.resources, pools, lane.group)]
    )


def holding(view: View, wanted: Amounts) -> Holding:
    return _holding(view, wanted, [view.core.pool], None)


def _holding(view: View, wanted: Amounts, pools: list[Pool], group: Group | None) -> Holding:
    """Who has what these pools are short of. A share of a GPU may be short even where the sum would do."""
    short = {name for name, amount in wanted if name == "GPU" or all(pool.free.get(name, 0) < amount for pool in pools)}
    found = Holding()
    for worker, lease in view.core.scheduler.leases.items():
        grant = lease.grant
        held = [
            (name, amount) for name, amount in grant.amounts if name in short and not (name == "CPU" and grant.lent_cpu)
        ]
        if held and lease.lane.group is group:
            task = worker.running()
            who = f"the actor {lease.name}" if lease.name else f"{task.work.name}()" if task else "an exiting worker"
            found.add(f"{who} {describe(held)}", _running(worker))
    for other in view.core.groups.live.values() if group is None else ():
        if any(name in short for grant in other.grants for name, _ in grant.amounts):
            found.add(f"the placement group {other.request.name or other.id.hex()}", [])
    return found
