"""HTTP requests, as ASGI presents them."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator, Awaitable, Callable, MutableMapping
from typing import Any
from urllib.parse import unquote

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from skate.serve._replica import replies
from skate.serve._replica.exchange import Exchange
from skate.serve._replica.servable import is_generator
from skate.serve._routing import frames
from skate.serve._routing.frames import WINDOW_BYTES, Head, Piece

Message = MutableMapping[str, Any]

# Starlette then leaves it to the server to notice a disconnect, which is done by cancelling the request.
_ASGI = {"version": "3.0", "spec_version": "2.4"}
_NO_BODY = (204, 304)


class HttpExchange(Exchange):
    opening: frames.Http
    _has_more = True
    _is_fresh = True
    _status = 0
    _head: replies.Headers | None = None
    """Kept until there is a body to send with it, or the loop turns."""
    _owed_bytes: int | None = None

    @property
    def is_stream(self) -> bool:
        return bool(self._status)

    async def serve(self) -> None:
        servable, opening = self.servable, self.opening
        scope = self._scope()
        if opening.forwarders:
            await _forwarding(opening.forwarders)(scope, None, None)
        if servable.app is not None:
            await servable.app(scope, self.receive, self.send)
        else:
            method = servable.method("__call__")
            args = (Request(scope, self.receive, self.send),) if method.takes_arguments else ()
            result = await servable.call(method, args, {})
            if type(result) is not str and isinstance(result, Response):
                await result(scope, self.receive, self.send)
            elif type(result) is not str and is_generator(result):
                async with contextlib.aclosing(self._chunks(result)) as chunks:
                    await StreamingResponse(chunks, media_type="text/plain")(scope, self.receive, self.send)
            else:
                content_type, body = replies.render(result)
                if len(body) > WINDOW_BYTES:
                    media_type = content_type.partition(b" ")[2].strip().decode()
                    await Response(body, media_type=media_type)(scope, self.receive, self.send)
                else:
                    self._reply(200, content_type, body)
        if not self.is_answered:
            raise RuntimeError("The app returned without finishing its reply.")

    def report(self, error: BaseException) -> None:
        if isinstance(error, replies.UNAVAILABLE) and not self._status:
            self._reply(503, replies.TEXT + b"retry-after: 1\r\n", b"Service Unavailable")
        else:
            self._head = None
            super().report(error)

    async def receive(self) -> Message:
        if self._is_fresh:
            self._is_fresh, self._has_more = False, self.opening.more
            if self.opening.body or not self._has_more:
                return {"type": "http.request", "body": self.opening.body, "more_body": self._has_more}
        if self._has_more and (piece := await self.next_piece()) is not None:
            self._has_more = piece.more
            return {"type": "http.request", "body": piece.data, "more_body": piece.more}
        while not (self.is_answered or self.is_cancelled):
            await self.change()
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        kind = message["type"]
        if self.is_cancelled:
            raise ConnectionResetError("The client has gone.")
        if kind == "http.response.body" and self._status and not self.is_answered:
            await self._send_body(bytes(message.get("body", b"")), message.get("more_body", False))
        elif kind == "http.response.start" and not self._status:
            if not 200 <= message["status"] <= 599:
                raise ValueError(f"A reply's status must be from 200 to 599, not {message['status']}.")
            self._head = head = replies.Headers(message.get("headers", ()), self.opening.request_id)
            self._status = int(message["status"])
            if self.opening.method != "HEAD" and self._status not in _NO_BODY:
                self._owed_bytes = head.length
            if head.length is None:  # the first event of a stream may be long in coming
                asyncio.get_running_loop().call_soon(self._send_head)
        else:
            raise RuntimeError(f"The ASGI message {kind!r} is out of turn.")

    async def _send_body(self, body: bytes, more: bool) -> None:
        if self._owed_bytes is not None:
            self._owed_bytes -= len(body)
            if self._owed_bytes < 0 or (self._owed_bytes and not more):
                raise RuntimeError("The length of the reply's body is not its Content-Length.")
        start = 0
        while len(body) - start > WINDOW_BYTES:
            await self.stream(self._frame(body[start : (start := start + WINDOW_BYTES)], True))
        if more:
            await self.stream(self._frame(body[start:], True))
        else:
            self.answer(self._frame(body[start:], False))

    def _frame(self, data: bytes, more: bool) -> Head | Piece:
        head, self._head = self._head, None
        if head is None:
            return Piece(self.id, data, more)
        self.has_failed = self._status >= 500
        return Head(self.id, self._status, head.lines, head.length is not None, head.closes, data, more)

    def _send_head(self) -> None:
        if self._head is not None:
            self._allowance -= frames.PIECE_COST
            self.session.send(self._frame(b"", True))

    def _reply(self, status: int, lines: bytes, body: bytes) -> None:
        lines = b"%bcontent-length: %d\r\nx-request-id: %b\r\n" % (lines, len(body), self.opening.request_id)
        self.answer(Head(self.id, status, lines, True, False, body, False))

    async def _chunks(self, items: Any) -> AsyncGenerator[bytes, None]:
        """Text and bytes go as they are, and anything else as a line of JSON."""
        async with contextlib.aclosing(self.servable.iterate(items)) as stream:
            async for item in stream:
                yield replies.render(item)[1] + (b"" if isinstance(item, str | bytes) else b"\n")

    def _scope(self) -> Message:
        opening = self.opening
        raw_path = opening.root_path.encode() + opening.path if opening.root_path else opening.path
        path = raw_path.decode("latin-1")
        return {
            "type": "http",
            "asgi": _ASGI,
            "http_version": opening.version,
            "method": opening.method,
            "scheme": "http",
            "path": unquote(path) if "%" in path else path,
            "raw_path": raw_path,
            "root_path": opening.root_path + opening.prefix,
            "query_string": opening.query,
            "headers": opening.headers,
            "client": opening.client,
            "server": opening.server,
            "state": self.servable.app_state.copy(),
        }


@functools.cache
def _forwarding(trusted: str) -> Callable[[Any, Any, Any], Awaitable[None]]:
    """Middleware around nothing, which sets a scope's client and scheme from the X-Forwarded headers."""
    from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware

    return ProxyHeadersMiddleware(lambda *_: asyncio.sleep(0), trusted)
