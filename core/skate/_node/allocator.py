"""Divides a file into spans of whole pages."""

from __future__ import annotations

import mmap
from bisect import bisect_left, insort

PAGE = mmap.ALLOCATIONGRANULARITY

Span = tuple[int, int]
"""An offset and a size."""


def in_pages(size: int) -> int:
    return -(-size // PAGE) * PAGE


class FreeList:
    """Free spans, merged with their neighbours."""

    def __init__(self) -> None:
        self.bytes = 0
        self._by_size: list[tuple[int, int]] = []
        self._size_at: dict[int, int] = {}
        self._start_of: dict[int, int] = {}

    def add(self, offset: int, size: int) -> None:
        if (before := self._start_of.get(offset)) is not None:
            offset, size = before, size + self._remove(before)
        if offset + size in self._size_at:
            size += self._remove(offset + size)
        self.bytes += size
        self._size_at[offset] = size
        self._start_of[offset + size] = offset
        insort(self._by_size, (size, offset))

    def take(self, size: int) -> int | None:
        """Cut `size` bytes from the smallest span that has them."""
        position = bisect_left(self._by_size, (size, 0))
        if position == len(self._by_size):
            return None
        offset = self._by_size[position][1]
        if rest := self._remove(offset) - size:
            self.add(offset + size, rest)
        return offset

    def spans(self) -> list[Span]:
        return list(self._size_at.items())

    def _remove(self, offset: int) -> int:
        size = self._size_at.pop(offset)
        del self._start_of[offset + size]
        del self._by_size[bisect_left(self._by_size, (size, offset))]
        self.bytes -= size
        return size


class Allocator:
    """Prefers warm spans, whose pages are still there: they are several times faster to write than fresh ones."""

    def __init__(self, capacity: int, extent: int) -> None:
        """The file's `extent` is larger than the `capacity` that may be in use, so gaps between spans cost nothing."""
        self.capacity = capacity
        self.used = 0
        self.warm, self.cold = FreeList(), FreeList()
        self.cold.add(0, extent)

    def allocate(self, size: int) -> tuple[int, bool] | None:
        """Return a span's offset, and whether it is warm."""
        if self.used + size > self.capacity:
            return None
        for free in (self.warm, self.cold):
            if (offset := free.take(size)) is not None:
                self.used += size
                return offset, free is self.warm
        return None

    def free(self, offset: int, size: int) -> None:
        self.used -= size
        self.warm.add(offset, size)

    def start_cooling(self) -> list[Span]:
        """Hand over the warm spans, for their pages to be given back. Nothing uses them until `cooled`."""
        spans, self.warm = self.warm.spans(), FreeList()
        return spans

    def cooled(self, spans: list[Span]) -> None:
        for span in spans:
            self.cold.add(*span)
