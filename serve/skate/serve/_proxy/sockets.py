"""The ASGI app that uvicorn runs for a WebSocket. It relays the messages to and from a replica."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from skate.serve._loops import first
from skate.serve._proxy.gateway import MODEL_HEADERS, Gateway, is_request_id
from skate.serve._proxy.request import CLIENT_LEFT, NO_ROUTE, describe_failure
from skate.serve._routing import frames
from skate.serve._routing.frames import PIECE_COST, Failure, Head, Piece
from skate.serve._routing.router import Request

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

_INTERNAL_ERROR = 1011
_READ_AHEAD = 2
_STATUSES = {"websocket.accept": 101, "websocket.close": 403}


class _Relay(Request):
    def __init__(self, frame: frames.Socket) -> None:
        super().__init__(frame)
        self.status = 0
        self._replies: asyncio.Queue[bytes | Exception | None] = asyncio.Queue()
        self._allowance = 0
        self._unsent: deque[bytes] = deque()
        self._has_room = asyncio.Event()
        self._is_gone = False
        """Whether the client has gone. What it sent is all in memory by then, so it is passed on without credit."""

    @property
    def is_stream(self) -> bool:
        return True

    def on_credit(self, size_bytes: int) -> None:
        self._allowance += size_bytes
        self._forward()

    def on_reply(self, frame: Head | Piece | Failure) -> None:
        self._replies.put_nowait(RuntimeError() if isinstance(frame, Failure) else frame.data or None)

    def fail(self, error: Exception) -> None:
        self._replies.put_nowait(error)

    def expire(self) -> None:
        """The timeout is for the handshake alone."""
        if not self.status:
            self.fail(TimeoutError())

    async def upward(self, receive: Receive) -> None:
        """It reads ahead while the handler is not listening, or it would never notice the client leave."""
        while True:
            message = await receive()
            self._unsent.append(msgspec.msgpack.encode(message))
            if message["type"] == "websocket.disconnect":
                return self._on_gone()
            self._forward()
            while len(self._unsent) > _READ_AHEAD:
                self._has_room.clear()
                await self._has_room.wait()

    async def downward(self, send: Send) -> None:
        is_open = False
        while isinstance(reply := await self._replies.get(), bytes):
            message = msgspec.msgpack.decode(reply)
            if message["type"] == "websocket.accept":
                message["headers"] = [*(message.get("headers") or ()), (b"x-request-id", self.frame.request_id)]
            self.status = self.status or _STATUSES.get(message["type"]) or message.get("status", 500)
            is_open = self.status == 101 and message["type"] != "websocket.close"
            try:
                await send(message)
            except OSError:  # `upward` goes on to the end of what the client had sent
                self._on_gone()
            else:
                self.acknowledge(len(reply) + PIECE_COST)
        with contextlib.suppress(OSError):
            if not self.status:
                self.status, text = describe_failure(reply or RuntimeError())
                await _deny(send, self.status, text)
            elif is_open:
                with contextlib.suppress(RuntimeError):  # the client has closed it
                    await send({"type": "websocket.close", "code": _INTERNAL_ERROR if reply else 1000})

    def _on_gone(self) -> None:
        self._is_gone = bool(self.status)
        self._forward()

    def _forward(self) -> None:
        while self._unsent and (self._allowance > 0 or self._is_gone):
            self._allowance -= self.send(self._unsent.popleft(), True)
        self._has_room.set()


async def relay(gateway: Gateway, scope: Message, receive: Receive, send: Send) -> None:
    began, root_path = time.monotonic(), gateway.options.root_path
    headers = {name.lower(): value for name, value in scope["headers"]}
    if not is_request_id(request_id := headers.get(b"x-request-id", b"")):
        request_id = gateway.new_request_id()
    path, status = scope["raw_path"], 404
    if (route := gateway.match(path)) is None:
        await _deny(send, status, NO_ROUTE)
    else:
        scope |= {"root_path": root_path + route.prefix, "path": root_path + scope["path"]}
        scope["raw_path"] = root_path.encode() + path
        model_id = (headers.get(MODEL_HEADERS[0]) or headers.get(MODEL_HEADERS[1], b"")).decode(errors="replace")
        request = _Relay(frames.Socket(0, 0, request_id, model_id, msgspec.msgpack.encode(scope)))
        gateway.client.submit(route.key, request)
        if timeout_s := gateway.options.request_timeout_s:
            gateway.loop.call_later(timeout_s, request.expire)
        try:
            await first(request.downward(send), request.upward(receive))
        finally:
            request.withdraw()
        status = request.status or CLIENT_LEFT
    gateway.record(route, status, began, (scope["client"] or "-")[0], "WEBSOCKET", path, request_id)


async def _deny(send: Send, status: int, text: str) -> None:
    headers = [(b"retry-after", b"1")] if status == 503 else []
    await send({"type": "websocket.http.response.start", "status": status, "headers": headers})
    await send({"type": "websocket.http.response.body", "body": text.encode()})
