"""A replica's life on its loop: starting, changing, checking its health and draining."""

from __future__ import annotations

import asyncio
import math
import shutil
import sys
import tempfile
from collections.abc import Awaitable

import skate
from skate.serve import _batch_room, _grace, _logs, _multiplex
from skate.serve._control.health import FAILED_CHECKS
from skate.serve._loops import first, logger, spawn
from skate.serve._records import Address, Plan, Settings
from skate.serve._replica import links
from skate.serve._replica.departure import Departure
from skate.serve._replica.exchange import describe
from skate.serve._replica.intake import Intake
from skate.serve._replica.servable import Servable


class Life:
    """Other threads may read `intake`, `departure` and `beats`, and read or set `failure`."""

    def __init__(self, replica: str, plan: Plan, loop: asyncio.AbstractEventLoop) -> None:
        self._replica, self._settings = replica, plan.settings
        self._servable = Servable(plan.name, threads=min(32, math.ceil(plan.actor_options.get("num_cpus", 1)) + 4))
        self.intake = Intake(self._servable, loop)
        self.departure = Departure(self.intake)
        self.failure: str | None = None
        self._folder: str | None = None
        self._turns = self._batch_room = 0
        _batch_room.on_change = lambda room: loop.call_soon_threadsafe(self._on_batch_room, room)
        _multiplex.on_change = lambda models: loop.call_soon_threadsafe(self.intake.announce, models)

    @property
    def beats(self) -> int:
        """A backlog may keep the loop from turning for long, so finished requests count as signs of life too."""
        return self._turns + self.intake.finished

    def turn(self) -> None:
        """A replica whose every thread is stuck in a request that nobody waits for is wedged, though its loop runs."""
        self._turns += self._servable.abandoned < min(self._servable.threads, self.intake.capacity)

    async def start(self, definition: bytes) -> Address | str:
        _logs.configure(self._settings.logging_config)
        failure = await _failure_of(self._servable.construct(definition))
        if failure := failure or await self.configure(self._settings) or await self._check_health():
            return failure
        self._folder = tempfile.mkdtemp(prefix="serve-", dir=skate.init(ignore_reinit_error=True)["session_dir"])
        self._server = await links.listen(self.intake, self._folder)
        self._checking = spawn(self._keep_checking())
        return Address(self._replica, skate.get_runtime_context().get_node_id(), self._folder)

    async def configure(self, settings: Settings) -> str | None:
        self._settings = settings
        _logs.configure(settings.logging_config)
        self._resize()
        return await _failure_of(self._servable.configure(settings.user_config))

    async def drain(self) -> None:
        if self._folder is not None:
            self._checking.cancel()
            await self.departure.drain(timeout_s := self._settings.graceful_shutdown_timeout_s)
            shutil.rmtree(self._folder, ignore_errors=True)
            limit_s = max(timeout_s or 0, _grace.LONG_S)
            stage, failure = await first(_failure_of(self._servable.close()), asyncio.sleep(limit_s))
            if stage or failure:
                logger.error("The replica's clean-up failed:\n%s", failure or f"It took over {limit_s:g} s.")
        sys.stdout.flush()

    def _on_batch_room(self, room: int) -> None:
        self._batch_room = room
        if self._servable.object is not None:
            self._resize()

    def _resize(self) -> None:
        servable = self._servable
        # A request that waits for a thread inside the pool could not be sent elsewhere.
        if servable.is_synchronous:
            self.intake.set_capacity(min(self._settings.capacity(), servable.threads), 0)
        else:
            self.intake.set_capacity(self._settings.capacity(self._batch_room), self._batch_room)

    async def _check_health(self) -> str | None:
        timeout_s = self._settings.health_check_timeout_s
        stage, failure = await first(_failure_of(self._servable.check_health()), asyncio.sleep(timeout_s))
        return f"check_health() took over {timeout_s:g} s." if stage else failure

    async def _keep_checking(self) -> None:
        failures = 0
        while failures < FAILED_CHECKS:
            await asyncio.sleep(self._settings.health_check_period_s)
            failure = await self._check_health()
            failures = failures + 1 if failure else 0
        self.failure = failure


async def _failure_of(work: Awaitable[None]) -> str | None:
    try:
        await work
    except (Exception, SystemExit) as error:
        return describe(error)
    return None
