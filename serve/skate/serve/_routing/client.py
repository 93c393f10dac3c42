"""A process's view of Serve: the latest table, and a router for each deployment that the process calls."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import threading
import uuid
from collections.abc import Callable
from typing import Any

import skate
from skate.actor import ActorHandle
from skate.exceptions import RayActorError, RayError
from skate.serve._control import directory
from skate.serve._loops import spawn, start_loop
from skate.serve._records import Key, Snapshot, Table, Target
from skate.serve._routing.router import Request, Router

_RETRY_S = 0.2
_IDLE_LOAD = 0.001
"""Reported when requests came and went between two samples, so that their deployment is not scaled to zero."""


class Client:
    """Other threads may only construct it, read `is_closed` and call `soon`."""

    def __init__(
        self, controller: ActorHandle[Any], loop: asyncio.AbstractEventLoop, viewer: str = "", queue_limit: int = -1
    ) -> None:
        self.controller, self.loop, self._viewer, self._queue_limit = controller, loop, viewer, queue_limit
        self.node_id = skate.get_runtime_context().get_node_id()
        self.snapshot = Snapshot(0, Table(), {})
        self.routers: dict[Key, Router] = {}
        self.on_update: Callable[[], None] = lambda: None
        self.is_closed = False
        self._id = uuid.uuid4().hex
        self._reporting: set[Router] = set()
        self.soon(lambda: spawn(self._follow()))

    def soon(self, action: Callable[..., object], *args: Any) -> None:
        if asyncio._get_running_loop() is self.loop:
            action(*args)
        else:
            self.loop.call_soon_threadsafe(action, *args)

    def submit(self, key: Key, request: Request) -> None:
        router = self.routers.get(key) or self.open_router(key)
        router.submit(request)
        if router not in self._reporting and router.target and router.target.settings.autoscaling_config:
            self._start_reporting(router)

    def open_router(self, key: Key) -> Router:
        router = Router(key, self.node_id, self._queue_limit, self._report_waiting)
        if self.is_closed:
            router.close()
            return router
        self.routers[key] = router
        if target := self._target(key):
            router.aim(target, self.snapshot.actors)
        else:
            spawn(self._confirm(router))
        return router

    def update(self, snapshot: Snapshot) -> None:
        if snapshot.is_last:
            self.close()
        if self.is_closed or snapshot.serial <= self.snapshot.serial:
            return
        self.snapshot = snapshot
        self.on_update()  # first, since a request whose deployment has gone looks up its route again
        for router in list(self.routers.values()):
            if target := self._target(router.key):
                router.aim(target, snapshot.actors)
                if target.settings.autoscaling_config and router not in self._reporting:
                    self._start_reporting(router)
            elif router.target is not None:
                self.routers.pop(router.key).close()

    def close(self) -> None:
        self.is_closed = True
        while self.routers:
            self.routers.popitem()[1].close()

    def _target(self, key: Key) -> Target | None:
        table = self.snapshot.table
        return table.views.get(self._viewer, {}).get(key) or table.targets.get(key)

    async def _confirm(self, router: Router) -> None:
        """A deployment that is not in the table may be newer than it."""
        while router.target is None and self.routers.get(router.key) is router:
            try:
                self.update(await self.controller.listen.remote(0))
            except RayError:
                await asyncio.sleep(_RETRY_S)
                continue
            if router.target is None and self.routers.get(router.key) is router:
                self.routers.pop(router.key).close()

    async def _follow(self) -> None:
        try:
            while not self.is_closed:
                try:
                    self.update(await self.controller.listen.remote(self.snapshot.serial))
                except RayActorError:
                    await asyncio.sleep(_RETRY_S)
                    if self.is_closed or (controller := directory.find()) is None:
                        return
                    self.controller = controller
        except RayError:
            pass  # this process has left the cluster
        finally:
            self.close()

    def _report_waiting(self, replica: str, only_streams: bool) -> None:
        if not self.is_closed:
            with contextlib.suppress(RayError):
                self.controller.report_waiting.remote(replica, only_streams)

    def _start_reporting(self, router: Router) -> None:
        self._reporting.add(router)
        spawn(self._report(router))

    async def _report(self, router: Router) -> None:
        """Tell the controller of the router's load, until it has been idle for a whole interval."""
        while router.target and (config := router.target.settings.autoscaling_config):
            load = len(router.queue) + router.ongoing or router.was_used * _IDLE_LOAD
            router.was_used = False
            with contextlib.suppress(RayError):
                await self.controller.report_load.remote(self._id, router.key, load)
            if not load and not router.was_used:
                break
            await asyncio.sleep(config.metrics_interval_s if load else 0)
        self._reporting.discard(router)


class _Process:
    """Where this process's handles do their work."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.loop: asyncio.AbstractEventLoop | None = None
        self.viewer = ""
        self.client: Client | None = None


@functools.cache
def _process(pid: int) -> _Process:
    """By process id, because a forked child has none of its parent's threads."""
    return _Process()


def host_on(loop: asyncio.AbstractEventLoop, version: str) -> None:
    """A replica's handles share its loop, and call the deployments of its own release."""
    process = _process(os.getpid())
    process.loop, process.viewer = loop, version


def existing() -> Client | None:
    client = _process(os.getpid()).client
    return None if client is None or client.is_closed else client


def current() -> Client:
    return existing() or connect(directory.require())


def connect(controller: ActorHandle[Any]) -> Client:
    process = _process(os.getpid())
    with process.lock:
        if (client := existing()) is None or client.controller != controller:
            process.loop = process.loop or start_loop("skate-serve")
            client = process.client = Client(controller, process.loop, process.viewer)
        return client


def disconnect() -> None:
    if client := existing():
        client.is_closed = True
        client.soon(client.close)
