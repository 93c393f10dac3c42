"""Writes values into the node's store, and maps them out of it."""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import threading
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

from skate._client.ledger import Ledger
from skate._client.link import Link
from skate._processes import libc
from skate._refs import ObjectRef
from skate._wire.arrays import Memory
from skate._wire.files import copy_into, write_at
from skate._wire.messages import Allocate, Blob, starts_of
from skate.exceptions import ObjectStoreFullError, OutOfDiskError

_COPY_BELOW_BYTES = 256 * 1024
_MOST_MAPPINGS = 30_000
"""Linux allows a process about 65,000."""

libc.mmap.restype = ctypes.c_ssize_t
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]

_mapped: dict[int, tuple[weakref.ref[Memory], int, ObjectRef[Any]]] = {}
"""Each live mapping by address, with its size and blob. Holding the ref keeps the node from reusing the space."""


def _adopt_mapping(address: int, size: int, blob: ObjectRef[Any]) -> memoryview:
    """The mapping is private, so writes to it reach nobody else. Unlike `mmap.mmap`, it uses up no descriptor."""
    memory: Memory = Memory.from_address(address)
    # Its finalizer runs wholly in C. One in Python would swallow a Ctrl-C or `cancel` that came while it unmapped.
    steps = zip(map(_mapped.pop, [address]), map(libc.munmap, [address], [size]), strict=True)
    _mapped[address] = weakref.ref(memory, partial(next, steps)), size, blob
    return memory.view(size)


class Store:
    def __init__(self, descriptors: Sequence[int], spill_dir: str, link: Link, ledger: Ledger) -> None:
        self._arena, self._spill = descriptors
        self._spill_dir, self._link, self._ledger = spill_dir, link, ledger
        self._window: memoryview | None = None
        """One shared mapping of the whole arena, for writing."""

    def write(self, ref: ObjectRef[Any], chunks: Sequence[Any], buffers: Sequence[memoryview]) -> Blob:
        """Make `ref` a blob of a pickle's chunks and its buffers."""
        sizes = (sum(map(len, chunks)), *map(len, buffers))
        starts = starts_of(sizes)
        on_disk, offset, may_map = self._link.ask(Allocate(ref._id, starts[-1]))
        for start, pieces in zip(starts, (chunks, *([buffer] for buffer in buffers)), strict=False):
            position = offset + start
            for piece in pieces:
                if may_map:
                    copy_into(self._shared_window(), piece, position)
                else:
                    self._write_through(self._spill if on_disk else self._arena, memoryview(piece), position)
                position += len(piece)
        return Blob(ref._id, on_disk, offset, sizes)

    def _shared_window(self) -> memoryview:
        if self._window is None:
            self._window = memoryview(mmap.mmap(self._arena, 0))
        return self._window

    def _write_through(self, descriptor: int, data: memoryview, position: int) -> None:
        try:
            write_at(descriptor, data, position)
        except OSError as error:
            kind = ObjectStoreFullError if error.errno == errno.ENOMEM else OutOfDiskError
            raise kind(
                f"Cannot store {len(data):,} bytes, because the disk of {self._spill_dir} is full ({error.strerror}). "
                "Nothing already stored is lost. Drop refs that are no longer needed, or set "
                "object_spilling_directory or object_store_memory in skate.init()."
            ) from None

    def read(self, blob: Blob) -> list[memoryview]:
        """Return the pickle and its buffers. They are writable, and the stored value never changes."""
        if self._link.end is not None:
            self._link.send(None)  # which raises
        starts = starts_of(blob.sizes)
        descriptor, size = self._spill if blob.on_disk else self._arena, starts[-1]
        address = -1
        if size >= _COPY_BELOW_BYTES and len(_mapped) < _MOST_MAPPINGS:
            access = mmap.PROT_READ | mmap.PROT_WRITE
            address = libc.mmap(None, size, access, mmap.MAP_PRIVATE, descriptor, blob.offset)
        if address == -1:
            whole = rest = memoryview(bytearray(size))
            while rest and (count := os.preadv(descriptor, [rest], blob.offset + size - len(rest))):
                rest = rest[count:]
        else:
            with self._link.lock:
                whole = _adopt_mapping(address, size, self._ledger.adopt(blob.id))
        return [whole[start : start + length] for start, length in zip(starts, blob.sizes, strict=False)]

    def detach_arrays(self) -> None:
        """Give this process its own copy of each mapped page, because a node that lives on will reuse the space."""
        for mapping, size, blob in list(_mapped.values()):
            if (memory := mapping()) is not None and self._ledger.find(blob._id) is blob:
                firsts = memory.view(size)[:: mmap.PAGESIZE]
                firsts[:] = firsts.tobytes()

    def close(self) -> None:
        """Arrays that are still alive stay valid."""
        self._window = None
        os.close(self._arena)
        os.close(self._spill)


# A forked child has the parent's mappings, but cannot hold refs. So the parent holds them until the child has gone,
# which it learns from a pipe that only the child has open.
_forking = threading.local()


def _before_fork() -> None:
    _forking.pins = ([blob for _, _, blob in list(_mapped.values())], *os.pipe()) if _mapped else None


def _after_fork_in_parent() -> None:
    if _forking.pins is not None:
        (refs, reading, writing), _forking.pins = _forking.pins, None
        os.close(writing)
        threading.Thread(target=_hold_until_closed, args=(refs, reading), name="skate-pins", daemon=True).start()


def _hold_until_closed(refs: list[ObjectRef[Any]], pipe: int) -> None:
    os.read(pipe, 1)
    os.close(pipe)


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent)
