"""The callers' end of actors: finds where each runs, and sends it this node's calls in order."""

from __future__ import annotations

from msgspec.structs import replace

from skate._node.actors import UNKNOWN_ACTOR, restarting
from skate._node.clients import Client
from skate._node.cluster.peers import Peer, Peers
from skate._node.cluster.tasks import ClusterTasks
from skate._node.cluster.visits import Visits
from skate._node.tasks import Task
from skate._wire import messages as m
from skate._wire import peers as p
from skate._wire.ids import node_of

_KILLED = "skate.kill() was called on it."


class Stubs:
    def __init__(self, peers: Peers, tasks: ClusterTasks, visits: Visits) -> None:
        self.peers, self.tasks, self.visits = peers, tasks, visits
        self.known: dict[bytes, Stub] = {}

    def _stub(self, actor: bytes) -> Stub:
        stub = Stub(self, actor)
        if actor in self.tasks.objects.entries:
            self.known[actor] = stub
        else:
            stub.refusal = UNKNOWN_ACTOR
        return stub

    def call(self, caller: Client, call: m.Call) -> None:
        stub = self.known.get(call.actor) or self._stub(call.actor)
        task = Task(call.id, caller, stub, call.work, call.args, call.inputs or (), call.actor, call.parent)
        self.tasks.add(task, stub.refusal)

    def kill(self, client: Client, kill: m.Kill) -> None:
        """Whatever this node sends next, to the actor or about its name, comes after the kill."""
        stub = self.known.get(kill.actor) or self._stub(kill.actor)
        if stub.host is not None:
            stub.host.put(p.Dismiss(kill.actor, _KILLED, not kill.no_restart, False))
        if kill.no_restart or stub.host is None:
            self.peers.owner(kill.actor).put(kill)
        if kill.no_restart:
            self.peers.head.put(p.ReleaseName(kill.actor))
            stub.is_doomed = True

    def on_located(self, peer: Peer, located: p.Located) -> None:
        if (stub := self.known.get(located.actor)) is not None:
            stub.on_located(located)

    def on_death(self, dead: Peer, why: str) -> None:
        for stub in list(self.known.values()):
            if node_of(stub.actor) == dead.id:
                stub.bury(m.Failure("ActorDiedError", f"The actor died with the node where it was created. {why}"))
            elif stub.host is dead:
                stub.lose_host()

    def sweep(self) -> None:
        entries = self.tasks.objects.entries
        self.known = {actor: stub for actor, stub in self.known.items() if actor in entries}


class Stub:
    """The venue of this node's calls to one actor."""

    def __init__(self, stubs: Stubs, actor: bytes) -> None:
        self.actor = actor
        self.host: Peer | None = None
        self.refusal: m.Failure | None = None
        self.is_doomed = False
        """This node has killed it, so calls wait for word of its death."""
        self._peers, self._tasks, self._visits = stubs.peers, stubs.tasks, stubs.visits
        self._stay = 0
        self._is_asking = False
        self._calls: dict[bytes, Task] = {}
        """In the order that they were made."""
        self._away = 0
        self._stranded: dict[bytes, str] = {}
        """Calls that were on a node when it died, and so may have begun."""

    def expect(self, task: Task) -> None:
        pass

    def admit(self, task: Task) -> None:
        self._calls[task.id] = task
        if self.host is not None:
            self._send(task, self.host)
        else:
            self._locate()

    readmit = admit

    def withdraw(self, task: Task) -> bool:
        if task.away is None:
            self._calls.pop(task.id, None)
        return task.away is None

    def interrupt(self, task: Task, force: bool, recursive: bool) -> None:
        self._visits.interrupt(task, False, recursive)

    def _send(self, task: Task, host: Peer) -> None:
        self._away += 1
        args, inputs = self._visits.begin(task, host), list(task.inputs)
        past = task.retries_used, task.parent, self._tasks.history.clock() - task.submitted
        host.put(p.VisitActor(task.id, self.actor, self._stay, task.caller.id, task.work, args, inputs, *past))

    def _locate(self) -> None:
        """Only once every call has come back from the last place, so that none can overtake another."""
        if self._calls and not (self._away or self._is_asking or self.host):
            if self.refusal is not None:
                self.bury(self.refusal)
            elif (owner := self._peers.owner(self.actor)).is_alive:
                self._is_asking = True
                owner.put(p.Locate(self.actor, self._stay, bool(self._spent()) and not self.is_doomed))
            else:
                self.bury(m.Failure("ActorDiedError", "The actor died with the node where it was created."))

    def _spent(self) -> list[Task]:
        """Stranded calls that may not be made again."""
        return [task for id in self._stranded if (task := self._calls.get(id)) is not None and not task.may_retry()]

    def on_located(self, located: p.Located) -> None:
        self._is_asking, self._stay = False, max(self._stay, located.stay)
        if located.death is not None:
            self._peers.head.put(p.ReleaseName(self.actor))  # ahead of whatever its callers ask next
            self.bury(located.death)
            return
        for task in () if self.is_doomed else self._spent():
            del self._calls[task.id]
            lost = m.Failure("ActorDiedError", f"The actor's node was lost. {self._stranded.pop(task.id)}")
            self._tasks.finish(task, restarting(lost))
        if self.is_doomed or not (host := self._peers.get(located.node)).is_alive:
            self._locate()
            return
        self.host, stranded, self._stranded = host, self._stranded, {}
        for task in list(self._calls.values()):
            task.retries_used += task.id in stranded
            self._send(task, host)

    def lose_host(self) -> None:
        self.host = None
        self._locate()

    def bury(self, death: m.Failure) -> None:
        """Calls that are away are answered from there."""
        self.host, self.refusal = None, replace(death, started=False)
        for task in [task for task in self._calls.values() if task.away is None]:
            del self._calls[task.id]
            self._tasks.finish(task, replace(death, started=task.id in self._stranded))

    # As the calls' sender

    def on_finished(self, task: Task, done: m.Done) -> None:
        self._away -= 1
        del self._calls[task.id]
        self._tasks.finish(task, done.failure or done.results)
        if self.host is None:
            self._locate()

    def on_bounced(self, task: Task, to: bytes) -> None:
        self._away -= 1
        if task.is_cancelled:
            del self._calls[task.id]
            self._tasks.finish(task, [])
        self.lose_host()

    def on_stranded(self, task: Task, why: str) -> None:
        self._stranded[task.id] = why
        self.on_bounced(task, b"")
