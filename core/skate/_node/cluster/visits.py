"""This node's tasks, for as long as they are on another."""

from __future__ import annotations

from typing import Protocol, cast

from msgspec.structs import replace

from skate._node.cluster.jobs import Jobs
from skate._node.cluster.peers import Peer, Peers
from skate._node.cluster.tasks import ClusterTasks
from skate._node.lanes import Definition, Lane, Shape
from skate._node.tasks import Task
from skate._wire import messages as m
from skate._wire import peers as p
from skate._wire.ids import client_id, minter


class Sender(Protocol):
    """The venue of a task that has been sent away. By the time that it hears, the task is nowhere."""

    def on_finished(self, task: Task, done: m.Done) -> None: ...

    def on_bounced(self, task: Task, to: bytes) -> None: ...

    def on_stranded(self, task: Task, why: str) -> None:
        """Its node has died."""


def settled(needs: m.Needs, shape: Shape) -> m.Needs:
    """The needs with nothing left to inherit."""
    return replace(needs, placement=shape.placement, follows_parent=False)


class Visits:
    def __init__(self, peers: Peers, tasks: ClusterTasks, jobs: Jobs) -> None:
        self._tasks, self._objects, self._jobs = tasks, tasks.objects, jobs
        self.mint = minter(client_id(peers.id, 0))
        self._lessons: dict[Definition, dict[tuple[Lane, Peer], bytes]] = {}

    def begin(self, task: Task, peer: Peer) -> m.Value:
        """Return the arguments to send."""
        task.away, peer.visits[task.id] = peer, task
        if task.inputs:
            self._objects.push(peer, task.inputs)
        return task.args if type(task.args) is bytes else self._objects.ship(peer, task.args)

    def send(self, task: Task, peer: Peer) -> None:
        definition, lane, _ = task.place
        lessons = self._lessons.get(definition) or self._lessons.setdefault(definition, {})
        if (lesson := lessons.get((lane, peer))) is None:
            lesson = lessons[lane, peer] = self.mint()
            self._jobs.introduce(peer, lane.shape.job)
            self._objects.push(peer, [definition.function])
            define = m.Define(lesson, definition.function, definition.work, settled(definition.needs, lane.shape))
            peer.put(p.Teach(define, lane.shape.job.id, lane.depth - 1))
        args = self.begin(task, peer)
        now, inputs = self._tasks.history.clock(), cast(list[bytes], task.inputs or [])
        age_s, ready_s = now - task.submitted, now - (task.ready or task.submitted)
        peer.put(p.Visit(task.id, lesson, args, inputs, task.retries_used, task.parent, age_s, ready_s))

    def forget(self, definition: Definition) -> None:
        for (_, peer), lesson in self._lessons.pop(definition, {}).items():
            peer.put(m.Holds({lesson: False}))

    @staticmethod
    def interrupt(task: Task, force: bool, recursive: bool) -> None:
        task.away.put(m.Cancel(task.id, force, recursive))

    @staticmethod
    def end(peer: Peer, id: bytes) -> Task | None:
        if (task := peer.visits.pop(id, None)) is not None:
            task.away = None
        return task

    def on_done(self, peer: Peer, done: m.Done) -> None:
        if (task := self.end(peer, done.task)) is not None:
            task.is_recorded = True
            cast(Sender, task.venue).on_finished(task, done)

    def on_bounce(self, peer: Peer, bounce: p.Bounce) -> None:
        if (task := self.end(peer, bounce.task)) is not None:
            cast(Sender, task.venue).on_bounced(task, bounce.to)

    def on_yield(self, peer: Peer, item: m.Yield) -> None:
        if (task := peer.visits.get(item.task)) is not None:
            self._tasks.take_item(task, item, peer)

    @staticmethod
    def on_stopping(peer: Peer, stopping: p.Stopping) -> None:
        peer.begun = set(stopping.begun)

    def on_death(self, dead: Peer, why: str) -> None:
        for id in reversed(list(dead.visits)):  # each goes back to the front of its queue
            if (task := self.end(dead, id)) is None:
                continue
            if dead.begun is None or id in dead.begun:
                cast(Sender, task.venue).on_stranded(task, why)
            else:
                cast(Sender, task.venue).on_bounced(task, b"")
