"""Copies blobs and packages from other nodes, a chunk at a time, so that nothing else waits long behind them."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count

from skate._node.cluster.peers import Peer
from skate._wire.files import copy_into, write_at
from skate._wire.messages import Blob, Failure
from skate._wire.peers import Read

CHUNK_BYTES, _LARGEST_CHUNK_BYTES = 2 * 2**20, 8 * 2**20
_CHUNKS_UNDER_WAY = 3
_PROMPT_S, _PATIENCE_S = 0.25, 2.0


@dataclass(eq=False)
class Transfer:
    peer: Peer
    source: Blob | str
    size: int
    descriptor: int
    offset: int
    then: Callable[[Failure | None], object]
    """If the other node dies it is given no failure, and the copy is not whole."""
    window: memoryview | None = None
    """A mapping of the descriptor, if that is a safe way to write."""
    number: int = 0
    asked: int = 0
    received: int = 0

    def write(self, start: int, data: memoryview) -> None:
        position = self.offset + start
        if self.window is not None:
            copy_into(self.window, data, position)
        else:
            write_at(self.descriptor, data, position)


@dataclass
class Line:
    """The transfers from one node."""

    waiting: deque[Transfer] = field(default_factory=deque)
    reads: dict[tuple[int, int], Read] = field(default_factory=dict)
    chunk_bytes: int = CHUNK_BYTES
    """Large chunks cost less CPU. A slow link keeps small ones, so that it is not taken for a broken one."""
    bytes_asked: int = 0
    quiet_s: float = 0.0
    patience_s: float = _PATIENCE_S


class Transfers:
    def __init__(self) -> None:
        self._numbers = count()
        self._active: dict[int, Transfer] = {}
        self._lines: dict[Peer, Line] = {}
        self._ticked_at = 0.0

    def begin(self, transfer: Transfer) -> None:
        if not transfer.peer.is_alive:
            transfer.then(None)
            return
        transfer.number = next(self._numbers)
        self._active[transfer.number] = transfer
        self._lines.setdefault(transfer.peer, Line()).waiting.append(transfer)
        self._ask(transfer.peer)

    def _ask(self, peer: Peer) -> None:
        """Transfers take turns, so that a small one does not wait for a large one."""
        line = self._lines[peer]
        while line.waiting and line.bytes_asked < _CHUNKS_UNDER_WAY * line.chunk_bytes:
            transfer = line.waiting.popleft()
            if transfer.number in self._active:
                size = min(line.chunk_bytes, transfer.size - transfer.asked)
                read = line.reads[transfer.number, transfer.asked] = Read(
                    transfer.number, transfer.source, transfer.asked, size
                )
                peer.put(read)
                transfer.asked += size
                line.bytes_asked += size
                if transfer.asked < transfer.size:
                    line.waiting.append(transfer)
        if not line.reads:
            del self._lines[peer]

    def on_chunk(self, number: int, start: int, parts: Sequence[memoryview]) -> None:
        transfer = self._active.get(number)
        if transfer is None or (read := (line := self._lines[transfer.peer]).reads.pop((number, start), None)) is None:
            return
        line.bytes_asked -= read.size
        if line.quiet_s > _PROMPT_S:
            line.chunk_bytes = CHUNK_BYTES
        elif read.size == line.chunk_bytes:
            line.chunk_bytes = min(2 * read.size, _LARGEST_CHUNK_BYTES)
        line.quiet_s = 0.0
        try:
            for part in parts:
                transfer.write(start, part)
                start += len(part)
        except OSError as error:
            text = f"Cannot copy {transfer.size:,} bytes from another node: {error.strerror}. Free some disk space."
            self._end(transfer, Failure("OutOfDiskError", text))
            return
        transfer.received += read.size
        if transfer.received == transfer.size:
            self._end(transfer, None)
        else:
            self._ask(transfer.peer)

    def on_unreadable(self, number: int) -> None:
        if (transfer := self._active.get(number)) is not None:
            text = f"The node {transfer.peer.id.hex()} no longer has a value, since its owner has died."
            self._end(transfer, Failure("ObjectLostError", text))

    def _end(self, transfer: Transfer, failure: Failure | None) -> None:
        del self._active[transfer.number]
        line = self._lines[transfer.peer]
        if failure is not None:
            for key in [key for key in line.reads if key[0] == transfer.number]:
                line.bytes_asked -= line.reads.pop(key).size
        self._ask(transfer.peer)
        transfer.then(failure)

    def on_death(self, dead: Peer) -> None:
        self._lines.pop(dead, None)
        for transfer in [transfer for transfer in self._active.values() if transfer.peer is dead]:
            del self._active[transfer.number]
            transfer.then(None)

    def tick(self, now: float) -> None:
        """Chunks that were on a connection when it broke have to be asked for again."""
        elapsed, self._ticked_at = min(now - self._ticked_at, _PATIENCE_S / 2), now
        for peer, line in self._lines.items():
            line.quiet_s += elapsed
            if line.quiet_s > line.patience_s:
                line.quiet_s, line.patience_s = 0.0, line.patience_s + 1  # in case the link is only slow
                for read in line.reads.values():
                    peer.put(read)
