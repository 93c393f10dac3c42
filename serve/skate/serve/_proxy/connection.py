"""One client's connection, as a protocol for uvicorn.

It takes the place of uvicorn's own, which limits neither the size of a request nor the time that a client may take,
and needs two tasks for each request to notice a disconnect. This one goes from the parser straight to a router.
"""

from __future__ import annotations

import asyncio
import contextlib
import re
import time
from collections import deque
from typing import Any, cast

import httptools

from skate.serve._proxy.gateway import MODEL_HEADERS, Gateway, is_request_id
from skate.serve._proxy.request import HttpRequest
from skate.serve._proxy.server import Server
from skate.serve._routing import frames

_NOTED = frozenset(
    {
        b"content-length",
        b"expect",
        b"transfer-encoding",
        b"upgrade",
        b"x-request-id",
        b"x-forwarded-for",
        b"x-forwarded-proto",
        *MODEL_HEADERS,
    }
)
_VERSIONS = ("1.1", "1.0")
_SMALL_BODY_BYTES = 2**16
"""A body up to this size is gathered first, so that it crosses in one frame, and its sender holds up no replica."""
_LINGER_S = 2.0

_find_bad_host_character = re.compile(rb"[\s/?#@\\]").search


class _Refusal(Exception):
    def __init__(self, status: int, text: str) -> None:
        self.status, self.text = status, text


class Connection(asyncio.Protocol):
    def __init__(self, gateway: Gateway, server: Server) -> None:
        self.gateway, self._options = gateway, gateway.options
        self._uvicorn = server
        self._parser: Any = httptools.HttpRequestParser(self)
        self._requests: deque[HttpRequest] = deque()
        """Unanswered. Only the first is with a router, and the rest were pipelined behind it."""
        self._incoming: HttpRequest | None = None
        """The one whose body is arriving."""
        self._url = self._checked_host = b""
        self._hosts = 0
        self._headers: list[tuple[bytes, bytes]] = []
        self._noted: dict[bytes, bytes] = {}
        self._head_bytes = self._unparsed_bytes = self._backlog_bytes = 0
        self._is_in_head = self._is_paused = self._is_deaf = self._has_ended = self._is_lingering = False
        self._waiting_since = self._writing_since = time.monotonic()
        self.is_congested = False

    @property
    def awaits_replica(self) -> bool:
        """Whether a replica is working on a reply of which nothing has come yet."""
        return bool(self._requests) and self._requests[0].peer is not None and not self._requests[0].is_stream

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._client = (transport.get_extra_info("peername") or ("", 0))[:2]
        self._server = (transport.get_extra_info("sockname") or ("", 0))[:2]
        self._uvicorn.connections.add(self)

    def connection_lost(self, error: Exception | None) -> None:
        self._uvicorn.connections.discard(self)
        self._parser = self._incoming = None
        self._abandon()

    def data_received(self, data: bytes) -> None:
        if self._is_deaf:
            return
        self._unparsed_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            return self._upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            refusal = error.__context__ if isinstance(error.__context__, _Refusal) else _Refusal(400, "Bad request.")
            return self._refuse(refusal.status, refusal.text)
        if self._unparsed_bytes > self._options.max_header_bytes:  # the parser is gathering one endless line
            return self._refuse(431, self._head_limit())
        self._advance()

    def pause_writing(self) -> None:
        self.is_congested = True

    def resume_writing(self) -> None:
        self.is_congested, self._backlog_bytes = False, 0
        if self._requests:
            self._requests[0].acknowledge(0)
        self._advance()

    def shutdown(self) -> None:
        """uvicorn has stopped listening. A request that has begun to arrive is still answered."""
        if not (self._requests or self._is_in_head):
            self.transport.close()

    # The parser calls these.

    def on_url(self, part: bytes) -> None:
        self._url += part
        if len(self._url) > self._options.max_header_bytes:
            raise _Refusal(414, self._head_limit())

    def on_message_begin(self) -> None:
        self._is_in_head, self._waiting_since = True, time.monotonic()
        self._url, self._headers = b"", []
        self._head_bytes = self._hosts = 0
        if self._noted:
            self._noted = {}

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._is_in_head:  # and not a trailer, which must not pass for a header
            name, value = name.lower(), value.rstrip(b" \t")
            self._headers.append((name, value))
            self._head_bytes += len(name) + len(value) + 4
            if name == b"host":
                self._hosts += 1
                if value != self._checked_host:
                    if _find_bad_host_character(value):
                        raise _Refusal(400, "The Host header must be a host, or a host and a port.")
                    self._checked_host = value
            elif name in _NOTED:
                self._noted[name] = value

    def on_headers_complete(self) -> None:
        parser, options, url = self._parser, self._options, self._url
        if self._head_bytes + len(url) > options.max_header_bytes:
            raise _Refusal(431, self._head_limit())
        if (version := parser.get_http_version()) not in _VERSIONS:
            raise _Refusal(505, "Only HTTP/1.1 and HTTP/1.0 are spoken here.")
        if self._hosts != 1 and (self._hosts or version == "1.1"):
            raise _Refusal(400, "A request must have exactly one Host header.")
        self._is_in_head, self._unparsed_bytes = False, 0
        if parser.should_upgrade():
            return
        if not url.startswith(b"/") or b"#" in url:
            parts = httptools.parse_url(url)
            url = (parts.path or b"/") + b"?" + (parts.query or b"")
        path, _, query = url.partition(b"?")
        method, headers = parser.get_method().decode(), self._headers
        frame = frames.Http(0, 0, b"", "", method, path, query, version, headers, self._client, self._server)
        frame.root_path = options.root_path
        request = HttpRequest(self, frame, self._waiting_since, version == "1.1" and parser.should_keep_alive())
        if self._noted:
            self._apply_noted(request)
        if not frame.request_id:
            frame.request_id = self.gateway.new_request_id()
            frame.headers.append((b"x-request-id", frame.request_id))
        self._incoming = request
        self._requests.append(request)

    def on_body(self, data: bytes) -> None:
        assert self._incoming is not None
        self._unparsed_bytes, self._waiting_since = 0, time.monotonic()
        if self._incoming.add_body(data) > self._options.max_body_bytes:
            raise _Refusal(413, self._body_limit())

    def on_message_complete(self) -> None:
        if (request := self._incoming) is not None:
            self._incoming, self._unparsed_bytes = None, 0
            request.is_whole = True
            if not request.keeps_alive:
                self._is_deaf = self._has_ended = True

    # Its requests call these.

    def on_answered(self, keeps_alive: bool) -> None:
        self._requests.popleft()
        self._waiting_since = time.monotonic()
        if not keeps_alive or (self.gateway.is_draining and not (self._requests or self._is_in_head)):
            self._close()
        elif self._requests or self._is_paused:  # not from here, or a long pipeline would be a deep recursion
            self.gateway.loop.call_soon(self._advance)

    def regulate(self) -> None:
        """Read only while what is read can go somewhere."""
        requests = self._requests
        must_pause = len(requests) > 1 or (bool(requests) and requests[0].is_backed_up)
        if must_pause != self._is_paused and not self.transport.is_closing():
            self._is_paused, self._waiting_since = must_pause, time.monotonic()
            (self.transport.pause_reading if must_pause else self.transport.resume_reading)()

    def check_time(self, now: float) -> None:
        """Called a few times a second, which is cheaper than a timer for each request."""
        options, waited_s = self._options, now - self._waiting_since
        backlog_bytes = self.transport.get_write_buffer_size()
        if backlog_bytes != self._backlog_bytes or not backlog_bytes:
            self._backlog_bytes, self._writing_since = backlog_bytes, now
        if now - self._writing_since > options.client_timeout_s:
            self.transport.abort()
        elif self._is_lingering:
            if waited_s > _LINGER_S:
                self.transport.close()
        elif self._is_paused or (self._incoming is not None and self._incoming.awaits_continue):
            self._waiting_since = now
        elif self._incoming is not None or (self._is_in_head and not self._requests):
            if waited_s > options.client_timeout_s:
                self._refuse(408, f"The request stalled for {options.client_timeout_s:g} s.")
        elif not self._requests and waited_s > options.keep_alive_timeout_s:
            self.transport.close()

    def _advance(self) -> None:
        if self._requests:
            request = self._requests[0]
            if request.has_begun:
                request.forward()
            elif not self.is_congested and (request.is_whole or not request.is_small):
                request.begin()
            if self._is_paused or self._incoming is not None or len(self._requests) > 1 or self.is_congested:
                self.regulate()
        elif self._is_paused:
            self.regulate()

    def _apply_noted(self, request: HttpRequest) -> None:
        noted, frame = self._noted, request.frame
        if (length := noted.get(b"content-length")) is not None:
            if int(length) > self._options.max_body_bytes:
                raise _Refusal(413, self._body_limit())
            request.is_small = int(length) <= _SMALL_BODY_BYTES
        if b"transfer-encoding" in noted:
            codings = [value.lower() for name, value in frame.headers if name == b"transfer-encoding"]
            if codings != [b"chunked"]:  # the handler would take the encoded bytes for the body
                raise _Refusal(501, "The only Transfer-Encoding that is understood here is chunked.")
        if noted.get(b"expect", b"").lower() == b"100-continue" and frame.version == "1.1":
            request.awaits_continue, request.is_small = True, False
        if (given := noted.get(b"x-request-id")) is not None:
            if is_request_id(given):
                frame.request_id = given
            else:
                frame.headers = [pair for pair in frame.headers if pair[0] != b"x-request-id"]
        if b"x-forwarded-for" in noted or b"x-forwarded-proto" in noted:
            frame.forwarders = self._options.forwarded_allow_ips
        frame.model_id = (noted.get(MODEL_HEADERS[0]) or noted.get(MODEL_HEADERS[1], b"")).decode(errors="replace")

    def _upgrade(self, rest: bytes) -> None:
        """The parser has stopped after a head. Hand a WebSocket to uvicorn, and decline any other protocol."""
        method, version = self._parser.get_method(), self._parser.get_http_version().encode()
        is_socket = self._noted.get(b"upgrade", b"").lower() == b"websocket"
        if method == b"CONNECT" or self._requests:
            return self._refuse(400, "This request cannot take over the connection.")
        lines = [b"%b: %b\r\n" % pair for pair in self._headers if is_socket or pair[0] != b"upgrade"]
        again = b"".join([b"%b %b HTTP/%b\r\n" % (method, self._url, version), *lines, b"\r\n", rest])
        if not is_socket:
            self._parser = httptools.HttpRequestParser(self)
            return self.data_received(again)
        self.connection_lost(None)
        protocol = self._uvicorn.new_websocket()
        protocol.connection_made(self.transport)
        self.transport.set_protocol(protocol)
        protocol.data_received(again)

    def _refuse(self, status: int, text: str) -> None:
        """Nothing after this can be parsed. Requests that were complete are answered first."""
        broken, self._incoming, self._is_deaf = self._incoming, None, True
        if broken is None:
            frame = frames.Http(0, 0, self.gateway.new_request_id(), "", "-", b"-", client=self._client)
            self._requests.append(broken := HttpRequest(self, frame, self._waiting_since, False))
        elif broken not in self._requests:  # it was answered before its body had come
            return self._close()
        broken.refuse(status, text)
        self._advance()

    def _close(self) -> None:
        self._abandon()
        if self._has_ended:
            return self.transport.close()
        # Closing with input unread would reset the connection, and the client might lose the reply.
        self._is_deaf = self._is_lingering = True
        self._waiting_since = time.monotonic()
        self.regulate()
        with contextlib.suppress(OSError, RuntimeError):
            self.transport.write_eof()

    def _abandon(self) -> None:
        while self._requests:
            self._requests.pop().abandon()

    def _head_limit(self) -> str:
        return f"A request's URL and headers may have {self._options.max_header_bytes:,} bytes together."

    def _body_limit(self) -> str:
        return f"A request's body may have {self._options.max_body_bytes:,} bytes."
