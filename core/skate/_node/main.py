"""The process of a private cluster's node. Its arguments are its driver's socket and process id."""

from __future__ import annotations

import os
import signal
import socket
import sys
import traceback

from skate._node.node import Node
from skate._processes import adopt_orphans
from skate._wire.framing import Decoder, frame
from skate._wire.launch import JobConfig, NodeConfig, Refusal


def main() -> None:
    connection, driver = socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2])
    connection.set_inheritable(False)
    adopt_orphans()
    batches = Decoder[NodeConfig | JobConfig](NodeConfig | JobConfig).batches(connection.fileno())
    config, job = next(filter(None, batches))
    assert isinstance(config, NodeConfig) and isinstance(job, JobConfig)
    try:
        node = Node(config)
    except (ValueError, OSError) as error:
        connection.sendall(frame([Refusal(str(error))]))
        return
    node.add_driver(connection, job)
    signal.signal(signal.SIGTERM, lambda *_: node.stop())
    try:
        node.run(driver)
    except BaseException:
        traceback.print_exc()
        os._exit(1)  # the fork servers see it go, and end their workers
    os._exit(0)  # freeing a million tasks one by one would only keep the driver waiting
