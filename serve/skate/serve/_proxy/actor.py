"""The proxy actor. It runs uvicorn on a loop of its own, and holds nothing that the controller cannot give again."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import functools
import os
import resource
import socket
import time
from typing import Any

from skate.actor import ActorHandle
from skate.serve import _grace
from skate.serve._control import directory
from skate.serve._control.health import Pulse
from skate.serve._loops import first, on_sigterm, run_on, spawn, start_loop
from skate.serve._proxy import sockets
from skate.serve._proxy.connection import Connection
from skate.serve._proxy.gateway import Gateway
from skate.serve._proxy.server import Server
from skate.serve._records import Snapshot
from skate.serve._routing.client import Client
from skate.serve.config import HTTPOptions
from skate.serve.exceptions import RayServeException
from skate.serve.schema import LoggingConfig

_QUEUE_LIMIT = 1000
"""For a deployment that sets no `max_queued_requests`."""
_TICK_S = 0.25
_BACKLOG = 4096
_MESSAGE_BYTES = 2**24


class Proxy:
    """No method may be `async def`, or the constructor would not run on the main thread, where signals arrive."""

    def __init__(self, controller: ActorHandle[Any]) -> None:
        self._loop = start_loop("skate-serve-proxy")
        self._server = _Service(Client(controller, self._loop, queue_limit=_QUEUE_LIMIT))
        on_sigterm(self._leave)
        with contextlib.suppress(ValueError):  # macOS refuses its own "unlimited"
            most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    def start(self, options: HTTPOptions, port: int) -> int | str:
        """Return the port that it listens on, or why it cannot."""
        return run_on(self._loop, self._server.start(options, port))

    def catch_up(self, snapshot: Snapshot) -> None:
        run_on(self._loop, self._server.catch_up(snapshot))

    def pulse(self) -> Pulse:
        return Pulse(self._server.ticks)

    def drain(self) -> None:
        run_on(self._loop, self._server.drain())

    def _leave(self) -> None:
        self.drain()
        os._exit(0)


class _Service:
    _gateway: Gateway

    def __init__(self, client: Client) -> None:
        self._client = client
        self._server: Server | None = None
        self._port = self.ticks = 0

    async def start(self, options: HTTPOptions, port: int) -> int | str:
        # Without the routes it would answer 404. Meanwhile a refused connection tells a client to try again.
        self._client.update(await self._client.controller.listen.remote(0))
        if self._server is not None:  # the controller has restarted
            return self._port
        try:
            family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
            listener = socket.create_server((options.host, port), family=family, backlog=_BACKLOG)
        except OSError as error:
            return _explain(error, options.host, port)
        instance = directory.instance()
        self._gateway = gateway = Gateway(self._client, options, instance.logging if instance else LoggingConfig())
        self._port = int(listener.getsockname()[1])
        try:
            self._server = server = Server(
                functools.partial(sockets.relay, gateway),
                functools.partial(Connection, gateway),
                interface="asgi3",
                lifespan="off",
                log_config=None,
                log_level="warning",
                server_header=False,
                backlog=_BACKLOG,
                forwarded_allow_ips=options.forwarded_allow_ips,
                ws_max_size=min(_MESSAGE_BYTES, options.max_body_bytes),
            )
            await server.start(listener)
        except RayServeException as error:
            return str(error)
        spawn(self._tick(server))
        return self._port

    async def catch_up(self, snapshot: Snapshot) -> None:
        self._client.update(snapshot)

    async def _tick(self, server: Server) -> None:
        while True:
            await asyncio.sleep(_TICK_S)
            self.ticks += 1
            self._gateway.tick()
            now = time.monotonic()
            for connection in _http_connections(server):
                connection.check_time(now)

    async def drain(self) -> None:
        if (server := self._server) is not None:
            self._gateway.is_draining = True
            server.stop()
            await first(asyncio.shield(server.serving), self._until_limit(server))
            self._gateway.flush_log()

    async def _until_limit(self, server: Server) -> None:
        """Without a stated limit, only what might never end is given up: streams, and a queue that does not move."""
        limits = [one.settings.graceful_shutdown_timeout_s for one in self._client.snapshot.table.targets.values()]
        await asyncio.sleep(max((_grace.LONG_S if limit is None else limit for limit in limits), default=1))
        while None in limits and any(connection.awaits_replica for connection in _http_connections(server)):
            await asyncio.sleep(_TICK_S)


def _http_connections(server: Server) -> list[Connection]:
    return [connection for connection in server.connections if isinstance(connection, Connection)]


def _explain(error: OSError, host: str, port: int) -> str:
    if error.errno == errno.EADDRINUSE:
        problem = "another program has that port. Stop it, or choose another port"
    else:
        problem = f"{str(error.strerror).partition(' (')[0]}. Choose another host or port"
    return f'Serve cannot listen on {host}:{port}: {problem}, as in serve.start(http_options={{"port": 0}}) or --port.'
