"""The replica's ends of its routers' links."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import threading
from typing import Any

from skate.serve._replica.intake import Intake, Session
from skate.serve._routing import frames, wire

_COLLECT_S = 1.0


class SocketEnd(wire.Channel):
    def __init__(self, intake: Intake, folder: str) -> None:
        super().__init__(frames.decode_downward)
        self._intake, self._folder = intake, folder
        self._session: Session | None = None

    def on_frames(self, frames: list[Any]) -> None:
        if self._session is None:
            path = os.path.join(self._folder, frames.pop(0).marker)
            self._session = Session(self._intake, self.send, self.flush, wire.shared_counter(path))
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
        self._session.on_frames(frames)

    def connection_lost(self, error: Exception | None) -> None:
        if self._session is not None:
            self._session.close()


class ActorEnd:
    """The loop fills its outbox, and the actor's threads empty it, even while the loop is blocked."""

    session: Session

    def __init__(self) -> None:
        self._outbox: list[frames.Frame] = []
        self._news = threading.Condition()
        self._marker = wire.private_counter()
        self.silent_s = 0.0

    def attach(self, intake: Intake) -> None:
        self.session = Session(intake, self._send, lambda: None, self._marker)

    def recall(self) -> int:
        self._marker[wire.RECALLED] = 1
        return self._marker[wire.BEGUN]

    def deliver(self, batch: list[Any]) -> None:
        self.session.on_frames(batch)

    def close(self) -> None:
        self.session.close()

    def collect(self, wait: bool) -> bytes:
        self.silent_s = 0.0
        with self._news:
            if wait and not self._outbox:
                self._news.wait(_COLLECT_S)
            batch, self._outbox = self._outbox, []
        return frames.encode(batch)

    def _send(self, frame: frames.Frame) -> None:
        with self._news:
            self._outbox.append(frame)
            self._news.notify()


async def listen(intake: Intake, folder: str) -> asyncio.Server:
    """Keep the server. Under uvloop only its connections do, and it closes when it is collected."""
    intake.load = wire.shared_counter(f"{folder}/{wire.LOAD_FILE}", create=True)
    listener = socket.socket(socket.AF_UNIX)
    with wire.socket_path(folder) as path:
        listener.bind(path)
    loop = asyncio.get_running_loop()
    return await loop.create_unix_server(lambda: SocketEnd(intake, folder), sock=listener, backlog=1024)
