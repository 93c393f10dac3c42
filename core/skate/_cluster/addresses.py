"""Reads the addresses that users give, and finds this machine's own."""

from __future__ import annotations

import contextlib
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


def machine_address() -> str:
    """Where other machines are likeliest to reach this one, even on a network that has no default route."""
    import psutil

    up = [name for name, state in psutil.net_if_stats().items() if state.isup]
    interfaces = psutil.net_if_addrs()
    others = [one.address for name in up for one in interfaces.get(name, ()) if one.family == socket.AF_INET]
    return next((address for address in (own_address(), *others) if not is_loopback(address)), "127.0.0.1")


def interface_address(name: str) -> str:
    import psutil

    interfaces = psutil.net_if_addrs().items()
    found = {each: one.address for each, own in interfaces for one in reversed(own) if one.family == socket.AF_INET}
    if name not in found:
        raise ValueError(f"No interface named {name!r} has an IPv4 address. Those that do: {', '.join(sorted(found))}.")
    return found[name]


def local_address(host: str) -> str:
    """The IPv4 address of `host`, which must be one of this machine's."""
    address = resolve(host)
    with socket.socket(type=socket.SOCK_DGRAM) as probe, contextlib.suppress(OSError):
        probe.bind((address, 0))
        if not ipaddress.ip_address(address).is_unspecified:
            return address
    raise ValueError(
        f"{host!r} is not an address where others could reach this machine. "
        f"Give one of its own, such as {machine_address()}, or leave the option out."
    )


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(host).is_loopback
