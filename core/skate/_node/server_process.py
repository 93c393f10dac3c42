"""Launches a fork server. It imports little, so that a node can launch its first before importing the rest."""

from __future__ import annotations

import os
import socket
import subprocess

from skate._processes import python_command


class ServerProcess:
    def __init__(self, *modules: str) -> None:
        self.modules = frozenset(modules)
        self.connection, theirs = socket.socketpair()
        with theirs:
            command = python_command("skate._worker.server", theirs.fileno(), os.getpid(), *modules)
            self.process = subprocess.Popen(command, pass_fds=[theirs.fileno()])
