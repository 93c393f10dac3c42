"""The replica actor. Its methods run on the core's threads, and hand the work to the loop that runs the user's code."""

from __future__ import annotations

import asyncio
import math
import os
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Awaitable
from concurrent.futures import Future
from typing import Any

import msgspec

import skate
from skate.serve import _logs, _multiplex, context
from skate.serve._control.health import Pulse
from skate.serve._loops import first, logger, on_sigterm, run_on, spawn, start_loop
from skate.serve._metrics import ReplicaMetrics
from skate.serve._records import Address, Plan, Settings
from skate.serve._replica import links
from skate.serve._replica.exchange import describe
from skate.serve._replica.intake import Intake
from skate.serve._replica.servable import Servable
from skate.serve._routing import client, frames
from skate.serve._routing.links import LEASE_S

ACTOR_OPTIONS: dict[str, Any] = {"max_concurrency": 16, "concurrency_groups": {"collect": 128, "health": 1}}

_FAILED_CHECKS = 3
"""In a row, before the replica is unhealthy."""


class Replica:
    _intake: Intake

    def __init__(self, app: str, deployment: str, replica: str) -> None:
        context.this_replica = self._context = context.ReplicaContext(app, deployment, replica)
        self._loop = start_loop("skate-serve-replica")
        self._lock = threading.Lock()
        self._starting: Future[Address | str] | None = None
        self._draining: Future[None] | None = None
        self._address: Address | None = None
        self._settings = Settings()
        self._ends: dict[str, links.ActorEnd] = {}
        self._turns = 0
        self._failure: str | None = None
        on_sigterm(self._leave)

    def __repr__(self) -> str:
        return f"{self._context.app_name}/{self._context.deployment}"

    def start(self, definition: bytes, plan: Plan) -> Address | str:
        """Return its address, or the traceback of its constructor."""
        with self._lock:
            if self._starting is None:
                client.host_on(self._loop, plan.version)
                if plan.dependencies:
                    client.current()  # now, so that its first call does not need the controller
                self._starting = asyncio.run_coroutine_threadsafe(self._start(definition, plan), self._loop)
        return self._starting.result()

    def configure(self, settings: Settings) -> str | None:
        return run_on(self._loop, _failure_of(self._configure(settings)))

    def drain(self) -> None:
        with self._lock:
            self._draining = self._draining or asyncio.run_coroutine_threadsafe(self._drain(), self._loop)
        self._draining.result()

    @skate.method(concurrency_group="health")
    def pulse(self) -> Pulse:
        """A backlog may keep the loop from turning for long, so finished requests count as signs of life too."""
        self._loop.call_soon_threadsafe(self._turn)
        return Pulse(self._turns + self._intake.finished, self._failure)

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
        self._ends[link] = end = links.ActorEnd()
        self._loop.call_soon_threadsafe(end.attach, self._intake)
        return True

    def deliver(self, link: str, batch: bytes) -> None:
        if end := self._ends.get(link):
            self._loop.call_soon_threadsafe(end.deliver, frames.decode_downward(batch))

    @skate.method(concurrency_group="collect")
    def collect(self, link: str, wait: bool) -> bytes | None:
        return end.collect(wait) if (end := self._ends.get(link)) else None

    def close_link(self, link: str) -> None:
        if end := self._ends.pop(link, None):
            self._loop.call_soon_threadsafe(end.close)

    def deposit(self, token: bytes, refs: list[skate.ObjectRef[Any]]) -> None:
        self._loop.call_soon_threadsafe(self._intake.parcels.put, token, refs[0])

    @skate.method(concurrency_group="collect")
    def claim(self, token: bytes) -> Any:
        return skate.get(run_on(self._loop, self._intake.parcels.take(token)))

    async def _start(self, definition: bytes, plan: Plan) -> Address | str:
        threads = min(32, math.ceil(plan.actor_options.get("num_cpus", 1)) + 4)
        self._intake = intake = Intake(Servable(plan.name, threads))
        _multiplex.on_change = lambda models: self._loop.call_soon_threadsafe(intake.announce, models)
        _logs.configure(plan.settings.logging_config)
        failure = (
            await _failure_of(intake.servable.construct(definition))
            or await _failure_of(self._configure(plan.settings))
            or await self._check_health()
        )
        if failure:
            return failure
        folder = tempfile.mkdtemp(prefix="serve-", dir=skate.init(ignore_reinit_error=True)["session_dir"])
        await links.listen(intake, folder)
        spawn(self._keep_checking())
        spawn(self._expire_links())
        self._address = Address(self._context.replica_tag, skate.get_runtime_context().get_node_id(), folder)
        return self._address

    async def _configure(self, settings: Settings) -> None:
        self._settings, servable = settings, self._intake.servable
        _logs.configure(settings.logging_config)
        await servable.configure(settings.user_config)
        # A request that waits for a thread inside the pool could not be sent elsewhere.
        threads = servable.threads if servable.is_synchronous else settings.max_ongoing_requests
        self._intake.set_capacity(min(settings.max_ongoing_requests, threads))

    async def _check_health(self) -> str | None:
        timeout_s = self._settings.health_check_timeout_s
        stage, failure = await first(_failure_of(self._intake.servable.check_health()), asyncio.sleep(timeout_s))
        return f"check_health() took over {timeout_s:g} s." if stage else failure

    async def _keep_checking(self) -> None:
        failures = 0
        while failures < _FAILED_CHECKS:
            await asyncio.sleep(self._settings.health_check_period_s)
            failure = await self._check_health()
            failures = failures + 1 if failure else 0
        self._failure = failure

    async def _expire_links(self) -> None:
        while True:
            await asyncio.sleep(LEASE_S / 4)
            for link, end in list(self._ends.items()):
                if time.monotonic() - end.heard_at > LEASE_S:
                    self.close_link(link)

    def _turn(self) -> None:
        """A replica whose every thread is stuck in a request that nobody waits for is wedged, though its loop runs."""
        servable = self._intake.servable
        self._turns += servable.abandoned < min(servable.threads, self._intake.capacity)

    async def _drain(self) -> None:
        if self._address is not None:
            await self._intake.drain(self._settings.graceful_shutdown_timeout_s)
            shutil.rmtree(self._address.folder, ignore_errors=True)
            if failure := await _failure_of(self._intake.servable.close()):
                logger.error("The replica's clean-up failed:\n%s", failure)
        sys.stdout.flush()

    def _leave(self) -> None:
        self.drain()
        os._exit(0)


async def _failure_of(work: Awaitable[None]) -> str | None:
    try:
        await work
    except (Exception, SystemExit) as error:
        return describe(error)
    return None
