"""Requests to a head's HTTP server. They use no proxy and follow no redirect, so the token goes nowhere else."""

from __future__ import annotations

import contextlib
import http.client
import os
import ssl
from collections.abc import Mapping
from http.cookies import CookieError, SimpleCookie
from typing import Any, BinaryIO, TypeVar
from urllib.parse import quote, urlsplit

import msgspec

from skate._cluster.tokens import find_token
from skate.exceptions import AuthenticationError

T = TypeVar("T")

_CONNECT_S = 10.0
_REPLY_S = 300.0
_REASON_CHARS = 2000


class Connection:
    def __init__(self, url: str, headers: Mapping[str, Any], cookies: Mapping[str, Any], verify: str | bool) -> None:
        try:
            parts = urlsplit(url)
            self._host, self._port = parts.hostname or "", parts.port
        except ValueError:
            self._host = ""
        if not self._host or parts.username is not None or parts.query or not url.isprintable() or " " in url:
            raise ValueError(
                "The address must be a plain URL, such as http://127.0.0.1:8265, with no password or query."
            )
        self.url, self._prefix = url.rstrip("/"), quote(parts.path.rstrip("/"), "/%")
        self._tls = _tls_context(verify) if parts.scheme == "https" else None
        self._headers = _headers(headers, cookies)

    def ask(self, method: str, path: str, reply: type[T], body: object = None) -> T:
        data = self.send(method, path, None if body is None else msgspec.json.encode(body))
        try:
            return msgspec.json.decode(data, type=reply)
        except msgspec.DecodeError as error:
            raise ConnectionError(f"{self.url} does not answer as a Skate head does ({error}).") from None

    def has(self, path: str) -> bool:
        status, data = self._exchange("GET", path, None)
        if status != 404:
            self._check(status, data)
        return status == 200

    def send(self, method: str, path: str, body: bytes | BinaryIO | None) -> bytes:
        status, data = self._exchange(method, path, body)
        self._check(status, data)
        return data

    def _check(self, status: int, data: bytes) -> None:
        if status != 200:
            kind = AuthenticationError if status in (401, 403) else RuntimeError
            reason = data[:_REASON_CHARS].decode(errors="replace")
            remedy = " Put it in SKATE_AUTH_TOKEN here." if "get-auth-token" in reason else ""
            raise kind(f"{self.url} answered with status code {status}: {reason}{remedy}")

    def _exchange(self, method: str, path: str, body: bytes | BinaryIO | None) -> tuple[int, bytes]:
        headers = dict(self._headers)
        if isinstance(body, bytes):
            headers["content-type"] = "application/json"
        elif body is not None:
            headers["content-length"] = str(os.fstat(body.fileno()).st_size)
        if self._tls is None:
            link = http.client.HTTPConnection(self._host, self._port or 80, _CONNECT_S)
        else:
            link = http.client.HTTPSConnection(self._host, self._port or 443, timeout=_CONNECT_S, context=self._tls)
        try:
            with contextlib.closing(link):
                link.connect()
                link.sock.settimeout(_CONNECT_S if path == "/api/version" else _REPLY_S)
                with contextlib.suppress(BrokenPipeError, ConnectionResetError):  # a refusal may come before the end
                    link.request(method, self._prefix + path, body, headers)
                response = link.getresponse()
                return response.status, response.read()
        except (OSError, http.client.HTTPException) as error:
            raise ConnectionError(
                f"Cannot reach a Skate head at {self.url}: {error}. Check that it is running, and that this is its "
                "HTTP port (8265 by default)."
            ) from None


def _headers(given: Mapping[str, Any], cookies: Mapping[str, Any]) -> dict[str, str]:
    headers = {str(name).lower(): str(value) for name, value in given.items()}
    for name, value in headers.items():
        if not (f"{name}{value}".isascii() and f"{name}{value}".isprintable()):  # `http.client` would quote a secret
            raise ValueError(f"The header {name!r} must be one line of ASCII text.")
    if cookies:
        try:
            jar = SimpleCookie({name: str(value) for name, value in cookies.items()})
        except CookieError as error:
            raise ValueError(f"Cannot send those cookies: {error}.") from None
        headers["cookie"] = "; ".join(morsel.OutputString() for morsel in jar.values())
    if (token := find_token()) is not None:
        headers.setdefault("x-ray-authorization" if "authorization" in headers else "authorization", f"Bearer {token}")
    return headers


def _tls_context(verify: str | bool) -> ssl.SSLContext:
    if isinstance(verify, bool):
        context = ssl.create_default_context()
        if not verify:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context
    try:
        if os.path.isdir(verify):
            return ssl.create_default_context(capath=verify)
        return ssl.create_default_context(cafile=verify)
    except OSError as error:
        raise ValueError(f"verify must be True, False or a path to certificates, not {verify!r}: {error}.") from None
