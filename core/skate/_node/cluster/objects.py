"""The directory of a node among others: objects that it borrows and lends, and values whose bytes are elsewhere.

A node that names an object in a message keeps it until the receiver returns it. The receiver keeps one such loan for as
long as it has any use for the object. So loans form a tree with the owner at its root, and need no acknowledgement.
"""

from __future__ import annotations

import pickle
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple, Protocol, cast

from msgspec.structs import replace

from skate._node.clients import Client, Job
from skate._node.cluster.peers import Peer, Peers
from skate._node.objects import Entry, Holder, Objects, P, lost
from skate._node.tasks import Task
from skate._wire.ids import is_death_id, node_of, shadow_id
from skate._wire.messages import Blob, Failure, Parcel, Payload, Ready, Watch, blob_in, refs_in
from skate._wire.peers import Borrow

GRACE_S = 20.0
"""How long a dead node's loans stand, so that those who borrowed from it can turn to the owners."""

Fetched = Callable[[Failure | None], object]


class Copies(Protocol):
    """This node's copies of other nodes' blobs."""

    def pull(self, blob: Blob, then: Fetched) -> None:
        """If the blob's node dies meanwhile, `then` is called with no failure and there is no copy."""

    def claim(self, id: bytes) -> tuple[bool, int] | None:
        """Where the copy is, if there is one. It stays until it is released."""

    def release(self, id: bytes) -> None: ...


class Proxy(Entry, gc=False):
    """Another node's object."""

    lender: Peer | None = None
    is_watched: bool = False


class Shadow(NamedTuple):
    """A client that wants to know when an object is ready, but not its value."""

    client: Client


class SharedObjects(Objects):
    def __init__(
        self, peers: Peers, copies: Copies, nobody: Job, on_unread_error: Callable[[Job, Failure], None]
    ) -> None:
        super().__init__(on_unread_error)
        self._peers, self._copies, self._nobody = peers, copies, nobody
        self.rebuild: Callable[[bytes, bytes], None]
        """Resolves an object again, whose value was on a node that has died."""
        self.copied: dict[bytes, tuple[bool, int]] = {}
        self._pulls: dict[bytes, list[Fetched]] = {}
        self._dead: deque[tuple[float, Peer]] = deque()

    # Loans

    def lend(self, peer: Peer, ids: Iterable[bytes]) -> None:
        """A message that names them must follow."""
        for id in ids:
            if id not in peer.lending and self._note_loan(peer, id):
                peer.lending.add(id)

    def _note_loan(self, peer: Peer, id: bytes) -> bool:
        if not peer.is_alive or (entry := self.entries.get(id)) is None:
            return False
        entry.count += 1
        peer.loans[id] = peer.loans.get(id, 0) + 1
        return True

    def on_borrow(self, peer: Peer, borrow: Borrow) -> None:
        for id in borrow.ids:
            self._note_loan(peer, id)

    def on_returned(self, peer: Peer, ids: list[bytes]) -> None:
        for id in ids:
            if count := peer.loans.pop(id, 0):
                if count > 1:
                    peer.loans[id] = count - 1
                self.unpin((id,))

    def on_lent(self, peer: Peer, ids: list[bytes]) -> None:
        """Pin each. The caller unpins them once it has handled the messages that they came with."""
        for id in ids:
            if (entry := self.entries.get(id)) is None:
                self._add_proxy(id, peer)
            else:
                entry.count += 1
                peer.give_back(id)

    def _add_proxy(self, id: bytes, lender: Peer) -> None:
        proxy = self.entries[id] = Proxy(self._nobody, 1, is_seen=True, lender=lender)

        def give_back() -> None:
            proxy.on_free = None
            if proxy.lender is not None:
                proxy.lender.give_back(id)

        proxy.on_free = give_back

    def borrow(self, id: bytes) -> None:
        """Pin another node's object, whose id did not come with a loan."""
        owner = self._peers.owner(id)
        self._add_proxy(id, owner)
        owner.put(Borrow([id]))

    def hold(self, id: bytes, holder: Holder) -> None:
        if id in self.entries or node_of(id) == self._peers.id:
            super().hold(id, holder)
        else:
            self.borrow(id)
            holder.held.add(id)

    # Values

    def ship(self, peer: Peer, payload: P) -> P:
        """The payload as another node needs it."""
        if type(payload) is bytes:
            return payload
        self.lend(peer, refs_in(payload))
        blob = blob_in(payload)
        return self.readable(payload) if blob is not None and blob.node() not in self._peers.members else payload

    def push(self, peer: Peer, ids: Iterable[bytes]) -> None:
        """Lend these, with the values that they have so far."""
        if peer is self._peers.me:
            self.lend(peer, ids)
            return
        for id in ids:
            self.lend(peer, (id,))
            if (entry := self.entries.get(id)) is not None and entry.payload is not None:
                self._deliver(id, entry, peer)

    def on_ready(self, peer: Peer, ready: Ready) -> None:
        if type(entry := self.entries.get(ready.id)) is Proxy and entry.payload is None:
            self.resolve(ready.id, ready.payload, self._nobody)

    def watch(self, id: bytes, client: Client | Peer | Shadow) -> None:
        entry = self._current(id)
        if entry is None or entry.payload is not None:
            self._deliver(id, entry or Entry(self._nobody, 0, lost(id)), client)
            return
        if entry.creator is client:
            entry.creator = None
        entry.watchers = entry.watchers or []
        entry.watchers.append(cast(Client, client))

    def depend(self, task: Task) -> int:
        for id in task.inputs:
            self._current(id)
        return super().depend(task)

    def resolve(self, id: bytes, payload: Payload, job: Job) -> None:
        entry = self.entries.get(id)
        if entry is None or (type(payload) is bytes and entry.watchers is None):
            super().resolve(id, payload, job)
            return
        watchers, entry.watchers = entry.watchers or [], None
        if entry.creator is not None and self.is_here(payload):
            watchers.append(entry.creator)
        entry.creator = None
        super().resolve(id, payload, job)
        for watcher in watchers:
            self._deliver(id, entry, watcher)

    def _deliver(self, id: bytes, entry: Entry, watcher: Client | Peer | Shadow) -> None:
        payload = entry.payload
        assert payload is not None
        if isinstance(watcher, Peer):
            entry.is_seen = True
            watcher.put(Ready(id, self.ship(watcher, payload)))
        elif isinstance(watcher, Shadow):
            watcher.client.link.put(Ready(shadow_id(id), pickle.dumps(None)))
        elif type(payload) is bytes:
            watcher.link.put(Ready(id, payload))
        elif self.is_here(payload):
            watcher.link.put(Ready(id, self.readable(payload)))
        elif self._is_lost(payload):
            self.finalizers.append(partial(self.watch, id, watcher))
        else:
            self.fetch(
                payload, lambda failure: watcher.link.put(Ready(id, failure)) if failure else self.watch(id, watcher)
            )

    def _current(self, id: bytes) -> Entry | None:
        """The entry of an object that is needed. If it has no value, one is on its way."""
        entry = self.entries.get(id)
        if entry is None:
            return None
        if (payload := entry.payload) is not None and type(payload) is not bytes and self._is_lost(payload):
            entry.payload = None
            self.unpin(refs_in(payload))
            if isinstance(payload, Failure):
                entry.payload = replace(payload, cause=None)
            elif type(entry) is Proxy:
                entry.is_watched = False
            else:
                self.rebuild(id, cast(Blob, blob_in(payload)).node())
        if type(entry) is Proxy and entry.payload is None and not entry.is_watched:
            entry.is_watched = True
            if (owner := self._peers.owner(id)) is self._peers.me:  # its own, which it had freed
                self.resolve(id, lost(id), self._nobody)
            elif owner.is_alive:
                owner.put(Watch([id]))
            else:
                self.resolve(id, _orphaned(id), self._nobody)
        return entry

    # Blobs

    def is_here(self, payload: Payload) -> bool:
        if (blob := blob_in(payload)) is None or blob.id in self.copied or blob.node() == self._peers.id:
            return True
        return self._claim(blob.id)

    def has_value_here(self, id: bytes) -> bool:
        """One that has had a value has none while it is being made again."""
        entry = self.entries.get(id)
        return entry is None or (entry.payload is not None and self.is_here(entry.payload))

    def has_span(self, blob: Blob) -> bool:
        """Whether the place that it names on this node still holds it."""
        if blob.home:
            return self.copied.get(blob.id) == (blob.on_disk, blob.offset)
        return blob.id in self.entries

    def _is_lost(self, payload: Payload) -> bool:
        blob = blob_in(payload)
        return blob is not None and blob.node() not in self._peers.members and not self.is_here(payload)

    def _claim(self, id: bytes) -> bool:
        """Keep the copy, if there is one, for as long as the blob has an entry."""
        if (entry := self.entries.get(id)) is None or (place := self._copies.claim(id)) is None:
            return False
        self.copied[id] = place
        on_free = entry.on_free

        def release() -> None:
            if on_free is not None:
                on_free()
            del self.copied[id]
            if not self._claim(id):  # it may have been lent again since
                self._copies.release(id)

        entry.on_free = release
        return True

    def payload(self, id: bytes) -> Payload:
        """A place in another node's store would be read as one in this node's, so it must never reach a client."""
        stored = self.stored(id)
        return stored if type(stored) is bytes else self.readable(stored) if self.is_here(stored) else lost(id)

    def readable(self, payload: P) -> P:
        blob = blob_in(payload)
        if blob is None or not self.is_here(payload) or blob.id not in self.copied:
            return payload
        parcel = Parcel(Blob(blob.id, *self.copied[blob.id], blob.sizes, self._peers.id), refs_in(payload))
        moved: Any = replace(payload, cause=parcel) if isinstance(payload, Failure) else parcel
        return cast(P, moved)

    def fetch(self, payload: Payload, then: Fetched) -> None:
        """Copy its blob here. `then` comes later, and has to look again, since the blob may have been lost."""
        blob = blob_in(payload)
        assert blob is not None
        if blob.node() not in self._peers.members or blob.id not in self.entries:
            text = f"A value was lost along with the node {blob.node().hex()}, which held it."
            self.finalizers.append(partial(then, Failure("ObjectLostError", text)))
        elif (waiting := self._pulls.get(blob.id)) is not None:
            waiting.append(then)
        else:
            self._pulls[blob.id] = [then]
            self.pin((blob.id,))
            self._copies.pull(blob, lambda failure: self.finalizers.append(partial(self._on_pulled, blob.id, failure)))

    def _on_pulled(self, id: bytes, failure: Failure | None) -> None:
        if id not in self.copied:
            self._claim(id)
        for then in self._pulls.pop(id):
            then(failure)
        self.unpin((id,))

    # Deaths

    def on_death(self, dead: Peer, now: float) -> None:
        self._dead.append((now + GRACE_S, dead))
        for id, entry in list(self.entries.items()):
            if type(entry) is not Proxy:
                continue
            if entry.lender is dead:
                entry.lender = self._peers.owner(id)
                entry.lender.put(Borrow([id]))
            if entry.is_watched and entry.payload is None and node_of(id) == dead.id:
                self.resolve(id, _orphaned(id), self._nobody)

    def tick(self, now: float) -> None:
        while self._dead and self._dead[0][0] < now:
            peer = self._dead.popleft()[1]
            loans, peer.loans = peer.loans, {}
            self.unpin(id for id, count in loans.items() for _ in range(count))


def _orphaned(id: bytes) -> Payload:
    node = node_of(id).hex()
    if is_death_id(id):
        return pickle.dumps(f"The actor died along with the node {node}, where it was created.")
    return Failure(
        "OwnerDiedError",
        f"The object {id.hex()} was lost along with the node {node}, where its ref was made. "
        "Make refs that must outlive a node from the driver, or from an actor on the head.",
    )
