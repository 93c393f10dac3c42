"""Turns what a handler returns into the parts of an HTTP reply."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterable
from typing import Any

from skate.serve.exceptions import BackPressureError, DeploymentUnavailableError

UNAVAILABLE = (BackPressureError, DeploymentUnavailableError)
"""From a deployment further down, these mean 503 rather than 500."""

TEXT = b"content-type: text/plain; charset=utf-8\r\n"
_BYTES = b"content-type: text/plain\r\n"
_JSON = b"content-type: application/json\r\n"

_is_name = re.compile(rb"[!#$%&'*+.^_`|~0-9A-Za-z-]+").fullmatch
_find_control = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]").search


def render(value: object) -> tuple[bytes, bytes]:
    """Return its content-type line and its bytes."""
    if isinstance(value, str):
        return TEXT, value.encode()
    if value is None or isinstance(value, bytes):
        return _BYTES, value or b""
    try:
        return _JSON, _to_json(value).encode()
    except (TypeError, ValueError):
        return _JSON, _to_json(_mended(value)).encode()


def _mended(value: object) -> Any:
    """The value without what JSON lacks. NaN and the infinities become null, and keys become text."""
    try:
        text = _to_loose_json(value)
    except TypeError:
        text = _to_loose_json(_plain(value))
    return json.loads(text, parse_constant=lambda _: None)


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    from fastapi.encoders import jsonable_encoder

    numpy = sys.modules.get("numpy")
    encoders: dict[Any, Any] = dict.fromkeys([numpy.ndarray, numpy.generic] if numpy else [], _plain)
    return jsonable_encoder(value, custom_encoder=encoders)


_to_json = json.JSONEncoder(separators=(",", ":"), default=_plain, allow_nan=False).encode
_to_loose_json = json.JSONEncoder(default=_plain).encode


class Headers:
    """The lines of a reply's headers. The date, the body's framing and whether the connection lasts are the proxy's."""

    __slots__ = ("closes", "length", "lines")

    def __init__(self, pairs: Iterable[tuple[bytes, bytes]], request_id: bytes) -> None:
        self.length: int | None = None
        self.closes = False
        parts: list[bytes] = []
        for name, value in pairs:
            if not _is_name(name) or _find_control(value):
                raise ValueError(f"A reply cannot have the header {name!r}: {value!r}. HTTP forbids its characters.")
            lowered = name.lower()
            if lowered == b"content-length":
                if self.length is not None or not value.isdigit():
                    raise ValueError(f"A reply must have at most one Content-Length, of digits, not {value!r}.")
                self.length = int(value)
            elif lowered == b"x-request-id":
                request_id = value
                continue
            elif lowered in (b"connection", b"date", b"transfer-encoding"):
                self.closes |= b"close" in value.lower()
                continue
            parts += (lowered, b": ", value, b"\r\n")
        self.lines = b"".join((*parts, b"x-request-id: ", request_id, b"\r\n"))
