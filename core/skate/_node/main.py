"""The process of a private cluster's node. `_cluster.launch` gives it its arguments."""

from __future__ import annotations

import gc
import os
import signal
import socket
import sys
import traceback
from typing import TYPE_CHECKING, Any, NoReturn

from skate._processes import adopt_orphans

if TYPE_CHECKING:
    from skate._node.node import Node
    from skate._node.server_process import ServerProcess


def main() -> None:
    server = first_server()

    from skate._node.loop import Link
    from skate._node.node import Node
    from skate._wire.framing import frame
    from skate._wire.launch import JobConfig, NodeConfig, Refusal

    connection, driver, (config, job) = greeting(NodeConfig | JobConfig)
    try:
        node = Node(config, server)
    except (ValueError, OSError) as error:
        connection.sendall(frame([Refusal(str(error))]))
        return
    link = Link(node.loop)
    link.attach(connection)
    node.add_driver(link, job)
    run(node, driver)


def first_server() -> ServerProcess:
    """A node calls this before it imports the rest of itself, which workers have no use for."""
    gc.disable()  # until `greeting`: importing makes little garbage, and looking for it is slow
    from skate._node.server_process import fork_server

    descriptor, _, folder_lock = map(int, sys.argv[1:])
    return fork_server([descriptor, folder_lock])


def greeting(kinds: Any) -> tuple[socket.socket, int, list[Any]]:
    """The socket to whoever started this process, its process id, and the first thing that it says."""
    from skate._wire.framing import Decoder

    gc.freeze()
    gc.enable()
    descriptor, parent, folder_lock = map(int, sys.argv[1:])
    for inherited in (descriptor, folder_lock):
        os.set_inheritable(inherited, False)
    adopt_orphans()
    return socket.socket(fileno=descriptor), parent, next(filter(None, Decoder[Any](kinds).batches(descriptor)))


def stop_on_signals(node: Node) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: node.stop())


def run(node: Node, parent: int | None) -> NoReturn:
    stop_on_signals(node)
    try:
        node.run(parent)
    except BaseException:
        traceback.print_exc()
        os._exit(1)  # the fork servers see it go, and end their workers
    os._exit(node.exit_code)  # freeing a million tasks one by one would only keep the driver waiting
