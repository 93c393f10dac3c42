"""What a router and a replica on one node share: a Unix socket, and counters in mapped files."""

from __future__ import annotations

import asyncio
import contextlib
import mmap
import os
from collections.abc import Callable, Iterator
from typing import Any, cast

from skate.serve._routing.frames import Frame, encode

LOAD_FILE = "load"

BEGUN = 0
"""In a link's marker: the last exchange that the replica has begun."""
RECALLED = 1
"""In a link's marker: whether the router has taken back all later ones."""

_COUNTER_BYTES = 16
_LENGTH_BYTES = 8
_LONGEST_SOCKET_PATH = 100


@contextlib.contextmanager
def socket_path(folder: str) -> Iterator[str]:
    """A path to the folder's socket that is short enough to bind and connect to."""
    if len(os.fsencode(path := f"{folder}/socket")) <= _LONGEST_SOCKET_PATH:
        yield path
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{descriptor}/socket"
    finally:
        os.close(descriptor)


def private_counter() -> memoryview:
    return memoryview(bytearray(_COUNTER_BYTES)).cast("q")


def shared_counter(path: str, *, create: bool = False) -> memoryview:
    """Two integers. Writing one takes no system call, and it outlives its writer."""
    with open(path, "xb+" if create else "rb+", buffering=0) as file:
        if create:
            file.write(bytes(_COUNTER_BYTES))
        return memoryview(mmap.mmap(file.fileno(), _COUNTER_BYTES)).cast("q")


class Channel(asyncio.Protocol):
    """Carries batches of frames, with one write for each turn of the loop. Credits bound what it has to buffer."""

    def __init__(self, decode: Callable[[Any], list[Any]]) -> None:
        self._decode = decode
        self._loop = asyncio.get_running_loop()
        self._outbox: list[Frame] = []
        self._partial = bytearray()

    def on_frames(self, frames: list[Any]) -> None:
        raise NotImplementedError

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        # Some releases of uvloop hold a write until the loop turns, unless it is over this mark.
        self.transport.set_write_buffer_limits(0)

    def send(self, frame: Frame) -> None:
        if not self._outbox:
            self._loop.call_soon(self.flush)
        self._outbox.append(frame)

    def flush(self) -> None:
        if self._outbox:
            batch, self._outbox = encode(self._outbox), []
            if not self.transport.is_closing():
                self.transport.write(len(batch).to_bytes(_LENGTH_BYTES, "little") + batch)

    def data_received(self, data: bytes) -> None:
        partial = self._partial
        if not partial and int.from_bytes(data[:_LENGTH_BYTES], "little") == len(data) - _LENGTH_BYTES:
            self.on_frames(self._decode(data[_LENGTH_BYTES:]))
            return
        partial += data
        while (end := _LENGTH_BYTES + int.from_bytes(partial[:_LENGTH_BYTES], "little")) <= len(partial):
            batch = partial[_LENGTH_BYTES:end]
            del partial[:end]
            self.on_frames(self._decode(batch))
