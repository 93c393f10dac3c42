"""Makes the packets between two nodes arrive once and in order, whatever happens to connections. It does no I/O.

A packet is kept until it is acknowledged. When acknowledgements stop, the sender probes, both directly and by way of
the head. An answer shows which path works and what is missing, so nothing is repeated to a node that is merely slow.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from enum import IntEnum

_STALL_S = 0.5
_RETRY_DIRECT_S = 5.0


class Kind(IntEnum):
    DATA = 1
    ACK = 2
    """Also the heartbeat, and the first thing said on a connection."""
    PROBE = 3
    PROOF = 4
    CHUNK = 5
    JOIN = 6
    REFUSAL = 7


Emit = Callable[[Kind, int, int, bytes, bool], None]
"""Sends a kind, a number, an acknowledgement and a body, by way of the head if the last argument is true."""


class Channel:
    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self.is_relayed = False
        self.unacknowledged: deque[bytes] = deque()
        self._sent = self._received = self._acknowledged = 0
        self._early: dict[int, bytes] = {}
        self._progress_at = self._probed_at = self._resent_at = self._heard_directly_at = -math.inf

    def send(self, body: bytes, now: float) -> None:
        if not self.unacknowledged:
            self._progress_at = now
        self._sent += 1
        self.unacknowledged.append(body)
        self._say(Kind.DATA, self._sent, self.is_relayed, body)

    def beat(self) -> None:
        self._say(Kind.ACK, 0, self.is_relayed)

    def _say(self, kind: Kind, number: int, is_relayed: bool, body: bytes = b"") -> None:
        self._acknowledged = self._received
        self._emit(kind, number, self._received, body, is_relayed)

    def receive(self, kind: int, number: int, ack: int, body: bytes, was_relayed: bool, now: float) -> list[bytes]:
        """Return the packets that are next in order."""
        for _ in range(ack - (self._sent - len(self.unacknowledged))):
            self.unacknowledged.popleft()
            self._progress_at = now
        if not was_relayed:
            self._heard_directly_at = now
        elif now - self._heard_directly_at > _STALL_S:
            self.is_relayed = True
        if kind == Kind.PROBE:
            self._say(Kind.PROOF, number, was_relayed)
        elif kind == Kind.PROOF:
            self._on_proof(number, was_relayed, now)
        elif kind == Kind.DATA and number > self._received:
            self._early[number] = body
            due = []
            while self._received + 1 in self._early:
                self._received += 1
                due.append(self._early.pop(self._received))
            return due
        return []

    def _on_proof(self, sent_before_probe: int, was_relayed: bool, now: float) -> None:
        if not was_relayed:
            self.is_relayed = False
        first = self._sent - len(self.unacknowledged) + 1
        if first <= sent_before_probe and was_relayed == self.is_relayed and now - self._resent_at > _STALL_S / 2:
            self._resent_at = now
            for number, body in enumerate(self.unacknowledged, first):
                self._say(Kind.DATA, number, was_relayed, body)

    def acknowledge(self) -> None:
        if self._acknowledged < self._received:
            self.beat()

    def tick(self, now: float) -> None:
        self.acknowledge()
        stalled_s = now - self._progress_at if self.unacknowledged else 0
        if now - self._probed_at > (
            _STALL_S if stalled_s > _STALL_S else _RETRY_DIRECT_S if self.is_relayed else math.inf
        ):
            self._probed_at = now
            self._say(Kind.PROBE, self._sent, False)
            if stalled_s > 2 * _STALL_S:
                self._say(Kind.PROBE, self._sent, True)
