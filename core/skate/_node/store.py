"""The store: an arena of shared memory and, for when that is full, a spill file. Neither has a name on any disk.

The node only hands out spans. Clients write and read them, and a span never moves.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
import tempfile
import threading
from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

from skate._node.allocator import Allocator, Span, in_pages
from skate._node.clients import Client
from skate._node.objects import Objects
from skate._processes import libc, memory_file
from skate._wire.messages import Allocate, Failure, Reply

_PATIENCE_S = 3.0
_WARM_S = 10.0
_SPILL_EXTENT = 2**62
_PUNCH_HOLE = 0x01 | 0x02  # FALLOC_FL_KEEP_SIZE | FALLOC_FL_PUNCH_HOLE


class Place(NamedTuple):
    on_disk: bool
    offset: int
    may_map: bool
    free: Callable[[], object]


class Request(NamedTuple):
    size: int
    then: Callable[[Place | Failure], None]
    client: Client | None
    deadline: float


class Region:
    """A file with its allocator."""

    def __init__(self, descriptor: int, allocator: Allocator) -> None:
        self.descriptor, self.allocator = descriptor, allocator
        self.is_cooling = False


class Store:
    def __init__(
        self,
        objects: Objects,
        call_soon: Callable[[Callable[[], object]], None],
        capacity: int,
        spill_dir: str,
        spill_quota: int | None,
    ) -> None:
        self._objects, self._call_soon = objects, call_soon
        self._is_memory = sys.platform == "linux" and os.environ.get("SKATE_ARENA") != "file"
        extent = in_pages(3 * capacity)
        arena = memory_file("skate-store") if self._is_memory else _unnamed_file(spill_dir)
        os.ftruncate(arena, extent)
        self.arena = Region(arena, Allocator(capacity, extent))
        quota = _SPILL_EXTENT if spill_quota is None else spill_quota
        self.spill = Region(_unnamed_file(spill_dir), Allocator(quota, _SPILL_EXTENT))
        self.descriptors = arena, self.spill.descriptor
        self.on_shortage: Callable[[], object] = lambda: None
        """Frees what is kept only in case it is wanted again."""
        self.spans: dict[bytes, tuple[int, bool]] = {}
        """The size of each that a client has asked for, and whether it is on disk."""
        self._waiting: list[Request] = []
        self._last_used = 0.0

    @cached_property
    def window(self) -> memoryview:
        """The whole arena, for copying to and from other nodes."""
        return memoryview(mmap.mmap(self.arena.descriptor, 0))

    def allocate(self, allocate: Allocate, client: Client, number: int, now: float) -> None:
        def answer(place: Place | Failure) -> None:
            if isinstance(place, Place):
                self.spans[allocate.id] = allocate.size, place.on_disk
                self._objects.create(allocate.id, client).on_free = partial(self._free, allocate.id, place)
            client.link.put(Reply.of(number, place[:3] if isinstance(place, Place) else place))

        self.reserve(allocate.size, answer, now, client)

    def _free(self, id: bytes, place: Place) -> None:
        del self.spans[id]
        place.free()

    def reserve(
        self, size: int, then: Callable[[Place | Failure], None], now: float, client: Client | None = None
    ) -> None:
        """Find a span at once if there is room, or else when there is, for a while."""
        self._last_used = now
        could_fit = in_pages(size) <= max(self.arena.allocator.capacity, self.spill.allocator.capacity)
        request = Request(size, then, client, now + _PATIENCE_S if could_fit else now)
        if not self._answer(request, now):
            self._waiting.append(request)

    def _answer(self, request: Request, now: float) -> bool:
        size = in_pages(request.size)
        if self.arena.allocator.used + size > self.arena.allocator.capacity:
            self.on_shortage()
        for region in (self.arena, self.spill):
            allocator = region.allocator
            if (found := allocator.allocate(size)) is not None:
                offset, is_warm = found
                # A mapping is the faster way into pages that exist. Elsewhere it would turn a full disk into SIGBUS.
                may_map = is_warm and region is self.arena and self._is_memory
                request.then(Place(region is self.spill, offset, may_map, partial(allocator.free, offset, size)))
                if allocator.used + allocator.warm.bytes > allocator.capacity:
                    self._cool(region)
                return True
        if now < request.deadline:
            return False
        arena, spill = self.arena.allocator, self.spill.allocator
        text = (
            f"Cannot store {request.size:,} bytes: live objects hold {arena.used:,} of {arena.capacity:,} in "
            f"shared memory, and {spill.used:,} of the spill quota of {spill.capacity:,}. Drop refs and arrays that "
            "are no longer needed, or raise object_store_memory or object_spilling_quota in skate.init()."
        )
        request.then(Failure("ObjectStoreFullError", text))
        return True

    def forget(self, client: Client) -> None:
        self._waiting = [request for request in self._waiting if request.client is not client]

    def tick(self, now: float, is_short_of_memory: bool) -> None:
        self._waiting = [request for request in self._waiting if not self._answer(request, now)]
        self._cool(self.spill)
        if is_short_of_memory or now - self._last_used > _WARM_S:
            self._cool(self.arena)

    def _cool(self, region: Region) -> None:
        """Give free spans' pages back to the system. That takes a while, so a thread does it."""
        if region.is_cooling or not region.allocator.warm.bytes:
            return
        region.is_cooling = True
        spans = region.allocator.start_cooling()

        def finish() -> None:
            region.allocator.cooled(spans)
            region.is_cooling = False

        def punch() -> None:
            for span in spans:
                _punch_hole(region.descriptor, span)
            self._call_soon(finish)

        threading.Thread(target=punch, name="skate-cooling", daemon=True).start()


def _unnamed_file(folder: str) -> int:
    with tempfile.TemporaryFile(dir=folder) as file:
        return os.dup(file.fileno())


def _punch_hole(descriptor: int, span: Span) -> None:
    if sys.platform == "linux":
        libc.fallocate(descriptor, _PUNCH_HOLE, ctypes.c_int64(span[0]), ctypes.c_int64(span[1]))
