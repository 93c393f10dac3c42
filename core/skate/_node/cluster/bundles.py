"""The bundles of placement groups that the head has put on this node."""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass

from skate._node.clients import Client
from skate._node.cluster.peers import Peers
from skate._node.groups import Group, Groups, in_order_of, largest_first
from skate._node.objects import Objects
from skate._node.resources import Grant, Pool
from skate._wire.messages import CreateGroup
from skate._wire.peers import Conclude, Reserve, Reserved

_PATIENCE_S = 1.0
"""A reservation goes ahead of tasks for this long, so that a stream of them cannot keep it out."""


@dataclass
class Reservation:
    request: Reserve
    group: Group
    deadline: float
    grants: list[Grant] | None = None


class Bundles(Groups):
    """Here a group has an empty pool in place of each bundle that is elsewhere."""

    def __init__(self, pool: Pool, objects: Objects, peers: Peers, nobody: Client) -> None:
        super().__init__(pool, objects)
        self._peers, self._nobody = peers, nobody
        self._reservations: dict[int, Reservation] = {}

    def reserve(self, request: Reserve, now: float) -> None:
        if (group := self.live.get(request.group)) is None:
            group = Group(CreateGroup(request.group, [], "", request.name, True, b""), self._nobody, now)
            group.pools = [Pool({}, {})] * request.size
            self.live[group.id] = group
        group.created_at = now
        self._reservations[request.attempt] = Reservation(request, group, now + _PATIENCE_S)
        self._list_pending()

    def _list_pending(self) -> None:
        waiting = OrderedDict((one.group.id, one.group) for one in self._reservations.values() if one.grants is None)
        self.pending = {(): waiting} if waiting else {}

    def place(self) -> None:
        for attempt, reservation in self._reservations.items():
            bundles = list(reservation.request.bundles.values())
            if reservation.grants is None and (grants := self._pool.acquire_all(largest_first(bundles))) is not None:
                reservation.grants = in_order_of(bundles, grants)
                self._peers.head.put(Reserved(attempt, True))
        self._list_pending()

    def conclude(self, conclusion: Conclude) -> None:
        if (reservation := self._reservations.pop(conclusion.attempt, None)) is None:
            return
        group = reservation.group
        for index, grant in zip(reservation.request.bundles, reservation.grants or (), strict=False):
            if conclusion.keep:
                group.grants.append(grant)
                group.state, group.pools[index] = "CREATED", grant.as_pool()
            else:
                grant.release()
        if group.state == "PENDING":
            del self.live[group.id]
        self._list_pending()

    def remove(self, group: Group) -> None:
        group.state = "REMOVED"
        del self.live[group.id]
        self.settle(group)

    def tick(self, now: float) -> None:
        for attempt, reservation in list(self._reservations.items()):
            if reservation.grants is None and now > reservation.deadline:
                self._peers.head.put(Reserved(attempt, False))
                self.conclude(Conclude(attempt, False))
