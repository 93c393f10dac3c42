"""A router's link to one replica: a Unix socket on its own node, and actor calls elsewhere."""

from __future__ import annotations

import asyncio
import contextlib
import os
import uuid
from typing import Any, Protocol

from skate.actor import ActorHandle
from skate.exceptions import RayError
from skate.serve._routing import frames, wire
from skate.serve._routing.frames import Frame, Upward

LEASE_S = 60.0
"""A replica gives up a link of actor calls that has not asked for replies in this time."""
_VISIBLE_S = 0.01
"""By then, each of two processes sees what the other has written to shared memory."""


class Listener(Protocol):
    @property
    def is_idle(self) -> bool: ...

    def on_frames(self, frames: list[Upward]) -> None: ...


class Link(Protocol):
    load: memoryview
    """How many requests the replica has from all its callers, where that can be seen."""

    def send(self, frame: Frame) -> None: ...

    def close(self) -> None:
        """What has been sent is still delivered."""

    async def recall(self) -> int:
        """Stop the replica from beginning more of this link's requests, and return the id of the last that it has.

        It works even while the replica's loop is blocked.
        """

    async def run(self) -> int:
        """Return, once the link has ended, the id of the last request that the replica may have begun."""


async def connect(listener: Listener, actor: ActorHandle[Any], folder: str | None) -> Link | None:
    """`folder` is the replica's, if it is on this node. Return None if the replica has gone or is going."""
    if folder is not None:
        with contextlib.suppress(OSError):  # the folder is another user's, or has been cleaned away
            return await SocketLink.open(listener, folder)
    link = ActorLink(listener, actor)
    with contextlib.suppress(RayError):
        if await actor.open_link.remote(link.id):
            return link
    return None


class SocketLink(wire.Channel):
    def __init__(self, listener: Listener, folder: str) -> None:
        super().__init__(frames.decode_upward)
        self._listener = listener
        self._ended = asyncio.Event()
        self.load = wire.shared_counter(f"{folder}/{wire.LOAD_FILE}")
        self._marker_path = f"{folder}/{uuid.uuid4().hex}"
        self._marker = wire.shared_counter(self._marker_path, create=True)

    @classmethod
    async def open(cls, listener: Listener, folder: str) -> SocketLink:
        link = cls(listener, folder)
        try:
            with wire.socket_path(folder) as path:
                await asyncio.get_running_loop().create_unix_connection(lambda: link, path)
        except OSError:
            link._remove_marker()
            raise
        link.send(frames.Hello(os.path.basename(link._marker_path)))
        return link

    def on_frames(self, frames: list[Upward]) -> None:
        self._listener.on_frames(frames)

    def connection_lost(self, error: Exception | None) -> None:
        self._ended.set()

    def close(self) -> None:
        self.flush()
        self.transport.close()

    async def recall(self) -> int:
        self._marker[wire.RECALLED] = 1
        await asyncio.sleep(_VISIBLE_S)
        return self._marker[wire.BEGUN]

    async def run(self) -> int:
        await self._ended.wait()
        self._remove_marker()
        return self._marker[wire.BEGUN]

    def _remove_marker(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._marker_path)


class ActorLink:
    """One call at a time delivers frames, which keeps them in order. Another waits for the replies."""

    def __init__(self, listener: Listener, actor: ActorHandle[Any]) -> None:
        self.id = uuid.uuid4().hex
        self.load = wire.private_counter()
        self._listener, self._actor = listener, actor
        self._outbox: list[Frame] = []
        self._has_output, self._has_delivered = asyncio.Event(), asyncio.Event()
        self._is_closed = False
        self._last_delivered = 0

    def send(self, frame: Frame) -> None:
        if not self._is_closed:
            self._outbox.append(frame)
            self._has_output.set()

    def close(self) -> None:
        self._is_closed = True
        self._has_output.set()

    async def recall(self) -> int:
        last_begun: int | None = await self._actor.recall.remote(self.id)
        return self._last_delivered if last_begun is None else last_begun

    async def run(self) -> int:
        delivering, collecting = asyncio.create_task(self._deliver()), asyncio.create_task(self._collect())
        await asyncio.wait([delivering, collecting], return_when=asyncio.FIRST_COMPLETED)
        collecting.cancel()
        if not self._is_closed:  # it has broken, so what is unsent can go elsewhere
            self._outbox = []
        self.close()
        await delivering  # only its outcome can tell whether the last batch arrived
        return self._last_delivered

    async def _deliver(self) -> None:
        with contextlib.suppress(RayError):
            while self._outbox or not self._is_closed:
                await self._has_output.wait()
                self._has_output.clear()
                batch, self._outbox = self._outbox, []
                if not batch:
                    continue
                before = self._last_delivered
                self._last_delivered = max([before, *(item.id for item in batch if isinstance(item, frames.Opening))])
                self._has_delivered.set()
                try:
                    if not await self._actor.deliver.remote(self.id, frames.encode(batch)):
                        self._last_delivered = before
                        return
                except RayError as error:
                    if not getattr(error, "may_have_started", True):
                        self._last_delivered = before
                    raise
            await self._actor.close_link.remote(self.id)

    async def _collect(self) -> None:
        """A call that waits takes one of the replica's threads, so an idle link only renews its lease."""
        with contextlib.suppress(RayError):
            while (batch := await self._actor.collect.remote(self.id, not self._listener.is_idle)) is not None:
                self._listener.on_frames(frames.decode_upward(batch))
                if self._listener.is_idle:
                    self._has_delivered.clear()
                    renewal = asyncio.get_running_loop().call_later(LEASE_S / 4, self._has_delivered.set)
                    await self._has_delivered.wait()
                    renewal.cancel()
