"""Reads the addresses that users give, and finds this machine's own."""

from __future__ import annotations

import ipaddress
import socket
from urllib.parse import urlsplit

DEFAULT_PORT = 6379


def parse_address(address: str) -> tuple[str, int]:
    """Turn "HOST:PORT" or "ray://HOST:PORT" into an IPv4 address and a port."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port or parts.scheme not in ("", "ray", "skate") or parts.path.strip("/"):
        raise ValueError(
            f"{address!r} is not a cluster's address. Give the HOST:PORT that `skate start --head` printed, "
            f"such as 10.0.0.5:{DEFAULT_PORT}."
        )
    return resolve(host), port


def resolve(host: str) -> str:
    try:
        return socket.gethostbyname(host)
    except (OSError, UnicodeError) as error:
        raise ConnectionError(f"Cannot find an IPv4 address for {host!r}: {error}.") from None


def own_address(toward: str = "192.0.2.1") -> str:
    """The address that packets for `toward`, or else for the default route, would leave from. None is sent."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((toward, 9))
        except OSError:
            return "127.0.0.1"
        return str(probe.getsockname()[0])


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(host).is_loopback
