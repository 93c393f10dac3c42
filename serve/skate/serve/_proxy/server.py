"""uvicorn, and all that Serve relies on of what it does not document. That is checked before any client comes."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Callable
from typing import Any

import uvicorn

from skate.serve._internals import unknown_internals
from skate.serve._loops import spawn
from skate.serve.exceptions import RayServeException

_POLL_S = 0.001


class Server:
    """`connect` makes the protocol of each connection. `app` gets only the WebSockets that those hand over."""

    serving: asyncio.Task[None]

    def __init__(self, app: Callable[..., Any], connect: Callable[[Server], asyncio.Protocol], **options: Any) -> None:
        protocol: Any = lambda *_, **__: connect(self)  # noqa: E731
        self._config = uvicorn.Config(app, http=protocol, **options)
        self._uvicorn = uvicorn.Server(self._config)
        name = "Server.started, should_exit and server_state.connections"
        try:
            self._has_started()
            self._uvicorn.should_exit |= False
            self.connections: set[Any] = self._uvicorn.server_state.connections
            """uvicorn tells each of these to shut down, and waits until none is left."""
            name = "Config.ws_protocol_class"
            self._config.load()
            self.new_websocket()
        except (AttributeError, ImportError, TypeError) as error:
            raise RayServeException(f"{unknown_internals('uvicorn', name)} The error was {error!r}.") from error

    async def start(self, listener: socket.socket) -> None:
        self.serving = spawn(self._uvicorn.serve([listener]))
        while not self._has_started():
            if self.serving.done():
                raise RayServeException(f"uvicorn {uvicorn.__version__} did not start: {self.serving.exception()!r}")
            await asyncio.sleep(_POLL_S)

    def stop(self) -> None:
        self._uvicorn.should_exit = True

    def new_websocket(self) -> asyncio.Protocol:
        make: Any = self._config.ws_protocol_class
        protocol: asyncio.Protocol = make(config=self._config, server_state=self._uvicorn.server_state, app_state={})
        return protocol

    def _has_started(self) -> bool:
        return self._uvicorn.started
