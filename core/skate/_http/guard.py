"""Stands in front of every route, libraries' too: the right `Host`, no other site, and the token."""

from __future__ import annotations

import hmac
import ipaddress
import socket
from collections.abc import Iterator
from urllib.parse import urlsplit

from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocket

OPEN_PATHS = {
    "/": "index.html",
    "/dashboard.css": "dashboard.css",
    "/dashboard.js": "dashboard.js",
    "/views.js": "views.js",
}
"""The dashboard's own files, which hold nothing about the cluster. A browser needs them to ask for the token."""


class HostPolicy:
    """Which `Host` headers mean this server. A web page can point a name of its own at us, but never an IP address."""

    def __init__(self, host: str, bound_ip: str, extra_names: str) -> None:
        self._is_loopback = ipaddress.ip_address(bound_ip).is_loopback
        own = [] if self._is_loopback else [socket.gethostname()]
        self._names = {name.strip().lower() for name in ("localhost", host, *own, *extra_names.split(","))} - {""}

    def allows(self, header: str) -> bool:
        try:
            name = urlsplit(f"//{header}").hostname or ""
            return name in self._names or ipaddress.ip_address(name).is_loopback or not self._is_loopback
        except ValueError:
            return False


class Guard:
    def __init__(self, app: ASGIApp, token: str, hosts: HostPolicy) -> None:
        self._app, self._token, self._hosts = app, token.encode(), hosts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (refusal := self._judge(HTTPConnection(scope))) is None:
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await WebSocket(scope, receive, send).send_denial_response(refusal)
        else:
            await refusal(scope, receive, send)

    def _judge(self, request: HTTPConnection) -> Response | None:
        if not self._hosts.allows(request.headers.get("host", "")):
            return PlainTextResponse(
                "The Host header does not name this server. Use its IP address, or list the name in "
                "SKATE_HTTP_ALLOWED_HOSTS when you start the head.",
                421,
            )
        if _is_cross_site(request):
            return PlainTextResponse("Requests from other web sites are refused.", 403)
        if request.scope["type"] == "http" and request.scope["path"] in OPEN_PATHS:
            return None
        if not (offered := list(_offered_tokens(request))):
            return PlainTextResponse(
                "This needs the cluster's token, as `Authorization: Bearer TOKEN`. "
                "On the head, `skate get-auth-token` prints it.",
                401,
                {"WWW-Authenticate": "Bearer"},
            )
        if not any(hmac.compare_digest(token.encode(), self._token) for token in offered):
            return PlainTextResponse(
                "That is not this cluster's token. On the head, `skate get-auth-token` prints it.", 403
            )
        return None


def _is_cross_site(request: HTTPConnection) -> bool:
    headers = request.headers
    if headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
        return True
    return "origin" in headers and headers["origin"].partition("://")[2].lower() != headers["host"].lower()


def _offered_tokens(request: HTTPConnection) -> Iterator[str]:
    """The second header is for a proxy that wants the first for itself."""
    for header in ("authorization", "x-ray-authorization"):
        scheme, _, token = request.headers.get(header, "").partition(" ")
        if scheme.lower() == "bearer":
            yield token.strip()
    if token := request.cookies.get("ray-authentication-token", ""):
        yield token
