"""Actors that this node answers for, wherever they run: those that its clients made, and on the head, detached ones."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any, cast

from msgspec.structs import replace

from skate._node.actors import UNKNOWN_ACTOR, death_of, describe
from skate._node.clients import Client, Job
from skate._node.cluster.dispatch import Dispatcher
from skate._node.cluster.jobs import Jobs
from skate._node.cluster.peers import Peer, Peers
from skate._node.cluster.tasks import ClusterTasks
from skate._node.cluster.visits import Visits, settled
from skate._node.lanes import Definition
from skate._node.routing import Router
from skate._node.tasks import Outcome, Task
from skate._wire import messages as m
from skate._wire import peers as p
from skate._wire.ids import death_id, stay_id


class Stewards:
    def __init__(
        self, peers: Peers, tasks: ClusterTasks, router: Router, dispatcher: Dispatcher, visits: Visits, jobs: Jobs
    ) -> None:
        self.peers, self.tasks, self.router = peers, tasks, router
        self.dispatcher, self.visits, self.jobs = dispatcher, visits, jobs
        self.known: dict[bytes, Steward] = {}
        """Dead ones stay for as long as a handle does, to say how they died."""
        self.created_by: dict[Client, dict[bytes, Steward]] = {}

    def add(self, creator: Client, request: m.CreateActor) -> Steward:
        """The creator holds it. It has yet to be started."""
        objects = self.tasks.objects
        steward = self.known[request.id] = Steward(self, request, creator)
        objects.create(request.id, creator).on_free = steward.abandon
        objects.create_pinned(death_id(request.id), creator.job)
        self.created_by.setdefault(creator, {})[request.id] = steward
        return steward

    def on_locate(self, peer: Peer, locate: p.Locate) -> None:
        if (steward := self.known.get(locate.actor)) is None:
            peer.put(p.Located(locate.actor, b"", 0, UNKNOWN_ACTOR))
        else:
            steward.locate(peer, locate.stay, locate.is_urgent)

    def on_lodged(self, peer: Peer, lodged: p.Lodged) -> None:
        if (steward := self.known.get(lodged.actor)) is not None:
            steward.on_lodged(peer, lodged.restarts)

    def on_kill(self, peer: Peer, kill: m.Kill) -> None:
        if (steward := self.known.get(kill.actor)) is not None:
            steward.end("skate.kill() was called on it.", may_restart=not kill.no_restart)

    def on_creator_gone(self, creator: Client, goes_too: Callable[[bytes | None], bool]) -> None:
        for steward in self.created_by.pop(creator, {}).values():
            if goes_too(steward.request.parent):
                steward.end("the process that created it died.")

    def on_job_end(self, job: Job) -> None:
        for steward in list(self.known.values()):
            if steward.creator.job is job:
                steward.end("the job that created it ended.", gently=True)


class Steward:
    """The venue of the actor's stay: one task, which is sent to a node and comes back when the actor dies."""

    def __init__(self, stewards: Stewards, request: m.CreateActor, creator: Client) -> None:
        self.id, self.request, self.creator = request.id, request, creator
        self.death: m.Failure | None = None
        self.on_death: Callable[[], object] | None = None
        self._stewards, self._tasks, self._dispatcher = stewards, stewards.tasks, stewards.dispatcher
        spec = request.spec
        work = m.Work(spec.class_name, 0, spec.max_restarts, is_listed=False)
        definition = Definition(self.id, spec.cls, work, spec.needs, cast(Any, self._lodge))
        self._route = stewards.router.route(definition, creator)
        definition.routes.clear()
        self._task: Task | None = None
        self._stay = 0
        self._host: Peer | None = None
        """Set once it has a process there."""
        self._askers: set[Peer] = set()
        self._was_asked_for = False

    def start(self) -> None:
        if self.death is None:
            request, route = self.request, self._route
            work, cls = route.definition.work, request.spec.cls
            task = Task(stay_id(self.id), self.creator, self, work, request.args, request.inputs, cls, None, route)
            task.on_finish, self._task = self._on_stay_end, task
            self._tasks.enter(task, route.refusal)

    def _lodge(self, peer: Peer) -> None:
        task, stewards, shape = self._task, self._stewards, self._route.lane.shape
        assert task is not None
        self._stay += 1
        stewards.jobs.introduce(peer, shape.job)
        self._tasks.objects.push(peer, [task.source])
        spec = replace(self.request.spec, needs=settled(self.request.spec.needs, shape))
        request = replace(self.request, spec=spec, args=stewards.visits.begin(task, peer))
        peer.put(p.Lodge(request, shape.job.id, shape.depth - 1, self._stay, task.retries_used))

    def on_lodged(self, peer: Peer, restarts: int) -> None:
        if (task := self._task) is None or task.away is not peer:
            return
        self._host, task.retries_used = peer, restarts
        if not self.request.spec.max_restarts:  # its node has borrowed what it needs, and no other will
            self._tasks.objects.unpin([*task.inputs, *m.refs_in(task.args)])
            task.inputs, task.args = (), b""
        self._answer(p.Located(self.id, peer.id, self._stay))

    def locate(self, peer: Peer, stale: int, is_urgent: bool) -> None:
        self._was_asked_for = True
        if self.death is not None:
            peer.put(p.Located(self.id, b"", 0, self.death))
        elif self._host is not None and self._stay > stale:
            peer.put(p.Located(self.id, self._host.id, self._stay))
        elif self._host is None and is_urgent:
            peer.put(p.Located(self.id, b"", 0))
        else:
            self._askers.add(peer)

    def _answer(self, located: p.Located) -> None:
        while self._askers:
            self._askers.pop().put(located)

    def describe(self) -> dict[str, Any] | None:
        """None while it is on a node, which knows more."""
        if (task := self._task) is not None and task.away is not None:
            return None
        return describe(self.id, self.request.spec, self.creator, task.retries_used if task else 0, True, self.death)

    # As the stay's venue and sender

    def expect(self, task: Task) -> None:
        pass

    def admit(self, task: Task) -> None:
        self._dispatcher.admit(task)

    def readmit(self, task: Task) -> None:
        self._dispatcher.readmit(task)

    def withdraw(self, task: Task) -> bool:
        return self._dispatcher.withdraw(task)

    def interrupt(self, task: Task, force: bool, recursive: bool) -> None:
        self.end("it was cancelled.")

    def on_finished(self, task: Task, done: m.Done) -> None:
        assert done.failure is not None
        self.bury(done.failure)

    def on_bounced(self, task: Task, to: bytes) -> None:
        if self._host is None:
            self._dispatcher.on_bounced(task, to)
        else:
            self._restart(task, "its process could not be started again.", to)

    def on_stranded(self, task: Task, why: str) -> None:
        if self._host is None:
            self.readmit(task)
        else:
            self._restart(task, f"its node was lost. {why}", b"")

    def _restart(self, task: Task, reason: str, to: bytes) -> None:
        self._host = None
        if task.may_retry():
            task.retries_used += 1
            self._answer(p.Located(self.id, b"", 0))
            self._dispatcher.on_bounced(task, to)
        else:
            self.bury(death_of(self.request.spec, reason, on_purpose=False))

    # Its end

    def _on_stay_end(self, task: Task, outcome: Outcome) -> None:
        self._task = None
        if isinstance(outcome, m.Failure):
            self.fail(outcome)

    def fail(self, failure: m.Failure) -> None:
        """It never got as far as a node."""
        if failure.kind not in ("ActorUnschedulableError", "ActorPlacementGroupRemoved"):
            text = f"The actor {self.request.spec.class_name} could not be created.\n{failure.text}"
            failure = replace(failure, kind="ActorDiedError", text=text)
        self.bury(failure if type(failure.cause) is bytes else replace(failure, cause=None))

    def end(self, reason: str, may_restart: bool = False, gently: bool = False) -> None:
        task = self._task
        if task is not None and task.away is not None:
            task.away.put(p.Dismiss(self.id, reason, may_restart, gently))
            if may_restart:
                return
        if not (may_restart and self.request.spec.max_restarts):
            self.bury(death_of(self.request.spec, reason))

    def bury(self, failure: m.Failure) -> None:
        if self.death is not None:
            return
        self.death, stewards = replace(failure, started=False), self._stewards
        if (task := self._task) is not None:
            if task.away is not None:
                stewards.visits.end(task.away, task.id)
            self._dispatcher.withdraw(task)
            self._tasks.finish(task, [])
        self._tasks.history.note_death(describe(self.id, self.request.spec, self.creator, 0, False, self.death))
        if self.request.spec.name is not None:
            stewards.peers.head.put(p.ReleaseName(self.id))
        stewards.created_by.get(self.creator, {}).pop(self.id, None)
        self._answer(p.Located(self.id, b"", 0, self.death))
        self._tasks.objects.resolve(death_id(self.id), pickle.dumps(failure.text), self.creator.job)
        if self.on_death is not None:
            self.on_death()

    def abandon(self) -> None:
        """No handle or call is left."""
        if self.death is not None and not self._was_asked_for:
            self._tasks.objects.on_unread_error(self.creator.job, self.death)
        self.end("its last handle was dropped.", gently=True)
        del self._stewards.known[self.id]
        self._tasks.objects.unpin([death_id(self.id)])
