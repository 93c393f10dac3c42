"""The replica actor. Its methods run on the core's threads, and hand the work to the loop that runs the user's code.

None may be `async def`, or the core would run them all on one loop, where they would block each other.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import threading
import time
from concurrent.futures import Future
from typing import Any

import msgspec

import skate
from skate.serve import context
from skate.serve._control.health import Pulse
from skate.serve._loops import on_sigterm, run_on, start_loop
from skate.serve._metrics import ReplicaMetrics
from skate.serve._records import Address, Plan, Settings
from skate.serve._replica.life import Life
from skate.serve._replica.links import ActorEnd
from skate.serve._routing import client, frames
from skate.serve._routing.links import LEASE_S

ACTOR_OPTIONS: dict[str, Any] = {"max_concurrency": 16, "concurrency_groups": {"collect": 128, "health": 1}}

_LONGEST_PULSE_S = 2.0
"""A longer gap between pulses is a pause of this process, in which no router could be heard."""


class Replica:
    def __init__(self, app: str, plan: Plan, replica: str) -> None:
        context.this_replica = self._context = context.ReplicaContext(app, plan.name, replica)
        self._loop = start_loop("skate-serve-replica")
        self._life = Life(replica, plan, self._loop)
        self._intake = self._life.intake
        self._lock = threading.Lock()
        self._starting: Future[Address | str] | None = None
        self._draining: Future[None] | None = None
        self._ends: dict[str, ActorEnd] = {}
        self._pulsed_at = time.monotonic()
        client.host_on(self._loop, plan.version)
        if plan.dependencies:
            client.current()  # now, so that its first call does not need the controller
        on_sigterm(self._leave)

    def __repr__(self) -> str:
        return f"{self._context.app_name}/{self._context.deployment}"

    def start(self, definition: bytes) -> Address | str:
        """Return its address, or the traceback of its constructor."""
        with self._lock:
            if self._starting is None:
                self._starting = asyncio.run_coroutine_threadsafe(self._life.start(definition), self._loop)
        return self._starting.result()

    def configure(self, settings: Settings) -> str | None:
        return run_on(self._loop, self._life.configure(settings))

    def drain(self) -> None:
        with self._lock:
            self._draining = self._draining or asyncio.run_coroutine_threadsafe(self._life.drain(), self._loop)
        self._draining.result()

    def hurry(self) -> None:
        self._life.departure.hurry()

    @skate.method(concurrency_group="health")
    def pulse(self) -> Pulse:
        self._loop.call_soon_threadsafe(self._life.turn)
        before, self._pulsed_at = self._pulsed_at, time.monotonic()
        for link, end in list(self._ends.items()):
            end.silent_s += min(self._pulsed_at - before, _LONGEST_PULSE_S)
            if end.silent_s > LEASE_S:
                self.close_link(link)
        return Pulse(self._life.beats, self._life.failure, time.process_time())

    @skate.method(concurrency_group="health")
    def work_s(self) -> float:
        """The CPU time of this process and of those that it has started, any of which may be loading the model."""
        import psutil

        total_s, own = 0.0, psutil.Process()
        for process in (own, *own.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                total_s += sum(process.cpu_times()[:4])  # its own, and that of its children that have ended
        return total_s

    @skate.method(concurrency_group="health")
    def metrics(self) -> ReplicaMetrics:
        routers = list(handles.routers.values()) if (handles := client.existing()) else []
        own, intake = self._context, self._intake
        tally = msgspec.structs.replace(intake.tally, outcomes=dict(intake.tally.outcomes))
        queued = {router.key: len(router.queue) for router in routers}
        return ReplicaMetrics((own.app_name, own.deployment), own.replica_tag, tally, intake.load[0], queued)

    def open_link(self, link: str) -> bool:
        if self._draining is not None:
            return False
        end = ActorEnd()
        self._loop.call_soon_threadsafe(end.attach, self._intake)
        self._ends[link] = end
        return True

    def deliver(self, link: str, batch: bytes) -> bool:
        """Return whether the link is still open."""
        if end := self._ends.get(link):
            self._loop.call_soon_threadsafe(end.deliver, frames.decode_downward(batch))
        return end is not None

    @skate.method(concurrency_group="collect")
    def collect(self, link: str, wait: bool) -> bytes | None:
        return end.collect(wait) if (end := self._ends.get(link)) else None

    def recall(self, link: str) -> int | None:
        return end.recall() if (end := self._ends.get(link)) else None

    def close_link(self, link: str) -> None:
        if end := self._ends.pop(link, None):
            self._loop.call_soon_threadsafe(end.close)

    def deposit(self, token: bytes, refs: list[skate.ObjectRef[Any]]) -> None:
        self._loop.call_soon_threadsafe(self._intake.parcels.put, token, refs[0])

    @skate.method(concurrency_group="collect")
    def claim(self, token: bytes) -> tuple[Any, None]:
        """Return the value, and a receipt that can be awaited without loading it."""
        return skate.get(run_on(self._loop, self._intake.parcels.claim(token))), None

    def settle(self, token: bytes) -> None:
        self._loop.call_soon_threadsafe(self._intake.parcels.drop, token)

    def _leave(self) -> None:
        self._life.failure = "It got SIGTERM."  # so that it is replaced while it drains
        self.hurry()
        self.drain()
        os._exit(0)
