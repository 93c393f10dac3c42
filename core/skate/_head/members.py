"""Who is in the cluster. Only the head lets a node in or declares it dead, and a dead one never returns."""

from __future__ import annotations

from collections import deque
from typing import Any

from skate._head.scheduler import GlobalScheduler
from skate._node.cluster.peers import Peer, Peers
from skate._node.resources import in_units
from skate._wire import peers as p
from skate._wire.messages import UNITS

_DEAD_NODES_LISTED = 1000


class Members:
    def __init__(self, peers: Peers, scheduler: GlobalScheduler) -> None:
        self._peers, self._scheduler = peers, scheduler
        self.alive: dict[bytes, p.Member] = {}
        self._dead: deque[p.Member] = deque(maxlen=_DEAD_NODES_LISTED)
        self._unaware: dict[bytes, set[bytes]] = {}
        """For each node that is joining, those that have yet to note it."""

    def join(self, member: p.Member) -> None:
        self._broadcast(p.Joined([member]))
        admitted = [id for id in self.alive if id not in self._unaware]
        self.alive[member.id] = self._peers.members[member.id] = member
        self._unaware[member.id] = set(self.alive)
        newcomer = self._peers.get(member.id)
        newcomer.put(p.Joined(list(self.alive.values())))
        newcomer.put(p.Admitted(admitted))

    def on_noted(self, peer: Peer, noted: p.Noted) -> None:
        self._note(peer.id, noted.nodes)

    def _note(self, by: bytes, nodes: list[bytes]) -> None:
        for node in nodes:
            if (unaware := self._unaware.get(node)) is None:
                continue
            unaware.discard(by)
            if not unaware:
                del self._unaware[node]
                self._broadcast(p.Admitted([node]))
                if self.alive[node].port is not None:
                    self._scheduler.add(self.alive[node])

    def remove(self, node: bytes, what_happened: str) -> None:
        if (member := self.alive.pop(node, None)) is None:
            return
        self._unaware.pop(node, None)
        self._scheduler.remove(node)
        if member.port is not None:
            self._dead.append(member)
        self._broadcast(p.Left(node, f"The node {node.hex()} at {member.host} {what_happened}."))
        self._note(node, list(self._unaware))

    def _broadcast(self, message: object) -> None:
        for node in self.alive:
            self._peers.get(node).put(message)

    def describe(self) -> list[tuple[Any, ...]]:
        """The fields of each `NodeInfo`."""
        living = [(view.member, view.load) for view in self._scheduler.views.values()]
        return [_fields(member, load) for member, load in (*living, *((member, None) for member in self._dead))]


def _fields(member: p.Member, load: p.Load | None) -> tuple[Any, ...]:
    total = in_units(member.total | {"object_store_memory": member.store_bytes * UNITS})
    free = {} if load is None else load.free | {"object_store_memory": (member.store_bytes - load.store_used) * UNITS}
    return member.id.hex(), load is not None, member.host, member.hostname, total, in_units(free)
