"""Launches a fork server. The first is a fork of the node, made when they have imported only what both need."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
import time
import traceback
from typing import NamedTuple

from skate._processes import python_command
from skate._worker import server


class Forked:
    """As much of `subprocess.Popen` as a node uses."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._code: int | None = None

    def _reap(self, flags: int) -> int | None:
        try:
            if self._code is None and (found := os.waitpid(self.pid, flags))[0]:
                self._code = os.waitstatus_to_exitcode(found[1])
        except ChildProcessError:  # the driver ignores SIGCHLD, and so the system has reaped it
            self._code = 0
        return self._code

    def poll(self) -> int | None:
        return self._reap(os.WNOHANG)

    def wait(self, timeout: float | None = None) -> int:
        deadline = time.monotonic() + (timeout or 0)
        while (code := self._reap(0 if timeout is None else os.WNOHANG)) is None:
            if timeout is not None and time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(server.__name__, timeout)
            time.sleep(0.001)
        return code

    def kill(self) -> None:
        if self.poll() is None:
            os.kill(self.pid, signal.SIGKILL)


Child = subprocess.Popen[bytes] | Forked


class ServerProcess(NamedTuple):
    process: Child
    connection: socket.socket


def launch_server() -> ServerProcess:
    connection, theirs = socket.socketpair()
    with theirs:
        command = python_command(server.__name__, theirs.fileno(), os.getpid())
        return ServerProcess(subprocess.Popen(command, pass_fds=[theirs.fileno()]), connection)


def fork_server(inherited: list[int]) -> ServerProcess:
    """For a process that has one thread, and no descriptors of its own but these."""
    connection, theirs = socket.socketpair()
    node = os.getpid()
    if pid := os.fork():
        theirs.close()
        return ServerProcess(Forked(pid), connection)
    try:
        for descriptor in (connection.detach(), *inherited):
            os.close(descriptor)
        sys.argv[1:] = str(theirs.detach()), str(node)
        server.main()
    except BaseException:
        traceback.print_exc()
    os._exit(1)
