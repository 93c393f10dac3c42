"""Keeps a proxy running on each node that should have one."""

from __future__ import annotations

import asyncio
import contextlib
from typing import Any

import skate
from skate.actor import ActorHandle
from skate.exceptions import RayError
from skate.serve._control import directory
from skate.serve._control.health import until_unwell
from skate.serve._loops import first, logger, spawn
from skate.serve._records import Snapshot
from skate.serve.config import HTTPOptions, ProxyLocation
from skate.serve.schema import ProxyStatus
from skate.util import actor_death
from skate.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_HEALTH_LIMITS_S = (1.0, 30.0)
_RETRY_S = 1.0
_CATCH_UP_S = 5.0


class _Keeper:
    """The proxy of one node. It comes back on the port that it had."""

    def __init__(self, node_id: str, options: HTTPOptions, controller: ActorHandle[Any]) -> None:
        self._node_id, self._options, self._controller = node_id, options, controller
        self.actor: ActorHandle[Any] | None = None
        self.port = directory.load(f"port/{node_id}", int) or options.port
        self.status, self.failure = ProxyStatus.STARTING, ""
        self.was_tried = asyncio.Event()
        self.task = spawn(self._keep())

    async def _keep(self) -> None:
        from skate.serve._proxy.actor import Proxy

        place = NodeAffinitySchedulingStrategy(self._node_id, soft=False)
        options = {"num_cpus": 0, "max_concurrency": 8, "scheduling_strategy": place}
        while True:
            self.actor = actor = directory.start_actor(Proxy, f"proxy/{self._node_id}", self._controller, **options)
            try:
                await self._run(actor)
            except RayError as error:
                self._report(f"The HTTP proxy on the node {self._node_id} has died: {error}")
            skate.kill(actor)
            await actor_death(actor)
            if self.status is ProxyStatus.UNHEALTHY:
                await asyncio.sleep(_RETRY_S)
            else:
                self.status = ProxyStatus.STARTING

    async def _run(self, actor: ActorHandle[Any]) -> None:
        if isinstance(outcome := await actor.start.remote(self._options, self.port), str):
            return self._report(outcome)
        directory.save(f"port/{self._node_id}", outcome)
        self.port, self.status, self.failure = outcome, ProxyStatus.HEALTHY, ""
        self.was_tried.set()
        with contextlib.suppress(RayError):
            await first(actor_death(actor), _until_wedged(actor))
        logger.warning("The HTTP proxy on the node %s has died or stopped answering. It is replaced.", self._node_id)

    def _report(self, failure: str) -> None:
        if failure != self.failure:
            logger.warning("%s", failure)
        self.status, self.failure = ProxyStatus.UNHEALTHY, failure
        self.was_tried.set()


class Proxies:
    def __init__(self, options: HTTPOptions, controller: ActorHandle[Any]) -> None:
        self._options, self._controller = options, controller
        self._head = directory.head_node_id()
        self._keepers: dict[str, _Keeper] = {}
        self._addresses: dict[str, str] = {}
        self._is_closed = options.location is ProxyLocation.Disabled

    def follow(self, nodes: list[dict[str, Any]]) -> None:
        """`nodes` are the living ones."""
        if self._is_closed:
            return
        self._addresses = {node["NodeID"]: node["NodeManagerAddress"] for node in nodes}
        for node_id in self._keepers.keys() - self._addresses.keys():
            self._keepers.pop(node_id).task.cancel()
            directory.delete(f"port/{node_id}")
        machines = set()
        for node in sorted(nodes, key=lambda node: (node["NodeID"] != self._head, node["NodeID"] not in self._keepers)):
            node_id, machine = node["NodeID"], (node["NodeManagerHostname"], node["NodeManagerAddress"])
            is_wanted = node_id == self._head or self._options.location is ProxyLocation.EveryNode
            would_clash = self._options.port and machine in machines
            if is_wanted and not would_clash and node_id not in self._keepers:
                self._keepers[node_id] = _Keeper(node_id, self._options, self._controller)
            machines.add(machine)

    async def started(self) -> str:
        """Wait for the first attempts, and return why the head's proxy cannot listen, if it cannot."""
        if head := self._keepers.get(self._head):
            await head.was_tried.wait()
        await first(asyncio.sleep(_CATCH_UP_S), self._all_tried())
        return head.failure if head else ""

    async def catch_up(self, snapshot: Snapshot) -> None:
        """One that does not answer will ask for the table itself.

        One that counts as starting may be serving already, since a controller that has restarted knows no better.
        """
        actors = [keeper.actor for keeper in self._keepers.values() if keeper.status is not ProxyStatus.UNHEALTHY]
        refs = [actor.catch_up.remote(snapshot) for actor in actors if actor]
        await first(asyncio.gather(*refs, return_exceptions=True), asyncio.sleep(_CATCH_UP_S))

    async def close(self) -> None:
        """Stop listening, and finish the requests that have been accepted."""
        self._is_closed = True
        keepers, self._keepers = self._keepers.values(), {}
        for keeper in keepers:
            keeper.task.cancel()
        actors = [keeper.actor for keeper in keepers if keeper.actor]
        draining = [first(actor.drain.remote(), _until_wedged(actor)) for actor in actors]
        await asyncio.gather(*draining, return_exceptions=True)

    def statuses(self) -> dict[str, ProxyStatus]:
        return {node_id: keeper.status for node_id, keeper in self._keepers.items()}

    def urls(self) -> dict[str, str]:
        return {node_id: self._url(node_id, keeper.port) for node_id, keeper in self._keepers.items() if keeper.port}

    def _url(self, node_id: str, port: int) -> str:
        host = self._addresses[node_id] if self._options.host in ("0.0.0.0", "::") else self._options.host
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    async def _all_tried(self) -> None:
        for keeper in list(self._keepers.values()):
            await keeper.was_tried.wait()


async def _until_wedged(proxy: ActorHandle[Any]) -> None:
    await until_unwell(proxy.pulse.remote, lambda: _HEALTH_LIMITS_S)
