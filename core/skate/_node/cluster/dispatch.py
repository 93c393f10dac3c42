"""The venue of this node's own tasks. They run here if they can, and otherwise are sent to another node."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from skate._node.cluster.backlogs import Backlog, Outlet
from skate._node.cluster.peers import Peer, Peers
from skate._node.cluster.targets import Targets
from skate._node.cluster.tasks import ClusterTasks
from skate._node.cluster.visits import Visits
from skate._node.groups import removal
from skate._node.lanes import Lane
from skate._node.resources import describe
from skate._node.scheduler import Scheduler
from skate._node.tasks import Task
from skate._wire.messages import Done, Failure
from skate._wire.peers import GroupAt, Want

Places = list[tuple[bytes, int]]
AskForRoom = Callable[[Want, Callable[[Places], None]], None]


class Dispatcher:
    def __init__(
        self, peers: Peers, tasks: ClusterTasks, scheduler: Scheduler, targets: Targets, visits: Visits, ask: AskForRoom
    ) -> None:
        self._peers, self._tasks, self._scheduler = peers, tasks, scheduler
        self._targets, self._visits, self._ask = targets, visits, ask
        self.backlogs: dict[Lane, Backlog] = {}
        self._stirred: dict[Lane, None] = {}
        self._outlets: dict[bytes, tuple[Backlog, Outlet]] = {}
        """The way that each task has left by, if it took a slot."""
        self._now = 0.0

    # As the tasks' venue

    def expect(self, task: Task) -> None:
        pass

    def admit(self, task: Task) -> None:
        lane: Lane = task.place.lane
        if lane.is_home and (not task.inputs or all(map(self._tasks.objects.has_value_here, task.inputs))):
            self._scheduler.admit(task)
        elif (target := self._targets.choose(task)) is None:
            lane.queue[task.id] = task
            self._stirred[lane] = None
        elif isinstance(target, Failure):
            self._tasks.finish(task, target)
        else:
            self._send(task, self._peers.get(target))

    def readmit(self, task: Task) -> None:
        self.admit(task)
        if task.id in (queue := task.place.lane.queue):
            queue.move_to_end(task.id, last=False)

    def withdraw(self, task: Task) -> bool:
        return task.away is None and self._scheduler.withdraw(task)

    def interrupt(self, task: Task, force: bool, recursive: bool) -> None:
        (self._scheduler if task.away is None else self._visits).interrupt(task, force, recursive)

    # Sending

    def _send(self, task: Task, peer: Peer) -> None:
        if (lodge := task.place.definition.house) is None:
            self._visits.send(task, peer)
        else:
            lodge(peer)

    def pump(self, now: float) -> None:
        """Send on what the local scheduler has left."""
        self._now = now
        if self._scheduler.waiting.count and len(self._peers.workers) > 1:
            self._stirred.update((lane, None) for lane in self._scheduler.waiting.firsts() if not lane.shape.is_guest)
        while self._stirred:
            lane = self._stirred.popitem()[0]
            if lane.queue:
                self._drain(self.backlogs.get(lane) or self.backlogs.setdefault(lane, Backlog(lane, now)))

    def _drain(self, backlog: Backlog) -> None:
        lane, queue = backlog.lane, backlog.lane.queue
        while queue and backlog.hungry:
            outlet = next(iter(backlog.hungry))
            share = math.ceil(len(queue) / len(backlog.hungry))
            del backlog.hungry[outlet]
            if self._fill(backlog, outlet, share):
                backlog.hungry[outlet] = None
        if not queue:
            self._scheduler.waiting.discard(lane)
        elif self._now >= backlog.pace.due and lane.shape.placement is None:
            backlog.pace.on_asked()
            shape, is_stuck = lane.shape, not backlog.outlets and not lane.leases
            want = Want(shape.resources, shape.wants_cpus_present, len(queue), lane.is_home, is_stuck)
            self._ask(want, partial(self._on_offer, backlog))

    def _fill(self, backlog: Backlog, outlet: Outlet, count: int) -> bool:
        """Return whether it may have room for more."""
        lane = backlog.lane
        for _ in range(count):
            if outlet.room(next(iter(lane.queue.values())).place.definition) <= 0:
                return False
            task = lane.queue.popitem(last=False)[1]
            if lane.shape.for_actors:  # it never gives its slot back
                backlog.narrow(outlet)
            else:
                outlet.sent += 1
                self._outlets[task.id] = backlog, outlet
            self._send(task, outlet.peer)
        return outlet.slots > 0

    def _on_offer(self, backlog: Backlog, places: Places) -> None:
        widened = [
            backlog.widen(self._peers.get(node), member, slots, self._now)
            for node, slots in places
            if (member := self._peers.members.get(node)) is not None
        ]
        backlog.pace.on_answer(any(widened), self._now)
        self._stirred[backlog.lane] = None

    # As their sender

    def on_finished(self, task: Task, done: Done) -> None:
        self._come_back(task)
        if done.seconds:
            task.place.definition.note_duration(done.seconds)
        self._tasks.finish(task, done.failure or done.results)

    def on_bounced(self, task: Task, to: bytes) -> None:
        if (way := self._come_back(task)) is not None:
            way[0].narrow(way[1])
        if task.is_cancelled:
            self._tasks.finish(task, [])
        elif to in self._peers.members:
            self._send(task, self._peers.get(to))
        else:
            self.readmit(task)

    def on_stranded(self, task: Task, why: str) -> None:
        self._come_back(task)
        text = f"{task.work.name}() failed, with no retries left (max_retries={task.work.max_retries}). {why}"
        self._tasks.on_lost(task, Failure("NodeDiedError", text))

    def _come_back(self, task: Task) -> tuple[Backlog, Outlet] | None:
        if (way := self._outlets.pop(task.id, None)) is not None:
            backlog, outlet = way
            outlet.sent -= 1
            outlet.used_at = self._now
            if outlet.slots:
                backlog.hungry[outlet] = self._stirred[backlog.lane] = None
        return way

    # Other events

    def on_group(self, news: GroupAt) -> None:
        for lane in [*self.backlogs, *self._stirred]:
            if lane.shape.placement is not None and lane.shape.placement.group == news.group:
                for id in list(lane.queue):
                    if (task := lane.queue.pop(id, None)) is None:
                        continue
                    if news.bundles:
                        self.admit(task)
                    else:
                        self._tasks.finish(task, removal(news.group, lane.shape.for_actors))

    def on_death(self, dead: Peer) -> None:
        for backlog in self.backlogs.values():
            if (outlet := backlog.outlets.get(dead)) is not None:
                backlog.close(outlet)

    def tick(self, now: float) -> None:
        for lane, backlog in list(self.backlogs.items()):
            backlog.close_idle(now)
            if backlog.outlets:
                lane.stalled_since = None  # if it is stuck, the node that has its first task says so
            if lane.queue:
                self._stirred[lane] = None
                if now > backlog.warn_at and lane.shape.placement is None and not self._targets.candidates(lane):
                    backlog.warn_at = math.inf
                    lane.shape.job.warn(self._too_large(lane))
            elif not backlog.outlets and backlog.pace.due < now:
                del self.backlogs[lane]

    def _too_large(self, lane: Lane) -> str:
        name, shape = next(iter(lane.queue.values())).work.name, lane.shape
        who = f"The actor {name}" if shape.for_actors else f"The task {name}()"
        asked = describe(shape.resources) + (" on a node with a CPU" if shape.wants_cpus_present else "")
        offered = dict.fromkeys(describe(member.total.items()) for member in self._peers.workers.values())
        return (
            f"{who} asks for {asked}, which no node has. It will wait until one joins. "
            f"The nodes have {', '.join(list(offered)[:8])}."
        )
