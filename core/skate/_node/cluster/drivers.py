"""The Unix socket where programs on this machine meet the node, and those that have."""

from __future__ import annotations

import contextlib
import selectors
import socket
from collections.abc import Callable
from functools import partial

from skate._cluster import records
from skate._node.clients import Client
from skate._node.loop import Link, Loop
from skate._wire.launch import JobConfig
from skate._wire.messages import Ended, Failure


class Drivers:
    def __init__(self, loop: Loop, on_greeting: Callable[[Link, list[JobConfig]], None]) -> None:
        self._loop, self._on_greeting = loop, on_greeting
        self.connected: set[Client] = set()

    def listen(self, session_dir: str) -> None:
        with records.drivers_socket(session_dir) as (listener, name):
            listener.bind(name)
        listener.listen(128)
        listener.setblocking(False)
        self._loop.selector.register(listener, selectors.EVENT_READ, partial(self._accept, listener))

    def _accept(self, listener: socket.socket, events: int) -> None:
        with contextlib.suppress(OSError):
            link = Link(self._loop)
            link.attach(listener.accept()[0])
            link.listen(JobConfig, partial(self._on_greeting, link), lambda: None)

    def dismiss(self, why: str) -> None:
        text = f"{why} The program has no cluster now. Call skate.shutdown() and skate.init() to begin again."
        while self.connected:
            self.connected.pop().link.put(Ended(Failure("NodeDiedError", text)))
