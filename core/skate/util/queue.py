"""A first-in, first-out queue that any task or actor can be handed. An actor holds its items."""

from __future__ import annotations

import asyncio
import contextlib
import queue
from collections.abc import Iterable, Iterator
from typing import Any

import skate
from skate._checks import check_timeout, is_count

__all__ = ["Empty", "Full", "Queue"]

_WAITERS = 1_000_000
"""Each blocked `get` is a running call. If they used up the actor's concurrency, no `put` could release them."""


class Empty(queue.Empty):
    """The queue had no item in time."""


class Full(queue.Full):
    """The queue had no room in time."""


class Queue:
    """Holds at most `maxsize` items, or any number if that is 0. `actor_options` go to its actor."""

    def __init__(self, maxsize: int = 0, actor_options: dict[str, Any] | None = None) -> None:
        is_count(-(2**63))("maxsize", maxsize)
        self.maxsize = maxsize
        options = {"max_concurrency": _WAITERS} | (actor_options or {})
        self.actor = _RemoteQueue.options(**options).remote(maxsize)

    def __len__(self) -> int:
        return self.qsize()

    def size(self) -> int:
        return self.qsize()

    def qsize(self) -> int:
        size: int = skate.get(self.actor.size.remote())
        return size

    def empty(self) -> bool:
        return self.qsize() == 0

    def full(self) -> bool:
        return 0 < self.maxsize <= self.qsize()

    def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        """Add an item, or raise `Full`. An ObjectRef is replaced by its value, as in any call."""
        with _withdrawn_if_interrupted(self.actor.put.remote(item, _patience(block, timeout))) as ref:
            self._check_put(skate.get(ref))

    async def put_async(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        with _withdrawn_if_interrupted(self.actor.put.remote(item, _patience(block, timeout))) as ref:
            self._check_put(await ref)

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        """Remove and return the oldest item, or raise `Empty`."""
        with _withdrawn_if_interrupted(self.actor.get.remote(_patience(block, timeout))) as ref:
            return _check_get(skate.get(ref))[0]

    async def get_async(self, block: bool = True, timeout: float | None = None) -> Any:
        with _withdrawn_if_interrupted(self.actor.get.remote(_patience(block, timeout))) as ref:
            return _check_get(await ref)[0]

    def put_nowait(self, item: Any) -> None:
        self.put(item, block=False)

    def get_nowait(self) -> Any:
        return self.get(block=False)

    def put_nowait_batch(self, items: Iterable[Any]) -> None:
        """Add all of the items or, raising `Full`, none."""
        self._check_put(skate.get(self.actor.put_all.remote(list(items))))

    def get_nowait_batch(self, num_items: int) -> list[Any]:
        """Take that many items or, raising `Empty`, none."""
        is_count(0)("num_items", num_items)
        return _check_get(skate.get(self.actor.get_all.remote(num_items)))

    def shutdown(self, force: bool = False, grace_period_s: float = 5) -> None:
        """End the actor: at once if `force`, or else after the calls already sent. Later calls raise an actor error."""
        if not force:
            skate.wait([self.actor.__ray_terminate__.remote()], timeout=grace_period_s)
        skate.kill(self.actor)

    def _check_put(self, added: bool) -> None:
        if not added:
            raise Full(f"The queue has too little room: its maxsize is {self.maxsize}.")


def _check_get(items: list[Any] | None) -> list[Any]:
    if items is None:
        raise Empty("The queue has too few items.")
    return items


def _patience(block: bool, timeout: float | None) -> float | None:
    return check_timeout(timeout) if block else 0


@contextlib.contextmanager
def _withdrawn_if_interrupted(ref: skate.ObjectRef[Any]) -> Iterator[skate.ObjectRef[Any]]:
    """A `get` that nobody waits for any more would swallow the next item."""
    try:
        yield ref
    except (KeyboardInterrupt, asyncio.CancelledError):
        skate.cancel(ref)
        raise


class _QueueActor:
    """It answers None or False rather than raising, so that callers see a plain `Empty` or `Full`."""

    def __init__(self, maxsize: int) -> None:
        self._items: asyncio.Queue[Any] = asyncio.Queue(maxsize)

    async def size(self) -> int:
        return self._items.qsize()

    async def put(self, item: Any, timeout: float | None) -> bool:
        if await self.put_all([item]):
            return True
        try:
            await asyncio.wait_for(self._items.put(item), timeout)
        except asyncio.TimeoutError:
            return False
        return True

    async def get(self, timeout: float | None) -> list[Any] | None:
        try:
            return await self.get_all(1) or [await asyncio.wait_for(self._items.get(), timeout)]
        except asyncio.TimeoutError:
            return None

    async def put_all(self, items: list[Any]) -> bool:
        if 0 < self._items.maxsize < self._items.qsize() + len(items):
            return False
        for item in items:
            self._items.put_nowait(item)
        return True

    async def get_all(self, count: int) -> list[Any] | None:
        return [self._items.get_nowait() for _ in range(count)] if count <= self._items.qsize() else None


_RemoteQueue = skate.remote(_QueueActor)
