"""This node's copies of other nodes' blobs. One that is no longer needed is kept a while, unless room is short."""

from __future__ import annotations

import time
from collections import OrderedDict

from skate._node.cluster.objects import Fetched
from skate._node.cluster.peers import Peers
from skate._node.cluster.transfers import Transfer, Transfers
from skate._node.store import Place, Store
from skate._wire.messages import Blob, Failure, starts_of

_SPARE_S = 10.0


class StoreCopies:
    store: Store
    peers: Peers

    def __init__(self, transfers: Transfers) -> None:
        self._transfers = transfers
        self._places: dict[bytes, Place] = {}
        self._spare: OrderedDict[bytes, float] = OrderedDict()

    def pull(self, blob: Blob, then: Fetched) -> None:
        size, peer = starts_of(blob.sizes)[-1], self.peers.get(blob.node())

        def begin(place: Place | Failure) -> None:
            if isinstance(place, Failure):
                then(place)
                return

            def finish(failure: Failure | None) -> None:
                if transfer.received == size:
                    self._places[blob.id] = place
                else:
                    place.free()
                then(failure)

            transfer = Transfer(peer, blob, size, self.store.descriptors[place.on_disk], place.offset, finish)
            transfer.window = self.store.window if place.may_map else None
            self._transfers.begin(transfer)

        self.store.reserve(size, begin, time.monotonic())

    def claim(self, id: bytes) -> tuple[bool, int] | None:
        self._spare.pop(id, None)
        return None if (place := self._places.get(id)) is None else (place.on_disk, place.offset)

    def release(self, id: bytes) -> None:
        self._spare[id] = time.monotonic() + _SPARE_S

    def drop_spare(self, id: bytes) -> None:
        if self._spare.pop(id, None) is not None:
            self._places.pop(id).free()

    def drop_spares(self, due_by: float = float("inf")) -> None:
        while self._spare and next(iter(self._spare.values())) <= due_by:
            self.drop_spare(next(iter(self._spare)))
