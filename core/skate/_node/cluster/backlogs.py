"""Tasks that this node has no room for, and the slots that the head has found for them on others.

A slot is only advice on how much to send. The node that runs a task decides when it does, so nothing is ever
oversubscribed, and a stream of tasks flows through its slots without the head.
"""

from __future__ import annotations

from dataclasses import dataclass

from skate._node.cluster.peers import Peer
from skate._node.lanes import Definition, Lane
from skate._node.resources import Pool
from skate._wire.messages import UNITS
from skate._wire.peers import Member

_AHEAD_S = 0.02
_MOST_AHEAD = 128
_LINGER_S = 1.0
_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 0.02, 0.4


class Pace:
    """Spaces out questions to the head: the longer that the answer has been no, the further."""

    def __init__(self) -> None:
        self.due = 0.0
        self._pause = _SHORTEST_PAUSE_S

    def on_asked(self) -> None:
        self.due = float("inf")

    def on_answer(self, was_useful: bool, now: float) -> None:
        self._pause = _SHORTEST_PAUSE_S if was_useful else min(2 * self._pause, _LONGEST_PAUSE_S)
        self.due = now + self._pause


@dataclass(eq=False)
class Outlet:
    peer: Peer
    used_at: float
    slots: int = 0
    sent: int = 0

    def room(self, definition: Definition) -> int:
        """Short tasks are sent ahead, to cover the round trip."""
        ahead = min(_MOST_AHEAD, int(_AHEAD_S / definition.seconds)) if definition.seconds else 1
        return self.slots * max(1, ahead) - self.sent


class Backlog:
    """The tasks themselves are in the lane, where the local scheduler may take them too."""

    def __init__(self, lane: Lane, now: float) -> None:
        self.lane = lane
        self.outlets: dict[Peer, Outlet] = {}
        self.hungry: dict[Outlet, None] = {}
        self.pace = Pace()
        self.warn_at = now + _LINGER_S

    def widen(self, peer: Peer, member: Member, slots: int, now: float) -> bool:
        outlet = self.outlets.get(peer) or self.outlets.setdefault(peer, Outlet(peer, now))
        most = Pool(member.total, dict.fromkeys(member.gpus, UNITS)).room_for(self.lane.shape.resources)
        if outlet.sent and now - outlet.used_at > _SHORTEST_PAUSE_S * 10:
            most = outlet.slots + slots  # they are still there and it has room, so they must be waiting for something
        before, outlet.slots = outlet.slots, max(outlet.slots, min(most, outlet.slots + slots))
        self.hungry[outlet] = None
        return outlet.slots > before

    def narrow(self, outlet: Outlet) -> None:
        outlet.slots -= 1
        if outlet.slots <= 0:
            self.close(outlet)

    def close(self, outlet: Outlet) -> None:
        outlet.slots = 0
        self.hungry.pop(outlet, None)
        if self.outlets.get(outlet.peer) is outlet:
            del self.outlets[outlet.peer]

    def close_idle(self, now: float) -> None:
        for outlet in list(self.hungry):
            if not outlet.sent and now - outlet.used_at > _LINGER_S:
                self.close(outlet)
