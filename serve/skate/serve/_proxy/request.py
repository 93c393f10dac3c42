"""One HTTP request, between its connection and a router."""

from __future__ import annotations

import asyncio
from http import HTTPStatus
from typing import TYPE_CHECKING

from skate.serve._loops import spawn
from skate.serve._proxy import pages
from skate.serve._proxy.gateway import Route
from skate.serve._routing import frames
from skate.serve._routing.frames import PIECE_COST, Failure, Head, Piece
from skate.serve._routing.router import DeploymentGoneError, Request
from skate.serve.exceptions import BackPressureError, DeploymentUnavailableError

if TYPE_CHECKING:
    from skate.serve._proxy.connection import Connection

CLIENT_LEFT = 499
"""In counts and logs only, as in nginx's."""
NO_ROUTE = "No application has this path. /-/routes lists those that exist."

_PHRASES = {status.value: status.phrase for status in HTTPStatus}
_STATUS_LINES = {code: f"HTTP/1.1 {code} {_PHRASES.get(code, '')}\r\n".encode() for code in range(200, 600)}
_NO_BODY = (204, 304)
_UNSENT_BYTES = 2**17


def describe_failure(error: Exception) -> tuple[int, str]:
    if isinstance(error, BackPressureError):
        return 503, "The service is overloaded. Try again shortly."
    if isinstance(error, DeploymentUnavailableError):
        return 503, "The service has no replica that can start. Try again later."
    if isinstance(error, TimeoutError):
        return 408, "No reply within the time allowed."
    return (404, NO_ROUTE) if isinstance(error, DeploymentGoneError) else (500, "Internal Server Error")


class HttpRequest(Request):
    frame: frames.Http
    has_begun = is_whole = is_small = awaits_continue = False
    _is_over = _is_chunked = _is_bodiless = _has_sent_all = False
    _status = _body_bytes = _allowance = 0
    _unsent: bytearray | None = None
    _route: Route | None = None
    _refusal: tuple[int, str] | None = None
    _timer: asyncio.TimerHandle | None = None

    def __init__(self, connection: Connection, frame: frames.Http, began: float, keeps_alive: bool) -> None:
        Request.__init__(self, frame)
        self._connection, self._began, self.keeps_alive = connection, began, keeps_alive

    @property
    def is_backed_up(self) -> bool:
        return (self.is_whole and not self.has_begun) or len(self._unsent or b"") > _UNSENT_BYTES

    @property
    def is_stream(self) -> bool:
        return bool(self._status)

    def add_body(self, data: bytes) -> int:
        """Return how much has come in all."""
        self.awaits_continue = False
        if not self._is_over:
            if self._unsent is None:
                self._unsent = bytearray()
            self._unsent += data
        self._body_bytes += len(data)
        return self._body_bytes

    def begin(self) -> None:
        frame, gateway = self.frame, self._connection.gateway
        self.has_begun = True
        if self._refusal is not None:
            return self._reply(*self._refusal)
        if self._unsent:
            frame.body, self._unsent = bytes(self._unsent), None
        self._has_sent_all = self.is_whole
        frame.more = not self.is_whole
        if timeout_s := gateway.options.request_timeout_s:
            self._timer = gateway.loop.call_later(timeout_s, self.fail, TimeoutError())
        if frame.path in pages.PAGES:
            spawn(self._show_page())
        else:
            self._submit()

    def forward(self) -> None:
        """Pass on as much of the body as the replica has asked for."""
        if self._allowance > 0 and not self._has_sent_all and (self._unsent or self.is_whole):
            data, self._unsent, self._has_sent_all = bytes(self._unsent or b""), None, self.is_whole
            self._allowance -= self.send(data, not self.is_whole)

    def refuse(self, status: int, text: str) -> None:
        self._refusal, self.is_whole, self.keeps_alive = (status, text), True, False
        if self.has_begun:
            self._reply(status, text)

    def abandon(self) -> None:
        self.withdraw()
        self._end(CLIENT_LEFT)

    def acknowledge(self, size_bytes: int) -> None:
        if self._connection.is_congested:
            self.consumed += size_bytes
        else:
            super().acknowledge(size_bytes)

    def on_credit(self, size_bytes: int) -> None:
        self._allowance += size_bytes
        if self.awaits_continue and not self._status:
            self._write(b"HTTP/1.1 100 Continue\r\n\r\n")
        self.awaits_continue = False
        self.forward()
        self._connection.regulate()

    def on_reply(self, frame: Head | Piece | Failure) -> None:
        if type(frame) is Head:
            output = self._head(frame)
        elif type(frame) is Piece:
            output = b""
        else:
            return self._reply(500, "Internal Server Error")
        if self._is_chunked:
            output += b"%x\r\n%b\r\n" % (len(frame.data), frame.data) if frame.data else b""
            output += b"" if frame.more else b"0\r\n\r\n"
        elif not self._is_bodiless:
            output += frame.data
        self._write(output)
        if frame.more:
            self.acknowledge(len(frame.data) + PIECE_COST)
        else:
            self._end(self._status)
            self._connection.on_answered(self.keeps_alive)

    def fail(self, error: Exception) -> None:
        gateway = self._connection.gateway
        if isinstance(error, DeploymentGoneError) and gateway.match(self.frame.path) != self._route:
            self._allowance = 0
            self._submit()
        else:
            self._reply(*describe_failure(error))

    def _submit(self) -> None:
        gateway = self._connection.gateway
        self._route = route = gateway.match(self.frame.path)
        if route is None:
            return self._reply(404, NO_ROUTE)
        self.frame.prefix = route.prefix
        gateway.poller.on_sent(self.frame.request_id)
        gateway.client.submit(route.key, self)

    async def _show_page(self) -> None:
        status, content_type, text = await pages.PAGES[self.frame.path](self._connection.gateway)
        self._reply(status, text, content_type)

    def _head(self, head: Head) -> bytes:
        gateway, framing = self._connection.gateway, b"\r\n"
        self._status = head.status
        if self.frame.method == "HEAD" or head.status in _NO_BODY:
            self._is_bodiless = True
        elif not head.has_length and self.frame.version == "1.1":
            self._is_chunked, framing = True, b"transfer-encoding: chunked\r\n\r\n"
        # A client that was never told to continue may or may not send its body.
        if head.closes or gateway.is_draining or self.awaits_continue or not self.keeps_alive:
            self.keeps_alive, framing = False, b"connection: close\r\n" + framing
        return b"".join((_STATUS_LINES[head.status], gateway.date_line, head.headers, framing))

    def _reply(self, status: int, text: str, content_type: str = "text/plain; charset=utf-8") -> None:
        """Answer for the replica. If its own reply has begun, all that can be done is to break that off."""
        if self._is_over:
            return
        self.withdraw()
        if self._status:
            self._end(status)
            return self._connection.transport.abort()
        body = text.encode()
        lines = f"content-type: {content_type}\r\ncontent-length: {len(body)}\r\n"
        lines += f"x-request-id: {self.frame.request_id.decode()}\r\n" + "retry-after: 1\r\n" * (status == 503)
        self.on_reply(Head(0, status, lines.encode(), True, False, body, False))

    def _write(self, output: bytes) -> None:
        if not (transport := self._connection.transport).is_closing():
            transport.write(output)

    def _end(self, status: int) -> None:
        if not self._is_over:
            self._is_over, self._unsent, frame = True, None, self.frame
            if self._timer is not None:
                self._timer.cancel()
            if frame.path not in pages.PAGES:
                gateway = self._connection.gateway
                gateway.record(
                    self._route, status, self._began, frame.client[0], frame.method, frame.path, frame.request_id
                )
