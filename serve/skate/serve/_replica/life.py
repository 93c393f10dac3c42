"""A replica's life on its loop: starting, changing, checking its health and draining."""

from __future__ import annotations

import asyncio
import math
import shutil
import sys
import tempfile
from collections.abc import Awaitable

import skate
from skate.serve import _logs, _multiplex
from skate.serve._loops import first, logger, spawn
from skate.serve._records import Address, Plan, Settings
from skate.serve._replica import links
from skate.serve._replica.exchange import describe
from skate.serve._replica.intake import Intake
from skate.serve._replica.servable import Servable

_FAILED_CHECKS = 3
"""In a row, before the replica is unhealthy."""


class Life:
    """Other threads may read `intake`, `beats` and `failure`."""

    def __init__(self, replica: str, plan: Plan, loop: asyncio.AbstractEventLoop) -> None:
        self._replica, self._settings = replica, plan.settings
        self._servable = Servable(plan.name, threads=min(32, math.ceil(plan.actor_options.get("num_cpus", 1)) + 4))
        self.intake = Intake(self._servable, loop)
        self.failure: str | None = None
        self._folder: str | None = None
        self._turns = 0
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
        self._settings, servable = settings, self._servable
        _logs.configure(settings.logging_config)
        # A request that waits for a thread inside the pool could not be sent elsewhere.
        threads = servable.threads if servable.is_synchronous else settings.max_ongoing_requests
        self.intake.set_capacity(min(settings.max_ongoing_requests, threads))
        return await _failure_of(servable.configure(settings.user_config))

    async def drain(self) -> None:
        if self._folder is not None:
            self._checking.cancel()
            await self.intake.drain(self._settings.graceful_shutdown_timeout_s)
            shutil.rmtree(self._folder, ignore_errors=True)
            if failure := await _failure_of(self._servable.close()):
                logger.error("The replica's clean-up failed:\n%s", failure)
        sys.stdout.flush()

    async def _check_health(self) -> str | None:
        timeout_s = self._settings.health_check_timeout_s
        stage, failure = await first(_failure_of(self._servable.check_health()), asyncio.sleep(timeout_s))
        return f"check_health() took over {timeout_s:g} s." if stage else failure

    async def _keep_checking(self) -> None:
        failures = 0
        while failures < _FAILED_CHECKS:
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
