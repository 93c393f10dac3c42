"""The Unix socket where programs on this machine meet the node, and those that have."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from skate._node.clients import Client
from skate._node.loop import Link, Loop
from skate._wire.launch import JobConfig
from skate._wire.messages import Ended, Failure


class Drivers:
    def __init__(
        self, loop: Loop, on_greeting: Callable[[Link, list[JobConfig]], None], connected: set[Client]
    ) -> None:
        self._loop, self._on_greeting, self._connected = loop, on_greeting, connected

    def listen(self, session_dir: str) -> None:
        self._loop.accept(session_dir, "drivers", self._on_link)

    def _on_link(self, link: Link) -> None:
        link.listen(JobConfig, partial(self._on_greeting, link), lambda: None)

    def dismiss(self, why: str) -> None:
        text = f"{why} The program has no cluster now. Call skate.shutdown() and skate.init() to begin again."
        while self._connected:
            self._connected.pop().link.put(Ended(Failure("NodeDiedError", text)))
