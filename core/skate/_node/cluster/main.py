"""The process of a node that is one of several. It answers its starter once it is part of the cluster."""

from __future__ import annotations

import contextlib
import os

from skate._node.main import first_server, greeting, run, stop_on_signals


def main() -> None:
    server = first_server()

    from skate._cluster.records import Record
    from skate._node.cluster.node import ClusterNode
    from skate._wire.framing import frame
    from skate._wire.launch import Membership, NodeConfig, Refusal

    connection, starter, (config, membership) = greeting(NodeConfig | Membership)

    def answer(message: Refusal | bytes) -> None:
        with connection, contextlib.suppress(ConnectionError):
            connection.sendall(frame([message]))

    def on_admitted(record: Record) -> None:
        stop_on_signals(node)  # this can come before `run`, and its starter may stop it at once
        answer(record.dumps())

    try:
        node = ClusterNode(config, server, membership)
        node.on_admitted = on_admitted
        node.join(is_wanted=lambda: os.getppid() == starter)
    except (ValueError, OSError) as error:
        is_known = type(error).__name__ in ("AuthenticationError", "ConnectionError")
        answer(Refusal(str(error), type(error).__name__ if is_known else "ValueError"))
        os._exit(1)
    run(node, membership.parent)
