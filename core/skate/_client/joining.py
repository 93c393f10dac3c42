"""Joins a cluster that is already running, through a node on this machine or else through one of the driver's own."""

from __future__ import annotations

import contextlib
import os
from typing import Any

from skate._client.driver import DriverEngine, job_config, meet
from skate._cluster import records
from skate._cluster.addresses import own_address, parse_address
from skate._cluster.folders import session_socket
from skate._cluster.launch import NODE_OPTIONS, start_node
from skate._cluster.tokens import required_token
from skate._wire.launch import Membership

_PATIENCE_S = 10.0


def join_cluster(address: str, options: dict[str, Any]) -> DriverEngine:
    if given := [name for name in NODE_OPTIONS if name in options]:
        raise ValueError(
            f"{given[0]} describes a new cluster, but this program is joining the one at {address!r}. Leave it out, "
            'or pass address="local" for a private cluster.'
        )
    head = None if address == "auto" else parse_address(address)
    process = None
    with contextlib.ExitStack() as undo:
        if (node := records.local_node(head)) is None:
            if head is None:
                raise ConnectionError(
                    'address="auto" found no cluster on this machine. Start one with `skate start --head`, '
                    "or give a head's HOST:PORT."
                )
            membership = Membership(required_token(), head, None, _PATIENCE_S, os.getpid())
            process, node = start_node({"_node_ip_address": own_address(head[0]), **options}, membership)
            undo.callback(process.wait)
            undo.callback(process.kill)
        if node.versions != records.VERSIONS:
            raise ConnectionError(records.mismatch("This program", records.VERSIONS, node.versions))
        with session_socket(node.session_dir, "drivers") as (connection, name):
            undo.enter_context(connection)
            connection.settimeout(None)
            connection.connect(name)
        if (met := meet(connection, [job_config(options)])) is None:
            raise ConnectionError(f"The node at {node.address} has just ended. See {node.session_dir}/logs/node.log.")
        undo.pop_all()
    return DriverEngine(connection, *met, process).set_environment(options.get("runtime_env", {}))
