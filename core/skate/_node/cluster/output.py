"""Sends what workers write to a driver on another node, no faster than that driver prints it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial

from skate._node.cluster.peers import Peer
from skate._node.logs import notices
from skate._node.loop import Loop
from skate._wire.output import ToPrinter
from skate._wire.peers import Printed

_BATCHES_AHEAD = 16


class RemoteSink:
    def __init__(self, loop: Loop, origin: Peer, job: str, sender: str, log_to_driver: bool) -> None:
        self.origin = origin
        self._loop, self._job, self._sender, self._log_to_driver = loop, job, sender, log_to_driver
        self._credit = threading.Semaphore(_BATCHES_AHEAD)
        self.on_closed: Callable[[], object] = lambda: None

    # On the relay's thread

    def send(self, messages: list[ToPrinter]) -> None:
        if self.origin.is_alive and (wanted := messages if self._log_to_driver else notices(messages)):
            self._credit.acquire()
            self._loop.call_soon(partial(self.origin.put, Printed(self._job, self._sender, wanted)))

    def close(self) -> None:
        self._loop.call_soon(self.on_closed)

    # On the node's

    def allow_more(self) -> None:
        self._credit.release()
