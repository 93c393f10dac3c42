"""Keeps a proxy's loop awake between requests that follow each other closely.

Waking an idle core can take longer than answering a request, and a proxy would do it twice for each.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable

CLOSE_S = 500e-6
"""A request follows closely if the one before it was both sent and answered this recently."""
POLL_S = 150e-6


def has_a_second_core() -> bool:
    """With only one, polling would keep the replica from answering."""
    return (len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1) > 1


class Poller:
    """A loop that has a callback ready looks at its sockets without sleeping."""

    def __init__(self, call_soon: Callable[[Callable[[], None]], object], clock: Callable[[], float]) -> None:
        self._call_soon, self._clock = call_soon, clock
        self._is_useful, self._is_polling = has_a_second_core(), False
        self._awaited: bytes | None = b""
        """The latest request, until it is answered."""
        self._sent_at = self._deadline = 0.0

    def on_sent(self, request_id: bytes) -> None:
        now = self._clock()
        if self._awaited is None and now - self._sent_at < CLOSE_S and self._is_useful:
            self._deadline = now + POLL_S
            if not self._is_polling:
                self._poll()
        self._awaited, self._sent_at = request_id, now

    def on_answered(self, request_id: bytes) -> None:
        if request_id == self._awaited:
            self._awaited = None

    def _poll(self) -> None:
        self._is_polling = self._clock() < self._deadline
        if self._is_polling:
            self._call_soon(self._poll)
