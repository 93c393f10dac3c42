"""The object directory: which objects exist, what keeps each alive, and who is waiting for it.

An object is kept by holders, which are clients and jobs, and by pins, which are tasks and other objects' values.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Protocol, TypeVar

from msgspec import Struct

from skate._node.clients import Client, Job
from skate._wire.messages import Failure, Payload, Ready, refs_in

if TYPE_CHECKING:
    from skate._node.tasks import Task

P = TypeVar("P", bound=Payload)


class Holder(Protocol):
    held: set[bytes]


class Entry(Struct, gc=False):
    job: Job
    count: int
    """Holders and pins together."""
    payload: Payload | None = None
    creator: Client | None = None
    """It is sent the value without asking."""
    watchers: list[Client] | None = None
    dependents: dict[bytes, Task] | None = None
    on_free: Callable[[], object] | None = None
    is_seen: bool = False


def lost(id: bytes) -> Failure:
    return Failure(
        "ObjectLostError",
        f"The object {id.hex()} does not exist in this cluster. Its ref may come from an earlier one: "
        "refs do not outlive skate.shutdown().",
    )


class Objects:
    def __init__(self, on_unread_error: Callable[[Job, Failure], None]) -> None:
        self.entries: dict[bytes, Entry] = {}
        self.satisfied: deque[Task] = deque()
        """A task appears here once for each of its inputs that resolves."""
        self.finalizers: deque[Callable[[], object]] = deque()
        """The `on_free` of freed objects. They wait here so that freeing never re-enters its caller."""
        self.on_unread_error = on_unread_error

    def create(self, id: bytes, client: Client, watch: bool = False) -> Entry:
        """Add an unresolved object, held by `client`."""
        entry = self.entries[id] = Entry(client.job, 1, None, client if watch else None)
        client.held.add(id)
        return entry

    def create_pinned(self, id: bytes, job: Job) -> None:
        self.entries[id] = Entry(job, 1)

    def resolve(self, id: bytes, payload: Payload, job: Job) -> None:
        entry = self.entries.get(id)
        if entry is None:
            if type(payload) is Failure:
                self.on_unread_error(job, payload)
            return
        entry.payload = payload
        if type(payload) is not bytes:
            self.pin(refs_in(payload))
        if entry.creator is not None:
            entry.creator.link.put(Ready(id, payload))
            entry.creator = None
        if entry.watchers:
            for client in entry.watchers:
                client.link.put(Ready(id, payload))
            entry.watchers = None
        if entry.dependents:
            self.satisfied.extend(entry.dependents.values())
            entry.dependents = None

    def watch(self, id: bytes, client: Client) -> None:
        entry = self.entries.get(id)
        if entry is None:
            client.link.put(Ready(id, lost(id)))
        elif entry.payload is not None:
            client.link.put(Ready(id, entry.payload))
        elif entry.watchers is None:
            entry.watchers = [client]
        else:
            entry.watchers.append(client)

    def depend(self, task: Task) -> int:
        """Note which of the task's inputs it must wait for, and return how many they are."""
        missing = 0
        for id in task.inputs:
            entry = self.entries.get(id)
            if entry is not None and entry.payload is None:
                if entry.dependents is None:
                    entry.dependents = {}
                missing += task.id not in entry.dependents
                entry.dependents[task.id] = task
        return missing

    def undepend(self, task: Task) -> None:
        for id in task.inputs:
            if (entry := self.entries.get(id)) is not None and entry.dependents:
                entry.dependents.pop(task.id, None)

    def stored(self, id: bytes) -> Payload:
        """The value of an object that has resolved."""
        entry = self.entries.get(id)
        return lost(id) if entry is None or entry.payload is None else entry.payload

    def payload(self, id: bytes) -> Payload:
        """The same, for a client."""
        payload = self.stored(id)
        return payload if type(payload) is bytes else self.readable(payload)

    def is_here(self, payload: Payload) -> bool:
        """Whether this node's clients can read it."""
        return True

    def readable(self, payload: P) -> P:
        """The payload as this node's clients need it."""
        return payload

    def mark_seen(self, ids: Iterable[bytes]) -> None:
        for id in ids:
            if (entry := self.entries.get(id)) is not None:
                entry.is_seen = True

    def hold(self, id: bytes, holder: Holder) -> None:
        if id not in holder.held and (entry := self.entries.get(id)) is not None:
            holder.held.add(id)
            entry.count += 1

    def change_holds(self, changes: dict[bytes, bool], holder: Holder) -> None:
        """New holds count first, since what was let go may be all that kept them."""
        held = holder.held
        released = []
        for id, is_held in changes.items():
            if is_held:
                self.hold(id, holder)
            elif id in held:
                held.remove(id)
                released.append(id)
        self.unpin(released)

    def release_all(self, holder: Holder) -> None:
        held, holder.held = holder.held, set()
        self.unpin(held)

    def pin(self, ids: Iterable[bytes]) -> None:
        for id in ids:
            if (entry := self.entries.get(id)) is not None:
                entry.count += 1

    def unpin(self, ids: Iterable[bytes]) -> None:
        entries = self.entries
        work = list(ids)
        for id in work:  # it grows as values are freed, so a long chain of them needs no recursion
            entry = entries.get(id)
            if entry is None:
                continue
            entry.count -= 1
            if entry.count:
                continue
            del entries[id]
            if entry.on_free is not None:
                self.finalizers.append(entry.on_free)
            payload = entry.payload
            if payload is not None and type(payload) is not bytes:
                work += refs_in(payload)
                if type(payload) is Failure and not entry.is_seen:
                    self.on_unread_error(entry.job, payload)
