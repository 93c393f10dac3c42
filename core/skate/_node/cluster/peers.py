"""The other nodes, as outboxes. A node is a peer of its own too, so nothing needs a second path for local work."""

from __future__ import annotations

from collections.abc import Callable
from itertools import count
from typing import TYPE_CHECKING, Any

from skate._node.clients import Client, Job
from skate._wire.ids import node_of
from skate._wire.messages import Reply
from skate._wire.peers import HeadQuestion, Member, Packet, Petition

if TYPE_CHECKING:
    from skate._node.tasks import Task


class Peer:
    def __init__(self, id: bytes, unsent: dict[Peer, None], is_alive: bool = True) -> None:
        self.id, self.is_alive = id, is_alive
        self.held: set[bytes] = set()
        """Definitions that it has taught this node."""
        self.loans: dict[bytes, int] = {}
        self.lending: set[bytes] = set()
        """What the next packet lends."""
        self.visits: dict[bytes, Task] = {}
        """This node's tasks that are there."""
        self.begun: set[bytes] | None = None
        """Those among them that have begun, if it has said that it is stopping."""
        self._unsent = unsent
        self._messages: list[Any] = []
        self._returned: list[bytes] = []

    def put(self, message: object) -> None:
        if self.is_alive:
            self._unsent[self] = None
            self._messages.append(message)

    def give_back(self, id: bytes) -> None:
        if self.is_alive:
            self._unsent[self] = None
            self._returned.append(id)

    def take_packet(self) -> Packet:
        packet = Packet(list(self.lending), self._returned, self._messages)
        self.lending, self._returned, self._messages = set(), [], []
        del self._unsent[self]
        return packet


class Visitor(Client):
    is_guest = True
    link: Peer

    def __init__(self, id: bytes, job: Job, peer: Peer, depth: int = 0) -> None:
        super().__init__(id, job, peer)
        self.depth = depth


class Peers:
    def __init__(self, me: Member) -> None:
        self.id = me.id
        self.members = {me.id: me}
        self.workers: dict[bytes, Member] = {}
        """Those that can be given work."""
        self.unsent: dict[Peer, None] = {}
        self._peers: dict[bytes, Peer] = {}
        self.me = self.head = self.get(me.id)
        self._numbers = count(1)
        self._petitions: dict[int, Callable[[Any], object]] = {}

    def get(self, node: bytes) -> Peer:
        if (peer := self._peers.get(node)) is None:
            peer = Peer(node, self.unsent, node in self.members)
            if peer.is_alive:
                self._peers[node] = peer
        return peer

    def owner(self, id: bytes) -> Peer:
        return self.get(node_of(id))

    def remove(self, node: bytes) -> Peer:
        peer = self.get(node)
        peer.is_alive = False
        for table in (self.members, self.workers, self._peers):
            table.pop(node, None)
        self.unsent.pop(peer, None)
        return peer

    def ask_head(self, question: HeadQuestion, then: Callable[[Any], object] = lambda answer: None) -> None:
        """`then` is given the answer, or a `Failure`."""
        number = next(self._numbers)
        self._petitions[number] = then
        self.head.put(Petition(number, question))

    def on_reply(self, head: Peer, reply: Reply) -> None:
        self._petitions.pop(reply.number)(reply.failure or reply.value)
