"""The node's fork servers. One serves; a replacement that has imported more may be warming up beside it."""

from __future__ import annotations

import contextlib
import subprocess
import time
from collections.abc import Callable
from functools import partial

from skate._node.loop import Link, Loop
from skate._node.server_process import Forked, ServerProcess, launch_server
from skate._processes import describe_exit, kill_strays
from skate._wire.launch import PRELOADABLE, Exited, FromServer, Serving, Spawned

_SETTLING_S = 2.0
_COLD_FORKS = 4
_PRELOAD_PATIENCE_S = 30.0


class Server:
    def __init__(self, loop: Loop, launched: ServerProcess) -> None:
        self.modules, self.process = launched.modules, launched.process
        self.workers: set[bytes] = set()
        self.link = Link(loop)
        self.link.attach(launched.connection)


class Servers:
    def __init__(self, loop: Loop, first: ServerProcess, on_news: Callable[[Spawned | Exited], None]) -> None:
        self._loop, self._on_news = loop, on_news
        self._all: list[Server] = []
        self._closing: list[subprocess.Popen[bytes] | Forked] = []
        self._warming: Server | None = None
        self._wanted: frozenset[str] = frozenset()
        self._refused: frozenset[str] = frozenset()
        self._awaited: frozenset[str] = frozenset()
        self._wanted_at = self._waits_until = 0.0
        self._cold_forks = 0
        self._serving: Server | None = self._adopt(first)

    def serving(self) -> Server:
        if self._serving is None:
            self._serving = self._adopt(launch_server())
        return self._serving

    def want(self, modules: list[str]) -> None:
        if new := set(modules) & set(PRELOADABLE) - self._wanted:
            self._wanted |= new
            self._wanted_at = time.monotonic()

    def preload(self, modules: list[str]) -> None:
        self.want(modules)
        self._awaited |= set(modules)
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
        if self._warming is None and self._lacking():
            wanted = self._wanted - self._refused
            with contextlib.suppress(OSError):
                self._warming = self._adopt(launch_server(*(name for name in PRELOADABLE if name in wanted)))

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

    def _adopt(self, launched: ServerProcess) -> Server:
        server = Server(self._loop, launched)
        server.link.listen(FromServer, partial(self._on_messages, server), partial(self._on_death, server))
        self._all.append(server)
        return server

    def _on_messages(self, server: Server, messages: list[FromServer]) -> None:
        for message in messages:
            if isinstance(message, Serving):
                server.modules |= set(message.modules)
                if server is self._warming:
                    self._serving, self._warming, self._cold_forks = server, None, 0
                continue
            if isinstance(message, Exited):
                server.workers.discard(message.worker)
            self._on_news(message)

    def _on_death(self, server: Server) -> None:
        self._all.remove(server)
        server.process.kill()
        how = f"lost its fork server, which {describe_exit(server.process.wait())}."
        # Its workers are this process's now. They must be gone before their objects' space is used again.
        kill_strays({process.pid for process in (*self._closing, *(other.process for other in self._all))})
        if server is self._warming:
            self._refused |= server.modules - (self._serving.modules if self._serving else frozenset())
            self._warming = None
        elif server is self._serving:
            self._serving = None
        for worker in server.workers:
            self._on_news(Exited(worker, how))

    def _close(self, server: Server) -> None:
        self._all.remove(server)
        server.link.close()
        self._closing.append(server.process)

    def shutdown(self) -> None:
        for server in list(self._all):
            if not server.workers:
                server.process.kill()
            self._close(server)  # it ends its workers and their descendants
        for process in self._closing:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)
        kill_strays()
