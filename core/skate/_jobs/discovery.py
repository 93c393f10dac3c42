"""Turns whatever address a user gives, or none, into the URL of a head's HTTP server."""

from __future__ import annotations

import os
from urllib.parse import urlsplit

from skate._client.joining import join_cluster
from skate._cluster import records
from skate._cluster.addresses import is_loopback, parse_address
from skate._session import DASHBOARD_KEY

_VARIABLES = ("RAY_API_SERVER_ADDRESS", "SKATE_ADDRESS", "RAY_ADDRESS")


class NoClusterError(ConnectionError):
    """No address was given, and this machine has no node."""


def find_url(address: str | None) -> str:
    address = address or next(filter(None, map(os.environ.get, _VARIABLES)), None)
    if address is not None and address.lower().startswith(("http://", "https://")):
        return address
    if address in (None, "auto", "local"):
        if address == "local" or (node := records.local_node()) is None:
            raise (ConnectionError if address == "auto" else NoClusterError)(
                "No cluster is running on this machine. Start one with `skate start --head`, or give a head's address, "
                "such as http://127.0.0.1:8265."
            )
        return _url_of(node.cluster)
    assert address is not None
    head = parse_address(address)
    if any(record.role == "http" and record.address == "http://{}:{}".format(*head) for record in records.running()):
        return "http://{}:{}".format(*head)
    return _url_of(address)


def _url_of(cluster: str) -> str:
    head = parse_address(cluster)
    node = records.local_node(head)
    if node is not None and node.role == "head":
        servers = (record for record in records.running() if record.role == "http" and record.cluster == node.cluster)
        url = next((record.address for record in servers), None)
    else:
        url = _ask_head(cluster)
        if url is not None and _is_local(url) and not is_loopback(head[0]):
            raise ConnectionError(
                f"The head at {cluster} serves HTTP only to its own machine, at {url}. Submit from there, forward "
                "that port with ssh, or start the head with --dashboard-host."
            )
    if url is None:
        raise ConnectionError(
            f"The head at {cluster} serves no HTTP, which jobs need. Install the dashboard extra there, "
            "and start it again with --include-dashboard."
        )
    return url


def _ask_head(cluster: str) -> str | None:
    try:
        engine = join_cluster(cluster, {"log_to_driver": False, "is_tool": True})
    except ConnectionError as error:
        raise type(error)(f"{error} If {cluster} is a head's HTTP port, put http:// in front of it.") from None
    try:
        found = engine.kv_get(DASHBOARD_KEY)
    finally:
        engine.shutdown()
    return None if found is None else f"http://{found.decode()}"


def _is_local(url: str) -> bool:
    return is_loopback(urlsplit(url).hostname or "")
