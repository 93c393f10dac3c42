"""Connects a driver to a Ray cluster. Skate never starts one."""

from __future__ import annotations

import atexit
import socket
from collections.abc import Iterable
from typing import Any
from urllib.parse import urlsplit

import ray

from skate._cluster.launch import NODE_OPTIONS
from skate._ray import shipping
from skate._ray.engine import RayEngine
from skate._ray.errors import translate
from skate._ray.options import runtime_env_of

_CONNECT_S = 5
_FOR_A_NEW_CLUSTER = (*NODE_OPTIONS, "dashboard_host", "dashboard_port")
_FOR_A_NEW_CONNECTION = ("namespace", "runtime_env", "_node_ip_address", "_redis_password", "_temp_dir")
_FOR_LOGGING = ("log_to_driver", "configure_logging", "logging_level", "logging_format")


def join(options: dict[str, Any]) -> RayEngine:
    _refuse(options, _FOR_A_NEW_CLUSTER, "describes a new cluster, but the Ray engine joins one that is running")
    if ray.is_initialized():
        return _share_connection(options)
    address = options.get("address") or "auto"
    _check_address(address)
    given = {name: options[name] for name in (*_FOR_A_NEW_CONNECTION, *_FOR_LOGGING) if name in options}
    given["runtime_env"] = runtime_env_of(given.get("runtime_env", {})) or None
    try:
        ray.init(address, **given)
    except ray.exceptions.RayError as error:
        raise translate(error) from None
    # Ray's exit hook would run before an Executor's, which waits for its calls. Skate's comes last, and does its job.
    atexit.unregister(ray.shutdown)
    return RayEngine(shipping.upload(), owns_connection=True)


def _share_connection(options: dict[str, Any]) -> RayEngine:
    if ray.util.client.ray.is_connected():
        raise _client_refusal()
    context = ray.get_runtime_context()
    agreed = {
        "address": ("auto", "local", context.gcs_address),
        "namespace": (context.namespace,),
        "log_to_driver": (True,),
    }
    differing = {name: value for name, value in options.items() if value not in agreed.get(name, ())}
    _refuse(
        differing, ("address", "log_to_driver", *_FOR_A_NEW_CONNECTION), "comes too late: ray.init() has been called"
    )
    return RayEngine(shipping.upload(), owns_connection=False)


def _refuse(options: dict[str, Any], names: Iterable[str], reason: str) -> None:
    if name := next((name for name in names if name in options), None):
        raise ValueError(f"The option {name} {reason}. Leave it out, or give it to Ray.")


def _client_refusal() -> ValueError:
    return ValueError(
        "The Ray engine cannot work through a ray:// address. Run the program on one of the cluster's nodes, "
        "for example with `ray job submit`."
    )


def _check_address(address: str) -> None:
    """Ray would try a wrong address for minutes."""
    if address == "auto":
        return
    if address.startswith("ray://"):
        raise _client_refusal()
    parts = urlsplit(f"//{address}")
    if "/" in address or not address.rpartition(":")[2].isdigit():
        raise ValueError(
            f'The Ray engine joins a cluster that is running, so its address is "auto" or HOST:PORT, not {address!r}. '
            "For a Ray of your own on this machine, call ray.init() first."
        )
    try:
        socket.create_connection((parts.hostname, parts.port or 0), _CONNECT_S).close()
    except OSError as error:
        raise ConnectionError(f"Cannot reach Ray at {address}: {error}. Use the address of its head.") from None
