"""Sees one replica through its life, and tells the reconciler what happens. Every step can be repeated."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import Any

import skate
from skate.actor import ActorHandle
from skate.exceptions import RayError
from skate.serve._control import directory
from skate.serve._control.health import until_unwell
from skate.serve._control.launcher import replica_name
from skate.serve._control.reconciler import Reconciler
from skate.serve._control.state import App, Phase, Replica
from skate.serve._loops import first, logger, spawn
from skate.serve._records import NAMESPACE, Plan
from skate.util import actor_death

_NOTICE_S = 0.1
"""Routers get this long to hear of a replica's successor, before it turns their requests away."""
_CLEANUP_S = 5.0
"""Beyond the wait for requests, for a lifespan's shutdown and `__del__`."""


class Supervisor:
    def __init__(self, reconciler: Reconciler, app: App, replica: Replica, plan: Plan, wake: Callable[[], None]):
        self._reconciler, self._app, self._replica, self._plan, self._wake = reconciler, app, replica, plan, wake
        self._name = f"A replica of {plan.name!r} in the application {app.name!r}"
        self._stopping = asyncio.Event()
        self.actor: ActorHandle[Any] | None = None
        if replica.phase is not Phase.STARTING:  # the controller has restarted
            self.actor = directory.find_actor(replica_name(app.name, plan, replica.id))
            if self.actor is None:
                reconciler.on_unhealthy(app, replica, f"{self._name} died while the controller was away.")
        if replica.phase is Phase.STOPPING:
            self.stop()
        elif replica.is_configuring:
            replica.release, replica.is_configuring = "", False
        spawn(self._supervise())

    def stop(self) -> None:
        self._stopping.set()

    def configure(self, plan: Plan) -> None:
        self._plan = plan
        spawn(self._configure())

    async def _configure(self) -> None:
        failure = None
        try:
            if self.actor is not None:
                failure = await self.actor.configure.remote(self._plan.settings)
        except RayError as error:
            failure = str(error)
        if failure is not None:
            failure = f"{self._name} could not be reconfigured:\n{failure}"
        self._reconciler.on_configured(self._app, self._replica, failure)
        if self._replica.phase is Phase.STOPPING:
            self.stop()
        self._wake()

    async def _supervise(self) -> None:
        try:
            why = await self._start() if self._replica.phase is Phase.STARTING else None
            why = why or await self._watch()
        except Exception as error:
            why = f"{'could not start' if self._replica.phase is Phase.STARTING else 'has died'}:\n{error}"
        if self._replica.phase is Phase.RUNNING:
            logger.warning("%s %s", self._name, why)
            self._reconciler.on_unhealthy(self._app, self._replica, f"{self._name} {why}")
            self._wake()
        if self.actor is not None:
            with contextlib.suppress(RayError):
                skate.kill(self.actor)
                await actor_death(self.actor)
        self._reconciler.on_ended(self._app, self._replica, f"{self._name} {why}", time.time())
        self._wake()

    async def _start(self) -> str | None:
        launcher = skate.get_actor(self._plan.launcher, NAMESPACE)
        actor, definition = await launcher.launch.remote(self._app.name, self._plan, self._replica.id)
        self.actor = actor
        if (await first(self._stopping.wait(), actor.__ray_ready__.remote()))[0] == 0:
            return "was stopped"
        self._reconciler.on_placed(self._replica, time.time())
        stage, outcome = await first(self._stopping.wait(), actor.start.remote(definition))
        if stage == 0:
            return "was stopped"
        if isinstance(outcome, str):
            return f"could not start:\n{outcome}"
        self._reconciler.on_started(self._app, self._replica, outcome)
        self._wake()
        return None

    async def _watch(self) -> str:
        if (actor := self.actor) is None:
            return "has died"
        unwell = until_unwell(actor.pulse.remote, self._health_limits)
        stage, why = await first(actor_death(actor), unwell, self._stopping.wait())
        if stage == 0:
            return f"has died: {why}"
        if stage == 1 and why is None:
            return f"is replaced: it got nothing done, and its health_check_timeout_s is {self._health_limits()[1]:g}."
        if stage == 1:
            logger.warning("%s is replaced, because its health check failed:\n%s", self._name, why)
            self._reconciler.on_unhealthy(self._app, self._replica, f"{self._name} failed its health check:\n{why}")
            self._wake()
        await asyncio.sleep(_NOTICE_S)
        timeout_s = self._plan.settings.graceful_shutdown_timeout_s
        await first(actor.drain.remote(), asyncio.sleep(timeout_s + _CLEANUP_S))
        return "was stopped"

    def _health_limits(self) -> tuple[float, float]:
        return self._plan.settings.health_check_period_s, self._plan.settings.health_check_timeout_s
