"""Sees one replica through its life, and tells the reconciler what happens. Every step can be repeated."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from collections.abc import Callable
from typing import Any

import skate
from skate.actor import ActorHandle
from skate.exceptions import RayError
from skate.serve import _grace
from skate.serve._control import directory
from skate.serve._control.health import Pulse, until_unwell, watch_loading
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
_ROLL_CALL_S = 3.0
"""Routers that wait for a leaving replica say so several times in this time."""


class Supervisor:
    def __init__(self, reconciler: Reconciler, app: App, replica: Replica, plan: Plan, wake: Callable[[], None]):
        self._reconciler, self._app, self._replica, self._plan, self._wake = reconciler, app, replica, plan, wake
        self._name = f"A replica of {plan.name!r} in the application {app.name!r}"
        self._stopping, self._hurrying, self._awaited = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._hurried_at = math.inf
        self.actor: ActorHandle[Any] | None = None
        if replica.phase is not Phase.STARTING:  # the controller has restarted
            self.actor = directory.find_actor(replica_name(app.name, plan, replica.id))
            if self.actor is None:
                reconciler.on_unhealthy(app, replica, f"{self._name} died while the controller was away.")
        if replica.phase is Phase.STOPPING:
            self.stop()
        elif replica.is_configuring:
            replica.release, replica.is_configuring = "", False
        if replica.is_hurried:
            self.hurry()
        spawn(self._supervise())

    def stop(self) -> None:
        self._stopping.set()

    def hurry(self) -> None:
        self._hurried_at = time.monotonic()
        self._hurrying.set()

    def on_awaited(self, only_streams: bool) -> None:
        if not only_streams or time.monotonic() - self._hurried_at < _grace.LONG_S:
            self._awaited.set()

    def configure(self, plan: Plan) -> None:
        self._plan = plan
        spawn(self._configure())

    async def _configure(self) -> None:
        failure = None
        try:
            if self.actor is not None:
                _, failure = await first(
                    self.actor.configure.remote(self._plan.settings), self._watch_loading(self.actor)
                )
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
            self._reconciler.on_failed(self._app, self._replica, f"{self._name} {why}", time.time())
            self._wake()
        if self.actor is not None:
            with contextlib.suppress(RayError):
                skate.kill(self.actor)
                await actor_death(self.actor)
        self._reconciler.on_ended(self._app, self._replica, f"{self._name} {why}", time.time())
        self._wake()

    async def _start(self) -> str | None:
        launcher = skate.get_actor(self._plan.launcher, NAMESPACE)
        # Its runtime environment may take for ever. The launch itself is not interrupted, or the actor could be lost.
        if (await first(self._stopping.wait(), launcher.__ray_ready__.remote()))[0] == 0:
            self.actor = directory.find_actor(replica_name(self._app.name, self._plan, self._replica.id))
            return "was stopped"
        actor, definition = await launcher.launch.remote(self._app.name, self._plan, self._replica.id)
        self.actor = actor
        if (await first(self._stopping.wait(), actor.__ray_ready__.remote()))[0] == 0:
            return "was stopped"
        self._reconciler.on_placed(self._replica, time.time())
        stage, outcome = await first(self._stopping.wait(), actor.start.remote(definition), self._watch_loading(actor))
        if stage == 0:
            return "was stopped"
        if isinstance(outcome, str):
            return f"could not start:\n{outcome}"
        self._reconciler.on_started(self._app, self._replica, outcome)
        self._wake()
        return None

    async def _watch_loading(self, actor: ActorHandle[Any]) -> None:
        await watch_loading(actor.work_s.remote, lambda: self._reconciler.on_work(self._replica, time.time()))

    async def _watch(self) -> str:
        if (actor := self.actor) is None:
            return "has died"
        unwell = until_unwell(actor.pulse.remote, self._health_limits)
        stage, why = await first(actor_death(actor), unwell, self._stopping.wait())
        if stage == 0:
            return f"has died: {why}"
        is_stuck, message = stage == 1 and why is None, ""
        if is_stuck:
            timeout_s = self._health_limits()[1]
            message = f"{self._name} is replaced: it got nothing done, and its health_check_timeout_s is {timeout_s:g}."
            logger.warning("%s It may finish the requests that clients still wait for.", message)
            self._reconciler.on_stuck(self._app, self._replica, message)
        elif stage == 1:
            logger.warning("%s is replaced, because its health check failed:\n%s", self._name, why)
            self._reconciler.on_failed(
                self._app, self._replica, f"{self._name} failed its health check:\n{why}", time.time()
            )
        self._wake()
        await asyncio.sleep(_NOTICE_S)
        stage, _ = await first(actor.drain.remote(), self._until_deserted(actor, is_stuck), self._until_limit(actor))
        if stage == 1 and is_stuck and not self._replica.is_configuring:
            self._reconciler.on_failed(self._app, self._replica, message, time.time())
        return "was stopped"

    async def _until_deserted(self, actor: ActorHandle[Any], is_stuck: bool) -> None:
        """Until it is stuck and nobody waits for it. Only the routers can tell that, since it reads nothing."""

        async def take_pulse() -> Pulse:
            pulse: Pulse = await actor.pulse.remote()
            return pulse._replace(failure=None)

        while True:
            if not is_stuck:
                await until_unwell(take_pulse, self._health_limits)
            self._awaited.clear()
            if (await first(self._awaited.wait(), asyncio.sleep(_ROLL_CALL_S)))[0] == 1:
                return
            is_stuck = False  # it may recover

    async def _until_limit(self, actor: ActorHandle[Any]) -> None:
        """Until the stated limit has passed. Without one this never returns, and tells the replica when to hurry."""
        if (timeout_s := self._plan.settings.graceful_shutdown_timeout_s) is not None:
            return await asyncio.sleep(timeout_s + _CLEANUP_S)
        await self._hurrying.wait()
        await actor.hurry.remote()
        await asyncio.Event().wait()

    def _health_limits(self) -> tuple[float, float]:
        return self._plan.settings.health_check_period_s, self._plan.settings.health_check_timeout_s
