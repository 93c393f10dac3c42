"""Reads a job's log while it grows."""

from __future__ import annotations

import asyncio
import codecs
import os
import time
from collections.abc import AsyncIterator, Callable

import msgspec

_PAGE_BYTES = 256 * 1024
_LOOK_INTERVAL_S = 0.05


class Page(msgspec.Struct):
    text: str
    offset: int
    """Where the next page begins, in bytes."""
    is_last: bool


class Log:
    def __init__(self, path: str, has_ended: Callable[[], bool]) -> None:
        self._path, self._has_ended = path, has_ended

    async def page(self, offset: int, wait_s: float) -> Page:
        """The text from `offset` on, once there is some or the job has ended or the time is up."""
        deadline = time.monotonic() + wait_s
        await asyncio.sleep(0)  # a long log must not keep other requests waiting
        while not ((page := self._read(offset)).text or page.is_last or time.monotonic() >= deadline):
            await asyncio.sleep(_LOOK_INTERVAL_S)
        return page

    async def so_far(self) -> AsyncIterator[str]:
        """What has been written by now, however fast the job writes more."""
        offset, end = 0, os.path.getsize(self._path) if os.path.exists(self._path) else 0
        while offset < end and (page := await self.page(offset, 0)).text:
            yield page.text
            offset = page.offset

    def tail(self) -> str:
        """The last page."""
        return self._read(max(0, os.path.getsize(self._path) - _PAGE_BYTES) if os.path.exists(self._path) else 0).text

    def _read(self, offset: int) -> Page:
        has_ended = self._has_ended()  # asked first, or the job's last words could come in between
        try:
            with open(self._path, "rb") as file:
                file.seek(min(offset, os.fstat(file.fileno()).st_size))
                data = file.read(_PAGE_BYTES)
        except FileNotFoundError:  # the job has not begun, or has been deleted
            data = b""
        is_last = has_ended and len(data) < _PAGE_BYTES
        text, size_bytes = codecs.utf_8_decode(data, "replace", is_last)  # it leaves half a character for next time
        return Page(text, offset + size_bytes, is_last)
