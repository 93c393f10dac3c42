"""Admits the requests of all a replica's routers, up to its capacity. Only the replica's loop may touch it."""

from __future__ import annotations

import asyncio
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from skate.serve._metrics import Tally
from skate.serve._replica.exchange import Exchange
from skate.serve._replica.invocation import InvocationExchange, Parcels
from skate.serve._replica.servable import Servable
from skate.serve._replica.sockets import SocketExchange
from skate.serve._replica.web import HttpExchange
from skate.serve._routing import frames, wire

_KINDS: dict[type, Callable[[Any, Any], Exchange]] = {
    frames.Http: HttpExchange,
    frames.Socket: SocketExchange,
    frames.Invocation: InvocationExchange,
}


class Session:
    """One router's link."""

    def __init__(
        self, intake: Intake, send: Callable[[frames.Frame], None], flush: Callable[[], None], marker: memoryview
    ) -> None:
        self.intake, self.send, self.flush = intake, send, flush
        self.marker = marker
        """Has the last exchange that began. They begin in order, so the router knows which can go elsewhere."""
        self.exchanges: dict[int, Exchange] = {}
        intake.sessions.add(self)
        if intake.models:
            send(frames.Models(intake.models))
        if intake.batch_room:
            send(frames.Batching(intake.batch_room))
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
        self.intake.closed = [session for session in (*self.intake.closed, self) if session.exchanges]
        for exchange in list(self.exchanges.values()):
            self.intake.cancel(exchange)


class Intake:
    def __init__(self, servable: Servable, loop: asyncio.AbstractEventLoop) -> None:
        self.servable, self.parcels, self.tally = servable, Parcels(), Tally()
        self.sessions: set[Session] = set()
        self.closed: list[Session] = []
        """The sessions that have ended before their exchanges."""
        self._aside: dict[Exchange, asyncio.Task[None]] = {}
        self.models: list[str] = []
        self.load = wire.private_counter()
        self.is_draining = False
        self.running = self.finished = self.capacity = self.batch_room = 0
        self._waiting: OrderedDict[Exchange, asyncio.TimerHandle] = OrderedDict()
        self._loop = loop

    @property
    def exchanges(self) -> list[Exchange]:
        """All that have not ended."""
        held = (exchange for session in (*self.sessions, *self.closed) for exchange in session.exchanges.values())
        return [*held, *self._aside]

    def set_capacity(self, capacity: int, batch_room: int) -> None:
        self.capacity = capacity
        if batch_room != self.batch_room:
            self.batch_room = batch_room
            self._broadcast(frames.Batching(batch_room))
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

    def set_aside(self, exchange: Exchange) -> None:
        """Give its place to another request, and let it run on."""
        if (task := exchange.task) is not None:
            self.release(exchange)
            self._aside[exchange] = task

    def release(self, exchange: Exchange) -> None:
        if exchange.task is None:
            del self._aside[exchange]
            return
        del exchange.session.exchanges[exchange.id]
        exchange.task = None
        self.running -= 1
        self.load[0] -= 1
        self.finished += 1
        outcome = "cancelled" if exchange.is_cancelled else "error" if exchange.has_failed else "ok"
        self.tally.add(outcome, exchange.arrived_at)
        if self._waiting:
            self._fill()

    def stop_admitting(self) -> None:
        self.is_draining = True
        self._broadcast(frames.Closing())
        for exchange in list(self._waiting):
            self._return(exchange)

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
