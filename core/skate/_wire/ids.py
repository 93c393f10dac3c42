"""Identifiers. Clients mint their own, so no call waits for the node to name its result.

An id is 6 bytes that name one incarnation of a node, 4 that name one of its clients, and a 6-byte counter.
A task shares its id with its first result. Further results, and a generator's items, append an index.
"""

from collections.abc import Callable
from itertools import count, repeat

NODE_BYTES = 6
CLIENT_BYTES = 10
ID_BYTES = 16


def client_id(node: bytes, number: int) -> bytes:
    return node + number.to_bytes(4, "big")


def minter(client: bytes) -> Callable[[], bytes]:
    """Return a source of fresh ids. It runs wholly in C, so threads can share it."""
    first = int.from_bytes(client.ljust(ID_BYTES, b"\0"), "big")
    return map(int.to_bytes, count(first), repeat(ID_BYTES), repeat("big")).__next__  # type: ignore[arg-type]


def item_id(task: bytes, index: int) -> bytes:
    return task + index.to_bytes(6, "big")


def result_ids(task: bytes, returns: int) -> list[bytes]:
    return [task, *(item_id(task, index) for index in range(1, returns))]


def task_of(ref: bytes) -> bytes:
    return ref[:ID_BYTES]


def node_of(id: bytes) -> bytes:
    """The node that keeps track of it. What outlives its job has the head's id in front of its own."""
    return id[:NODE_BYTES]


def shadow_id(ref: bytes) -> bytes:
    """Resolves in one client when the object does, wherever its value is."""
    return ref + b"?"


def constructor_id(actor: bytes) -> bytes:
    return actor + b"+"


def is_constructor_id(id: bytes) -> bool:
    return len(id) % 2 == 1 and id.endswith(b"+")


def guest_id(task: bytes) -> bytes:
    """That of a task which a node has sent to itself, to tell it from the task that it stands for."""
    return task + b"@"


def without_guest_mark(id: bytes) -> bytes:
    return id[:-1] if len(id) % 2 == 1 and id.endswith(b"@") else id


def stay_id(actor: bytes) -> bytes:
    """The task, at the actor's own node, that lasts for as long as some node has the actor."""
    return actor + b"^"


def is_stay_id(id: bytes) -> bool:
    return len(id) % 2 == 1 and id.endswith(b"^")


def death_id(actor: bytes) -> bytes:
    """The object that resolves when the actor dies. Unlike the actor's own id, it does not keep the actor alive."""
    return actor + b"-"


def is_death_id(id: bytes) -> bool:
    """Other ids have an even length."""
    return len(id) % 2 == 1 and id.endswith(b"-")
