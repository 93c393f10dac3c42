"""The messages between a router and a replica. A request opens an exchange, which later frames name by its id.

Each side may send `WINDOW_BYTES` of an exchange ahead of what the other has consumed. A request starts with no such
credit, so one that a replica has not begun is still whole at its router, and can go elsewhere.
"""

from __future__ import annotations

import msgspec

WINDOW_BYTES = 2**19
PIECE_COST = 512
"""Added to each piece's size, so that a window of tiny pieces is bounded too."""


class Frame(msgspec.Struct, array_like=True, gc=False):
    pass


class Opening(Frame):
    id: int
    """Rises along a link."""
    patience_s: float
    """How long it may wait at a replica that is full, before being returned."""
    request_id: bytes
    model_id: str


class Http(Opening, tag=0):
    method: str
    path: bytes
    query: bytes = b""
    version: str = "1.1"
    headers: list[tuple[bytes, bytes]] = []
    client: tuple[str, int] = ("", 0)
    server: tuple[str, int] = ("", 0)
    root_path: str = ""
    prefix: str = ""
    forwarders: str = ""
    """The addresses whose X-Forwarded headers count, if the request has any."""
    body: bytes = b""
    more: bool = False


class Socket(Opening, tag=1):
    """A WebSocket. Each `Piece` of it, in either direction, is an ASGI message."""

    scope: bytes


class Invocation(Opening, tag=2):
    method: str
    is_stream: bool
    arguments: bytes
    inputs: list[tuple[int | str, bytes]]
    """The arguments that were other calls' results, by position or keyword."""


class Piece(Frame, tag=3):
    id: int
    data: bytes
    more: bool


class Credit(Frame, tag=4):
    id: int
    size_bytes: int


class Cancel(Frame, tag=5):
    id: int


class Hello(Frame, tag=6):
    marker: str
    """The name of the link's shared counters, which `wire.BEGUN` and `wire.RECALLED` describe."""


class Head(Frame, tag=7):
    """The start of an HTTP reply."""

    id: int
    status: int
    headers: bytes
    has_length: bool
    closes: bool
    data: bytes
    more: bool


class Failure(Frame, tag=8):
    id: int
    error: bytes
    """Pickled, for a handle. HTTP clients are told nothing."""


class Returned(Frame, tag=9):
    """The replica has not begun the request, and never will."""

    id: int


class Models(Frame, tag=10):
    ids: list[str]


class Closing(Frame, tag=11):
    """The replica takes no more requests."""


class Batching(Frame, tag=12):
    room: int
    """How many requests it takes to fill the replica's batches, or those of the deployments that it calls."""


Downward = Http | Socket | Invocation | Piece | Credit | Cancel | Hello
Upward = Head | Piece | Failure | Returned | Credit | Models | Closing | Batching

encode = msgspec.msgpack.Encoder().encode
decode_downward = msgspec.msgpack.Decoder(list[Downward]).decode
decode_upward = msgspec.msgpack.Decoder(list[Upward]).decode
