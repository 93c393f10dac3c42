"""The fork server: the parent of workers. It only imports and forks, and must never have a second thread.

Its arguments are its node's socket and process id. To have more modules, it forks a copy of itself that imports them
while it goes on serving. When its node has gone, for whatever reason, it ends every process below it.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import select
import shutil
import signal
import socket
import sys
from collections import deque
from collections.abc import Container
from typing import NamedTuple

from skate import _processes
from skate._wire.framing import READ_BYTES, Decoder, frame
from skate._wire.launch import (
    PRELOADABLE,
    Branch,
    Branched,
    Exited,
    Serving,
    Setup,
    Spawn,
    Spawned,
    Stop,
    ToServer,
    WorkerDescriptors,
    crash_file,
)
from skate._worker import birth

_WHILE_IMPORTING = {
    "OMP_NUM_THREADS": "1",
    "JE_ARROW_MALLOC_CONF": "background_thread:false",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
}
_MOST_DESCRIPTORS = 253
_STACK_CHARS = 20_000


class NewServer(NamedTuple):
    connection: socket.socket
    modules: list[str]


class NewWorker(NamedTuple):
    spawn: Spawn
    descriptors: WorkerDescriptors
    server: int


def main() -> None:
    descriptor, node = map(int, sys.argv[1:])
    del sys.argv[1:]
    os.umask(0o077)
    role: NewServer | NewWorker | None = NewServer(socket.socket(fileno=descriptor), [])
    set_on_import: dict[str, str] = {}
    while isinstance(role, NewServer):
        _processes.adopt_orphans()
        _processes.die_with(node)
        gc.disable()  # importing makes little garbage, and looking for it takes a third of the time
        set_on_import |= _preload(role.modules)
        _processes.outlive_parent()
        gc.freeze()  # or the collector would touch, and so copy, every page in each child
        gc.enable()
        role = Server(role.connection).serve()
    if role is not None:
        birth.become_worker(*role, set_on_import)
    os._exit(0)


def _preload(modules: list[str]) -> dict[str, str]:
    """Return the variables that the modules set. A worker that starts afresh must not inherit them."""
    original = dict(os.environ)
    os.environ.update(_WHILE_IMPORTING)
    for name in modules:
        importlib.import_module(name)
    added = {name: os.environ[name] for name in os.environ.keys() - original.keys() - _WHILE_IMPORTING.keys()}
    os.environ.clear()
    os.environ.update(original)
    if modules and sys.platform == "linux" and len(os.listdir("/proc/self/task")) > 1:
        print(f"Importing {modules} started a thread, so workers will import them themselves.", file=sys.stderr)
        os._exit(1)  # `sys.exit` would wait for the thread
    return added


class Server:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._workers: dict[int, Setup] = {}
        self._pids: dict[bytes, int] = {}
        self._descriptors: deque[int] = deque()
        self._woken, self._waker = socket.socketpair()

    def serve(self) -> NewServer | NewWorker | None:
        """Return in each child with what it is to become, and in the server when its node has gone."""
        self._waker.setblocking(False)
        signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        decoder = Decoder[ToServer](ToServer)
        poll = select.poll()
        poll.register(self._connection, select.POLLIN)
        poll.register(self._woken, select.POLLIN)
        with contextlib.suppress(ConnectionError):
            self._tell(Serving([name for name in PRELOADABLE if name in sys.modules]))
            while True:
                ready = dict(poll.poll())
                if self._woken.fileno() in ready:
                    self._woken.recv(READ_BYTES)
                    self._reap()
                if self._connection.fileno() in ready:
                    chunk, descriptors, *_ = socket.recv_fds(self._connection, READ_BYTES, _MOST_DESCRIPTORS)
                    if not chunk:
                        break
                    self._descriptors += descriptors
                    for message in decoder.feed(chunk):
                        if isinstance(message, Stop):
                            self._stop(message.worker)
                        elif role := self._fork(message) if isinstance(message, Spawn) else self._branch(message):
                            return role
        for worker in self._pids:
            self._stop(worker)
        self._clear_after(list(self._workers), ())
        return None

    def _fork(self, spawn: Spawn) -> NewWorker | None:
        worker, server = spawn.setup.welcome.client, os.getpid()
        descriptors = WorkerDescriptors(*(self._descriptors.popleft() for _ in WorkerDescriptors._fields))
        try:
            pid = os.fork()
        except OSError as error:
            self._tell(Exited(worker, f"could not be started: {error}."))
        else:
            if pid == 0:
                self._leave()
                return NewWorker(spawn, descriptors, server)
            self._workers[pid], self._pids[worker] = spawn.setup, pid
            self._tell(Spawned(worker, pid))
        for descriptor in descriptors:
            os.close(descriptor)
        return None

    def _branch(self, branch: Branch) -> NewServer | None:
        connection = socket.socket(fileno=self._descriptors.popleft())
        if not _processes.fork_sibling():
            connection.close()
            return None
        self._leave()
        with contextlib.suppress(ConnectionError):  # the node has gone, and this will follow it
            connection.sendall(frame([Branched(os.getpid())]))
        return NewServer(connection, branch.modules)

    def _leave(self) -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for end in (self._connection, self._woken, self._waker):
            end.close()
        for descriptor in self._descriptors:
            os.close(descriptor)

    def _stop(self, worker: bytes) -> None:
        if (pid := self._pids.get(worker)) is not None:
            os.kill(pid, signal.SIGKILL)

    def _reap(self) -> None:
        ended: dict[int, Exited] = {}
        with contextlib.suppress(ChildProcessError):
            while (found := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = found
                if (setup := self._workers.get(pid)) is not None:
                    worker, how = setup.welcome.client, _processes.describe_exit(os.waitstatus_to_exitcode(status))
                    stack = _take_text(crash_file(setup.welcome.session_dir, worker))
                    ended[pid] = Exited(worker, f"{how}.{self._folder_note(setup)}", stack)
        self._clear_after(list(ended), self._workers.keys() - ended.keys(), *ended.values())

    def _clear_after(self, pids: list[int], spared: Container[int], *news: Exited) -> None:
        """End what these workers started, then tell the node, and then remove their temporary files."""
        _processes.kill_strays(spared)
        for pid in pids:
            _processes.kill_group(pid)  # where the system does not list a process's children
        setups = [self._workers.pop(pid) for pid in pids]
        with contextlib.suppress(ConnectionError):  # the node has gone, as the next read will show
            self._tell(*news)
        for setup in setups:
            del self._pids[setup.welcome.client]
            shutil.rmtree(birth.scratch_folder_of(setup), ignore_errors=True)

    def _folder_note(self, setup: Setup) -> str:
        """A worker that cannot enter its program's folder stays in this process's."""
        if setup.env.working_dir or os.path.isdir(setup.cwd):
            return ""
        return f" {note}" if (note := _processes.deleted_folder_note()) else ""

    def _tell(self, *messages: object) -> None:
        self._connection.sendall(frame(messages))


def _take_text(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            os.unlink(path)
            return file.read(_STACK_CHARS)
    except OSError:
        return ""
