"""Starts and ends workers' processes, and gives each its links."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from skate._node.clients import Client, Flavor, Job, Worker
from skate._node.logs import Relay
from skate._node.loop import Link, Loop, TaskChannel
from skate._node.server_process import ServerProcess
from skate._node.servers import Server, Servers
from skate._wire.launch import Exited, Setup, Spawn, Spawned, Stop, WorkerDescriptors
from skate._wire.messages import Exit, LogLevels, ToNode

_GRACE_S = 5.0
_FORK_PATIENCE_S = 30.0
_SPAWNS_IN_FLIGHT = 16

_READ_AT_IMPORT = (
    *("PYTHON", "LD_", "DYLD_", "GLIBC_", "MALLOC_", "LANG", "LC_", "TZ", "TMP", "TEMP", "HOME", "SSL_CERT_"),
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "BLIS_", "NPY_", "NUMPY_", "NUMEXPR_", "SCIPY_", "SKLEARN_"),
    *("PANDAS_", "ARROW_", "JE_ARROW_", "TORCH", "PYTORCH_", "ATEN_", "ONEDNN_", "DNNL_", "CUDA_"),
    *("PYARROW_", "FSSPEC_", "JOBLIB_", "LOKY_", "PATSY_", "SM_FORMULA_", "WRAPT_", "SYMPY_", "MPMATH_"),
    *("KINETO_", "FX_", "AOT", "INDUCTOR_", "CUTLASS_", "CXX"),
)
"""Variables that the interpreter or a preloaded module has read by the time of a fork."""


class Owner(Protocol):
    """The node, as far as the launcher needs it."""

    relays: dict[Job, Relay]

    def next_client_id(self) -> bytes: ...

    def prepare(self, flavor: Flavor, then: Callable[[str | None], None]) -> None:
        """Call `then` once the files that such a worker needs are here, or with why they cannot be."""

    def setup_for(self, worker: Worker) -> Setup: ...

    def on_messages(self, client: Worker, messages: list[ToNode]) -> None: ...

    def on_worker_exit(self, worker: Worker, how: str) -> None: ...


@dataclass
class Process:
    worker: Worker
    link: Link
    channel: TaskChannel
    server: Server | None = None
    cause: str | None = None
    """Why the node killed it, where that says more than the signal does."""


class ProcessLauncher:
    def __init__(self, node: Owner, loop: Loop, store: tuple[int, int], first: ServerProcess) -> None:
        self._node, self._loop, self._store = node, loop, store
        self.servers = Servers(loop, first, self._on_news)
        self.processes: dict[bytes, Process] = {}
        self.retired: set[Worker] = set()
        self._unprepared: dict[bytes, Process] = {}
        self._to_fork: OrderedDict[bytes, Process] = OrderedDict()
        self._to_exec: OrderedDict[bytes, Process] = OrderedDict()
        self._in_flight: set[bytes] = set()
        self._forked_at: dict[bytes, float] = {}
        self._kill_at: dict[bytes, float] = {}
        self._may_fork = sys.platform == "linux" and os.environ.get("SKATE_START_METHOD") != "exec"

    def on_imported(self, client: Client, modules: list[str]) -> None:
        """What a fresh interpreter has imported says nothing of what forked workers will need."""
        if self._may_fork and not (isinstance(client, Worker) and _needs_exec(client.flavor)):
            self.servers.want(modules)

    def preload_for(self, job: Job) -> None:
        if self._may_fork:
            self.servers.preload(job.preloads)

    def start(self, flavor: Flavor) -> Worker:
        if not _needs_exec(flavor):
            self.preload_for(flavor.job)
        link, channel = Link(self._loop), TaskChannel(self._loop)
        worker = Worker(self._node.next_client_id(), flavor, link, channel)
        channel.put(LogLevels(flavor.job.log_levels))
        self.processes[worker.id] = self._unprepared[worker.id] = Process(worker, link, channel)
        self._node.prepare(flavor, partial(self._on_prepared, worker.id))
        return worker

    def _on_prepared(self, id: bytes, problem: str | None) -> None:
        if (process := self._unprepared.pop(id, None)) is None:
            return
        if problem is None:
            (self._to_exec if _needs_exec(process.worker.flavor) else self._to_fork)[id] = process
            self._spawn_more()
        else:
            self._loop.call_soon(partial(self._on_news, Exited(id, problem)))

    def retire(self, worker: Worker) -> None:
        if worker.id not in self.processes or worker.is_ending:
            return
        self.retired.add(worker)
        if not worker.is_up:
            self.kill(worker)
            return
        worker.is_ending = True
        worker.channel.put(Exit())
        self._kill_at[worker.id] = time.monotonic() + _GRACE_S

    def kill(self, worker: Worker, cause: str | None = None) -> None:
        if (process := self.processes.get(worker.id)) is None:
            return
        worker.is_ending, process.cause = True, process.cause or cause
        if process.server is not None:
            process.server.link.put(Stop(worker.id))
        elif any(queue.pop(worker.id, None) for queue in (self._to_fork, self._to_exec, self._unprepared)):
            self._loop.call_soon(partial(self._on_news, Exited(worker.id, "was not needed after all.")))

    def tick(self, now: float, has_spare_cpu: bool) -> None:
        self.servers.tick(now, has_spare_cpu)
        self._spawn_more()
        for id in [id for id, deadline in self._kill_at.items() if now > deadline]:
            del self._kill_at[id]
            self.kill(self.processes[id].worker)
        for id, forked_at in list(self._forked_at.items()):
            if (worker := self.processes[id].worker).is_up:
                del self._forked_at[id]
            elif now - forked_at > _FORK_PATIENCE_S:
                self._may_fork = False
                self.kill(worker, "hung after it was forked.")

    def _spawn_more(self) -> None:
        """A fresh interpreter has nothing to gain from waiting for a preload."""
        while len(self._in_flight) < _SPAWNS_IN_FLIGHT and (
            self._to_exec or (self._to_fork and not self.servers.is_preloading())
        ):
            id, process = (self._to_exec or self._to_fork).popitem(last=False)
            try:
                self._spawn(process)
            except OSError as error:
                how = f"could not be started: {error}. Check the limits that `ulimit -a` shows."
                self._loop.call_soon(partial(self._on_news, Exited(id, how)))

    def _spawn(self, process: Process) -> None:
        worker, server = process.worker, self.servers.serving()
        with contextlib.ExitStack() as undo:

            def connect(link: Link) -> int:
                ours, theirs = socket.socketpair()
                link.attach(ours)
                return own(theirs.detach())

            def pipe(is_error: bool) -> int:
                reading, writing = os.pipe()
                self._node.relays[worker.job].follow(reading, is_error)
                return own(writing)

            def own(descriptor: int) -> int:
                undo.callback(os.close, descriptor)
                return descriptor

            link, channel = connect(process.link), connect(process.channel)
            tickets, store = own(process.channel.open_pipe()), [own(os.dup(each)) for each in self._store]
            descriptors = WorkerDescriptors(link, channel, tickets, pipe(False), pipe(True), *store)
            undo.pop_all()
        process.link.listen(ToNode, partial(self._node.on_messages, worker), partial(self._on_link_end, worker))
        by_exec = not self._may_fork or _needs_exec(worker.flavor)
        server.link.give(list(descriptors))
        server.link.put(Spawn(self._node.setup_for(worker), by_exec))
        server.workers.add(worker.id)
        process.server = server
        self._in_flight.add(worker.id)
        if not by_exec:
            self.servers.note_fork()
            self._forked_at[worker.id] = time.monotonic()

    def _on_link_end(self, worker: Worker) -> None:
        """Usually the process is exiting. If it is not, it is of no more use."""
        self._kill_at.setdefault(worker.id, time.monotonic() + 1)

    def _on_news(self, news: Spawned | Exited) -> None:
        self._in_flight.discard(news.worker)
        process = self.processes[news.worker]
        worker = process.worker
        if isinstance(news, Spawned):
            worker.pid = news.pid
        else:
            worker.is_ending = True
            while process.link.read():  # it may have finished tasks just before it died
                pass
            how = process.cause or news.how
            self._node.on_worker_exit(worker, f"{how}\n{news.stack}".strip())
            process.link.close()
            process.channel.close()
            self.retired.discard(worker)
            for table in (self.processes, self._kill_at, self._forked_at):
                table.pop(worker.id, None)
        self._spawn_more()


def _needs_exec(flavor: Flavor) -> bool:
    return bool(flavor.gpus or flavor.env.pip) or any(
        name.startswith(_READ_AT_IMPORT) for name, _ in flavor.env.env_vars
    )
