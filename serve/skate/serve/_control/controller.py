"""The actor around the reconciler. It stores each decision before acting on it, and is on no request's path."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import Any

import msgspec

import skate
from skate.serve._control import directory, reports
from skate.serve._control.proxies import Proxies
from skate.serve._control.reconciler import Configure, Hurry, Launch, Reconciler
from skate.serve._control.resources import Capacity
from skate.serve._control.state import App
from skate.serve._control.supervisor import Supervisor
from skate.serve._loops import first, logger, spawn
from skate.serve._records import NAMESPACE, Key, Release, Snapshot, Table
from skate.serve.exceptions import RayServeException
from skate.serve.schema import ServeStatus
from skate.util import list_named_actors

_TICK_S = 0.1
_TICKS_PER_SURVEY = 10
_LISTEN_S = 30.0
_CLOSING = "closing"


class Controller:
    def __init__(self) -> None:
        self._actor = skate.get_runtime_context().current_actor
        self._closing: asyncio.Task[None] | None = None
        self._stored: dict[str, bytes] = {}
        self._supervisors: dict[str, Supervisor] = {}
        self._launchers: set[str] = set()
        self._snapshot = Snapshot(0, Table(), {})
        self._nodes: list[dict[str, Any]] = []
        self._needs_step, self._stepped, self._published = asyncio.Event(), asyncio.Event(), asyncio.Event()
        if (instance := directory.instance()) is None:
            raise RayServeException("Serve has been shut down.")
        self._proxies = Proxies(instance.http, self._actor)
        apps = filter(None, (directory.load(key, App) for key in directory.stored("app/")))
        self._reconciler = Reconciler({app.name: app for app in apps})
        for app in self._reconciler.apps.values():
            self._stored[app.name] = b""
            for replica in app.replicas.values():
                plan = app.plans[replica.version]
                self._supervisors[replica.id] = Supervisor(self._reconciler, app, replica, plan, self._needs_step.set)
        self._survey()
        self._step()
        spawn(self._run())
        spawn(self._tick())
        if directory.load(_CLOSING, bool):
            self._closing = spawn(self._close())

    async def started(self) -> str:
        """Return why the head's proxy cannot listen, if it cannot."""
        return await self._proxies.started()

    async def deploy(self, release: Release) -> str | None:
        """Return why the release is refused, if it is."""
        self._launchers |= {plan.launcher for plan in release.plans.values()}
        self._survey()
        # A cluster without a port is private to one program, so no node will ever join it.
        limit = None if ":" in skate.get_runtime_context().gcs_address else skate.cluster_resources()
        try:
            if self._closing is not None:
                raise RayServeException("Serve is shutting down. Deploy once it has.")
            self._reconciler.deploy(release, limit)
        except RayServeException as error:
            return str(error)
        finally:
            self._step()
        return None

    async def outcome(self, name: str, release: str) -> tuple[Snapshot, str] | str:
        """Wait until the release has the traffic and return what it changed, or return why it never will."""
        apps = self._reconciler.apps
        await self._until(lambda: not (app := apps.get(name)) or not app.staged or app.staged.id != release)
        app = apps.get(name)
        if app and app.failed and app.failed[0].id == release:
            return app.failed[1]
        if app and (live := app.live) and live.id == release:
            await self._proxies.catch_up(self._snapshot)
            return self._snapshot, live.summary
        return "The application was deleted or deployed again meanwhile."

    async def delete(self, name: str, wait: bool) -> Snapshot:
        apps = self._reconciler.apps
        self._reconciler.delete(name)
        self._step()
        await self._proxies.catch_up(self._snapshot)
        if wait:
            await self._until(lambda: name not in apps or bool(apps[name].releases or apps[name].failed))
        return self._snapshot

    async def listen(self, serial: int) -> Snapshot:
        """Return the table once it is newer than `serial`, or after a while, in case the caller has gone."""
        if serial >= self._snapshot.serial:
            await first(self._published.wait(), asyncio.sleep(_LISTEN_S))
        return self._snapshot

    async def report_load(self, router: str, key: Key, load: float) -> None:
        self._reconciler.on_load(key, router, load, time.time())

    async def report_waiting(self, replica: str, only_streams: bool) -> None:
        """A router still has requests at a replica that is leaving."""
        if supervisor := self._supervisors.get(replica):
            supervisor.on_awaited(only_streams)

    async def status(self) -> ServeStatus:
        applications = {name: reports.overview(app) for name, app in self._reconciler.apps.items()}
        return ServeStatus(proxies=self._proxies.statuses(), urls=self._proxies.urls(), applications=applications)

    async def releases(self) -> dict[str, Release]:
        """The latest of each application that is not being deleted."""
        apps = [app for app in self._reconciler.apps.values() if app.releases or app.failed]
        return {app.name: app.releases[-1] if app.releases or not app.failed else app.failed[0] for app in apps}

    async def shutdown(self) -> None:
        directory.save(_CLOSING, True)
        self._closing = self._closing or spawn(self._close())
        await asyncio.shield(self._closing)

    async def _close(self) -> None:
        apps = self._reconciler.apps
        await self._proxies.close()
        for name in apps:
            self._reconciler.delete(name)
        await self._until(lambda: not apps)
        for entry in list_named_actors(all_namespaces=True):
            if entry["namespace"] == NAMESPACE and entry["name"].startswith(("proxy/", "launcher/")):
                _kill(entry["name"])
        for key in directory.stored():
            directory.delete(key)
        self._publish(Table(), is_last=True)
        asyncio.get_running_loop().call_later(1, skate.kill, self._actor)  # in case its caller has died

    async def _until(self, condition: Callable[[], bool]) -> None:
        self._needs_step.set()
        while not condition():
            await self._stepped.wait()

    async def _run(self) -> None:
        while await self._needs_step.wait():
            self._needs_step.clear()
            try:
                self._step()
            except Exception:  # such as a full key-value store. The next tick tries again.
                logger.exception("Serve's controller could not act.")

    async def _tick(self) -> None:
        while True:
            for _ in range(_TICKS_PER_SURVEY):
                await asyncio.sleep(_TICK_S)
                self._reconciler.autoscale(time.time())
                if any(app.staged or app.scales or app.troubles for app in self._reconciler.apps.values()):
                    self._needs_step.set()
            with contextlib.suppress(skate.exceptions.RayError):
                self._survey()
            self._needs_step.set()

    def _survey(self) -> None:
        self._nodes = [node for node in skate.nodes() if node["Alive"]]
        self._proxies.follow(self._nodes)

    def _step(self) -> None:
        apps = self._reconciler.apps
        free = (
            skate.available_resources()
            if any(plan.needs for app in apps.values() for plan in app.plans.values())
            else {}
        )
        actions = self._reconciler.step(Capacity(free, [node["Resources"] for node in self._nodes]), time.time())
        for action in actions:  # none begins before this method returns
            if isinstance(action, Launch):
                supervisor = Supervisor(self._reconciler, action.app, action.replica, action.plan, self._needs_step.set)
                self._supervisors[action.replica.id] = supervisor
            elif isinstance(action, Configure):
                self._supervisors[action.replica.id].configure(action.plan)
            elif isinstance(action, Hurry):
                self._supervisors[action.replica.id].hurry()
            else:
                self._supervisors[action.replica.id].stop()
        self._supervisors = {id: self._supervisors[id] for app in apps.values() for id in app.replicas}
        self._store()
        if (table := reports.routing_table(apps.values())) != self._snapshot.table or not self._snapshot.serial:
            self._publish(table)
        launchers = {name for app in apps.values() for name in app.launchers}
        for name in self._launchers - launchers:
            _kill(name)
        self._launchers = launchers
        self._stepped.set()
        self._stepped = asyncio.Event()

    def _store(self) -> None:
        apps = self._reconciler.apps
        for name in self._stored.keys() - apps.keys():
            directory.delete(f"app/{name}")
            del self._stored[name]
        for name, app in apps.items():
            if (encoded := msgspec.msgpack.encode(app)) != self._stored.get(name):
                directory.save(f"app/{name}", msgspec.Raw(encoded))
                self._stored[name] = encoded

    def _publish(self, table: Table, is_last: bool = False) -> None:
        if not self._snapshot.is_last:
            actors = {id: supervisor.actor for id, supervisor in self._supervisors.items() if supervisor.actor}
            # The clock keeps serials rising across restarts.
            self._snapshot = Snapshot(max(self._snapshot.serial + 1, time.time_ns()), table, actors, is_last)
            self._published.set()
            self._published = asyncio.Event()


def _kill(name: str) -> None:
    if actor := directory.find_actor(name):
        skate.kill(actor)
