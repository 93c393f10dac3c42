"""The node's fork servers. One serves; a replacement that has imported more may be warming up beside it."""

from __future__ import annotations

import contextlib
import socket
import subprocess
import time
from collections.abc import Callable, Iterable
from functools import partial

from skate._node.loop import Link, Loop
from skate._node.server_process import Child, Forked, ServerProcess, launch_server
from skate._processes import describe_exit, kill_strays
from skate._wire.launch import PRELOADABLE, Branch, Branched, Exited, FromServer, Serving, Spawned

_SETTLING_S = 2.0
_COLD_FORKS = 4
_PRELOAD_PATIENCE_S = 30.0


class Server:
    def __init__(self, loop: Loop, process: Child | None, connection: socket.socket) -> None:
        self.process = process
        """Unknown for a copy of another server, until it speaks."""
        self.modules: frozenset[str] = frozenset()
        self.workers: set[bytes] = set()
        self.link = Link(loop)
        self.link.attach(connection)


class Servers:
    def __init__(self, loop: Loop, first: ServerProcess, on_news: Callable[[Spawned | Exited], None]) -> None:
        self._loop, self._on_news = loop, on_news
        self._all: list[Server] = []
        self._closing: list[Child] = []
        self._warming: Server | None = None
        self._wanted: frozenset[str] = frozenset()
        self._refused: frozenset[str] = frozenset()
        self._awaited: frozenset[str] = frozenset()
        self._wanted_at = self._waits_until = 0.0
        self._cold_forks = 0
        self._serving: Server | None = self._adopt(*first)

    def serving(self) -> Server:
        if self._serving is None:
            self._serving = self._adopt(*launch_server())
        return self._serving

    def want(self, modules: Iterable[str]) -> None:
        if new := set(modules) & set(PRELOADABLE) - self._wanted:
            self._wanted |= new
            self._wanted_at = time.monotonic()

    def preload(self, modules: frozenset[str]) -> None:
        if modules <= self._awaited:
            return
        self.want(modules)
        self._awaited |= modules
        self._waits_until = time.monotonic() + _PRELOAD_PATIENCE_S
        if self.is_preloading():
            self._warm()

    def is_preloading(self) -> bool:
        """Whether a worker that is to be forked had better wait."""
        return bool(self._awaited & self._lacking()) and time.monotonic() < self._waits_until

    def note_fork(self) -> None:
        self._cold_forks += bool(self._lacking())

    def _lacking(self) -> frozenset[str]:
        return frozenset() if self._serving is None else self._wanted - self._refused - self._serving.modules

    def _warm(self) -> None:
        if self._warming is not None or not (lacking := self._lacking()):
            return
        with contextlib.suppress(OSError):
            ours, theirs = socket.socketpair()
            self._warming, original = self._adopt(None, ours), self.serving()
            self._warming.modules = lacking
            original.link.give([theirs.detach()])
            original.link.put(Branch([name for name in PRELOADABLE if name in lacking]))

    def tick(self, now: float, has_spare_cpu: bool) -> None:
        # Importing takes seconds of CPU from the workers. That is wasted if no more of them are ever started, and is
        # done over if the program goes on to import more.
        is_settled = has_spare_cpu and now > self._wanted_at + _SETTLING_S
        if is_settled or self._cold_forks >= _COLD_FORKS or self.is_preloading():
            self._warm()
        for server in [server for server in self._all if server not in (self._serving, self._warming)]:
            if not server.workers:
                self._close(server)
        self._closing = [process for process in self._closing if process.poll() is None]

    def _adopt(self, process: Child | None, connection: socket.socket) -> Server:
        server = Server(self._loop, process, connection)
        server.link.listen(FromServer, partial(self._on_messages, server), partial(self._on_death, server))
        self._all.append(server)
        return server

    def _on_messages(self, server: Server, messages: list[FromServer]) -> None:
        for message in messages:
            if isinstance(message, Branched):
                server.process = Forked(message.pid)
                self._kill_strays()  # what a worker left while the original was not adopting
            elif isinstance(message, Serving):
                server.modules |= set(message.modules)
                if server is self._warming:
                    self._serving, self._warming, self._cold_forks = server, None, 0
            else:
                if isinstance(message, Exited):
                    server.workers.discard(message.worker)
                self._on_news(message)

    def _on_death(self, server: Server) -> None:
        self._all.remove(server)
        if server.process is None:  # the copy was never made
            self._warming = None
            return
        server.process.kill()
        how = f"lost its fork server, which {describe_exit(server.process.wait())}."
        # Its workers are this process's now. They must be gone before their objects' space is used again.
        self._kill_strays()
        if server is self._warming:
            self._refused |= server.modules
            self._warming = None
        elif server is self._serving:
            self._serving = None
        for worker in server.workers:
            self._on_news(Exited(worker, how))

    def _kill_strays(self) -> None:
        kill_strays({process.pid for process in (*self._closing, *(server.process for server in self._all)) if process})

    def _close(self, server: Server) -> None:
        self._all.remove(server)
        server.link.close()
        if server.process is not None:
            self._closing.append(server.process)

    def shutdown(self) -> None:
        for server in list(self._all):
            if server.process is not None and not server.workers:
                server.process.kill()
            self._close(server)  # it ends its workers and their descendants
        for process in self._closing:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)
        kill_strays()
