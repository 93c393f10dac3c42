"""Answers other nodes' requests for chunks of this node's blobs and packages."""

from __future__ import annotations

import ctypes
import os
import weakref
from collections.abc import Callable
from functools import partial

from skate._node.cluster.objects import SharedObjects
from skate._node.cluster.packages import Packages
from skate._node.cluster.peers import Peer
from skate._node.cluster.sockets import Data
from skate._node.cluster.transport import Transport
from skate._node.loop import Loop
from skate._node.store import Store
from skate._wire.messages import Blob
from skate._wire.peers import Obsolete, Read, Unreadable

_MAPPED_FROM_BYTES = 256 * 1024


class Sources:
    def __init__(
        self, loop: Loop, objects: SharedObjects, store: Store, packages: Packages, transport: Transport
    ) -> None:
        self._loop, self._objects, self._store = loop, objects, store
        self._packages, self._transport = packages, transport
        self._readers: dict[bytes, set[Peer]] = {}

    def on_read(self, peer: Peer, read: Read) -> None:
        try:
            data = self._chunk(read.source, read.start, read.size)
        except OSError:
            peer.put(Unreadable(read.transfer))
        else:
            self._transport.send_chunk(peer.id, read.transfer, read.start, memoryview(data))
            if isinstance(read.source, Blob) and not (read.start or read.source.home):
                self._note_reader(read.source.id, peer)

    def _note_reader(self, blob: bytes, peer: Peer) -> None:
        if blob not in self._readers:
            entry = self._objects.entries[blob]
            entry.on_free = partial(self._on_free, blob, entry.on_free)
        self._readers.setdefault(blob, set()).add(peer)

    def _on_free(self, blob: bytes, free_span: Callable[[], object] | None) -> None:
        if free_span is not None:
            free_span()
        for peer in self._readers.pop(blob):
            peer.put(Obsolete(blob))

    def _chunk(self, source: Blob | str, start: int, size: int) -> Data:
        if isinstance(source, str):
            with open(self._packages.archive(source), "rb") as archive:
                return os.pread(archive.fileno(), size, start)
        if not self._objects.has_span(source):
            raise FileNotFoundError
        descriptor, offset = self._store.descriptors[source.on_disk], source.offset + start
        if source.on_disk or size < _MAPPED_FROM_BYTES or source.id not in self._objects.entries:
            return os.pread(descriptor, size, offset)
        # ZeroMQ encrypts straight from the store, later and on its own thread. The span must stay until it lets go.
        # Unlike a memoryview, this array lives as long as any slice of it.
        span = (ctypes.c_char * size).from_buffer(self._store.window, offset)
        self._objects.pin((source.id,))
        weakref.finalize(span, self._loop.call_soon, partial(self._objects.unpin, (source.id,)))
        return memoryview(span).cast("B")
