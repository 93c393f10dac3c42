"""Admits the requests of all a replica's routers, up to its capacity. Only the replica's loop may touch it."""

from __future__ import annotations

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from skate.serve._metrics import Tally
from skate.serve._replica.exchange import Exchange
from skate.serve._replica.invocation import InvocationExchange, Parcels
from skate.serve._replica.servable import Servable
from skate.serve._replica.web import HttpExchange, SocketExchange
from skate.serve._routing import frames, wire

_KINDS: dict[type, Callable[[Any, Any], Exchange]] = {
    frames.Http: HttpExchange,
    frames.Socket: SocketExchange,
    frames.Invocation: InvocationExchange,
}
_POLL_S = 0.01
_FAREWELL_S = 2.0
"""How long an idle replica waits for its routers to take the last replies and let go."""


class Session:
    """One router's link."""

    def __init__(self, intake: Intake, send: Callable[[frames.Frame], None], flush: Callable[[], None]) -> None:
        self.intake, self.send, self.flush = intake, send, flush
        self.marker = wire.private_counter()
        """The last exchange that has begun. They begin in order, so the router knows which to repeat after a crash."""
        self.exchanges: dict[int, Exchange] = {}
        intake.sessions.add(self)
        if intake.models:
            send(frames.Models(intake.models))
        if intake.is_draining:
            send(frames.Closing())

    def on_frames(self, batch: list[Any]) -> None:
        for frame in batch:
            if kind := _KINDS.get(type(frame)):
                self.intake.admit(kind(self, frame))
            elif (exchange := self.exchanges.get(frame.id)) is None:
                pass
            elif type(frame) is frames.Piece:
                exchange.on_piece(frame)
            elif type(frame) is frames.Credit:
                exchange.on_credit(frame.size_bytes)
            else:
                self.intake.cancel(exchange)

    def close(self) -> None:
        self.intake.sessions.discard(self)
        for exchange in list(self.exchanges.values()):
            self.intake.cancel(exchange)


class Intake:
    def __init__(self, servable: Servable, loop: asyncio.AbstractEventLoop) -> None:
        self.servable, self.parcels, self.tally = servable, Parcels(), Tally()
        self.sessions: set[Session] = set()
        self.models: list[str] = []
        self.load = wire.private_counter()
        self.is_draining = False
        self.running = self.finished = self.capacity = 0
        self._waiting: OrderedDict[Exchange, asyncio.TimerHandle] = OrderedDict()
        self._loop = loop

    def set_capacity(self, capacity: int) -> None:
        self.capacity = capacity
        self._fill()

    def announce(self, models: list[str]) -> None:
        self.models = models
        self._broadcast(frames.Models(models))

    def admit(self, exchange: Exchange) -> None:
        is_full = self.running >= self.capacity
        if self.is_draining or (is_full and not exchange.opening.patience_s):
            return exchange.send_back()
        exchange.session.exchanges[exchange.id] = exchange
        self.load[0] += 1
        if is_full:
            self._waiting[exchange] = self._loop.call_later(exchange.opening.patience_s, self._return, exchange)
        else:
            self.running += 1
            exchange.task = self._loop.create_task(exchange.run())

    def cancel(self, exchange: Exchange) -> None:
        if exchange in self._waiting:
            self._return(exchange)
        else:
            exchange.cancel()

    def release(self, exchange: Exchange) -> None:
        del exchange.session.exchanges[exchange.id]
        exchange.task = None
        self.running -= 1
        self.load[0] -= 1
        self.finished += 1
        outcome = "cancelled" if exchange.is_cancelled else "error" if exchange.has_failed else "ok"
        self.tally.add(outcome, exchange.arrived_at)
        if self._waiting:
            self._fill()

    async def drain(self, timeout_s: float) -> None:
        self.is_draining = True
        self._broadcast(frames.Closing())
        for exchange in list(self._waiting):
            self._return(exchange)
        await _until(lambda: not self.running, timeout_s)
        if not self.running:
            await _until(lambda: not (self.sessions or self.parcels), _FAREWELL_S)
            await _until(lambda: not self.parcels.claimed, timeout_s)

    def _fill(self) -> None:
        while self._waiting and self.running < self.capacity:
            exchange, timer = self._waiting.popitem(last=False)
            timer.cancel()
            self.running += 1
            exchange.task = self._loop.create_task(exchange.run())

    def _return(self, exchange: Exchange) -> None:
        self._waiting.pop(exchange).cancel()
        del exchange.session.exchanges[exchange.id]
        self.load[0] -= 1
        exchange.send_back()

    def _broadcast(self, frame: frames.Frame) -> None:
        for session in self.sessions:
            session.send(frame)
            session.flush()


async def _until(condition: Callable[[], bool], timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(_POLL_S)
