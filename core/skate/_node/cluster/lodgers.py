"""Actors that run on this node. When a process dies, its actor restarts here, so its calls keep their order."""

from __future__ import annotations

from collections.abc import Callable

from msgspec.structs import replace

from skate._node.actors import Actor, Actors
from skate._node.clients import Worker
from skate._node.cluster.peers import Peer, Visitor
from skate._node.tasks import Task
from skate._wire.ids import stay_id
from skate._wire.messages import Done, Failure, refs_in
from skate._wire.peers import Bounce, Lodge, Lodged, ReleaseName

_VISITORS_KEPT = 1024


class Lodger(Actor):
    def __init__(self, actors: Actors, lodge: Lodge, owner: Visitor) -> None:
        super().__init__(actors, lodge.request, owner)
        self.stay, self._restarts = lodge.stay, lodge.restarts
        self.owner = owner.link
        self.kept_while_alive = [self.spec.cls]
        self._visitors: dict[bytes, Visitor] = {}
        actors.known[self.id] = self
        self._tasks.objects.pin([*self.kept_while_alive, *self.kept_to_start])

    def visitor(self, caller: bytes, peer: Peer) -> Visitor:
        if (visitor := self._visitors.get(caller)) is None:
            if len(self._visitors) >= _VISITORS_KEPT:
                self._visitors.clear()
            visitor = self._visitors[caller] = Visitor(caller, self.creator.job, peer)
        return visitor

    def _move_in(self, worker: Worker) -> None:
        super()._move_in(worker)
        self.owner.put(Lodged(self.id, self._restarts))

    def evict(self, to: bytes, send_back: Callable[[Task], None]) -> None:
        """It is waiting for resources, which another node has."""
        self._move_out(gently=False)
        for task in [task for line in (*self._ready.values(), self._waiting) for task in line.values()]:
            send_back(task)
        del self._actors.known[self.id]
        self._tasks.objects.unpin([*self.kept_while_alive, *self.kept_to_start])
        self.owner.put(Bounce(stay_id(self.id), to))

    def _announce_death(self, failure: Failure) -> None:
        del self._actors.known[self.id]
        self._tasks.objects.unpin(refs_in(failure))
        if self.spec.name is not None:  # callers pass it on, so none can learn of the death and still find the name
            for peer in {visitor.link for visitor in self._visitors.values()}:
                peer.put(ReleaseName(self.id))
        # Every node that has a handle may keep this, so it carries nothing that would have to be counted.
        death = failure if type(failure.cause) is bytes else replace(failure, cause=None)
        self.owner.put(Done(stay_id(self.id), [], 0, death))
