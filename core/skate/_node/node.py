"""A running node: the deciding core, with the sockets, processes, files and clock around it."""

from __future__ import annotations

import contextlib
import os
import resource
import shutil
import socket
import time
from collections.abc import Callable
from functools import cached_property, partial
from itertools import count
from typing import TYPE_CHECKING, Any

from skate._node import machine, pressure
from skate._node.clients import Client, Flavor, Job, Worker
from skate._node.core import Core
from skate._node.gpus import find_gpus
from skate._node.launcher import ProcessLauncher
from skate._node.logs import DriverSink, Relay
from skate._node.loop import Link, Loop
from skate._node.memory import MemoryWatch
from skate._node.meters import Meters
from skate._node.questions import Questions
from skate._node.resources import Pool
from skate._node.server_process import ServerProcess
from skate._node.store import Store
from skate._wire import ids
from skate._wire import messages as m
from skate._wire.launch import JobConfig, NodeConfig, Setup, Welcome, scratch_folder

if TYPE_CHECKING:
    from skate._node.observing.observers import Observers

_TICK_S = 0.1
_SHUTDOWN_GRACE_S = 2.0
_LAST_OUTPUT_S = 60.0
_UNREAD_ERRORS_QUIET_S = 5.0


class Node:
    """The whole of a private cluster. One of several extends it."""

    def __init__(self, config: NodeConfig, server: ServerProcess, is_head: bool = True) -> None:
        self.config = config
        self.relays: dict[Job, Relay] = {}
        self._id = os.urandom(ids.NODE_BYTES)
        self._cluster_address, self._head = config.address, b""
        self._client_numbers = count(1)
        self._descriptor_limit = _raise_descriptor_limit()
        self._umask = os.umask(0o077)
        self.loop = Loop()
        self._memory = MemoryWatch(config.memory_limit, self._worker_pids, self._report_shortage)
        self._victim: Worker | None = None
        self._relieved_at = 0.0
        self._unread_error_at: dict[tuple[Job, str], float] = {}
        self._is_stopping = False
        self.exit_code = 0

        capacity = self._capacity = config.store_bytes or int(self._memory.total * machine.STORE_SHARE)
        if capacity > self._memory.total:
            raise ValueError(
                f"object_store_memory is {capacity:,} bytes, but this machine or container has only "
                f"{self._memory.total:,}. Lower it. Objects that do not fit go to disk."
            )
        self._pool = _measure(config, self._memory.total - capacity, is_head)
        self.core = self._make_core()
        self._store = Store(self.core.objects, self.loop.call_soon, capacity, config.spill_dir, config.spill_quota)
        self._launcher = ProcessLauncher(self, self.loop, self._store.descriptors, server)
        self._questions = Questions(self.core, self._store, self._id.hex(), config.address)
        self.core.tasks.history.clock = time.monotonic
        self._drivers_here: set[Client] = set()
        self._meters = Meters()
        self._handlers: dict[type, Callable[[Any, Any], object]] = self.core.handlers | {
            m.Ask: self._questions.on_ask,
            m.Imported: self._on_imported,
            m.LogLevels: self._on_log_levels,
            m.Measured: self._meters.on_measured,
            m.Probed: lambda client, probed: self._observers.probes.on_probed(client, probed),
        }
        self.loop.accept(config.session_dir, "observers", lambda link: self._observers.add(link))

    @cached_property
    def _observers(self) -> Observers:
        """Most nodes are never observed, and so need not import this."""
        from skate._node.observing.observers import Observers
        from skate._node.observing.view import View

        parts = self._store, self._launcher.processes, self._drivers_here, self._meters, self._memory
        return Observers(View(self._id, self.config, self.core, *parts), self.loop, self._answer_observer)

    def _answer_observer(self, question: m.Question, then: Callable[[object], None]) -> None:
        then(self._questions.read(question))

    def _make_core(self) -> Core:
        return Core.private(self._id.hex(), self._pool, self, self._on_unread_error)

    def add_driver(self, link: Link, config: JobConfig) -> Client:
        id = self.next_client_id()
        ours, theirs = socket.socketpair()
        relay = Relay(self.log_file(id.hex()), DriverSink(ours, config.log_to_driver))
        job = Job(id.hex(), config, relay.warn)
        self.relays[job] = relay
        self._drivers_here.add(driver := Client(id, job, link))
        if config.entrypoint:
            self.core.tasks.history.note_driver(job.id, config.pid, config.entrypoint)
        link.listen(m.ToNode, partial(self.on_messages, driver), partial(self._on_driver_gone, driver))
        link.give([*map(os.dup, self._store.descriptors), theirs.detach()])
        link.put(self._welcome(driver))
        return driver

    def log_file(self, job: str) -> str:
        return f"{self.config.session_dir}/logs/job-{job}.log"

    def _on_driver_gone(self, driver: Client) -> None:
        self.stop()

    def run(self, parent: int | None) -> None:
        self._memory.start()
        core = self.core
        throttle = core.scheduler.throttle
        core.now = next_tick = time.monotonic()
        while not self._is_stopping:
            self._exchange(min(next_tick, throttle.wake_at) - core.now)
            now = core.now = time.monotonic()
            if now >= next_tick:
                next_tick = now + _TICK_S
                self._tick(now)
                if parent not in (None, os.getppid()):  # a child that it forked can keep its socket open
                    self.stop()
            if now >= throttle.wake_at:
                core.scheduler.is_dirty = True
            if not self._is_stopping:
                core.settle()
        self._shut_down()

    def _exchange(self, timeout: float) -> None:
        """Send what has been decided, and handle what comes next."""
        self.loop.flush()
        self._await_news(timeout)

    def _has_spare_cpu(self) -> bool:
        return self._pool.free.get("CPU", m.UNITS) >= m.UNITS

    def _await_news(self, timeout: float) -> None:
        if self._has_spare_cpu():
            self.loop.poll_eagerly(timeout)
        else:
            self.loop.poll(timeout)

    def stop(self) -> None:
        self._is_stopping = True

    def _tick(self, now: float) -> None:
        self.core.tick()
        self._launcher.tick(now, self._has_spare_cpu())
        self._store.tick(now, self._memory.is_short)
        if "_observers" in vars(self):
            self._observers.tick(now)

    def _shut_down(self) -> None:
        """Workers with nothing to do get a moment to run their exit handlers."""
        self._handlers = {}
        with contextlib.suppress(OSError):
            os.unlink(f"{self.config.session_dir}/observers")
        launcher = self._launcher
        for process in list(launcher.processes.values()):
            (launcher.kill if process.worker.queue else launcher.retire)(process.worker)
        deadline = time.monotonic() + _SHUTDOWN_GRACE_S
        while launcher.processes and (remaining := deadline - time.monotonic()) > 0:
            self.loop.flush()
            self.loop.poll(remaining)
        launcher.servers.shutdown()
        shutil.rmtree(scratch_folder(self.config.session_dir), ignore_errors=True)
        self._release_copies()
        for relay in self.relays.values():
            relay.close()
        deadline = time.monotonic() + _LAST_OUTPUT_S
        for relay in self.relays.values():
            relay.wait(deadline - time.monotonic())

    def _release_copies(self) -> None:
        if not os.path.isdir(f"{self.config.session_dir}/packages"):  # most programs ship nothing
            return
        from skate._cluster import copies

        with contextlib.suppress(OSError):  # whoever prunes this session tries again
            moved = copies.release_all(self.config.session_dir)
            for job in self.relays:
                for folder in moved.get(job.id, ()):
                    job.warn(copies.announce(folder))

    # For the core, which is made before the launcher

    def start(self, flavor: Flavor) -> Worker:
        return self._launcher.start(flavor)

    def retire(self, worker: Worker) -> None:
        self._launcher.retire(worker)

    def kill(self, worker: Worker) -> None:
        self._launcher.kill(worker)

    # For the launcher

    def next_client_id(self) -> bytes:
        return ids.client_id(self._id, next(self._client_numbers))

    def prepare(self, flavor: Flavor, then: Callable[[str | None], None]) -> None:
        then(None)

    def setup_for(self, worker: Worker) -> Setup:
        job, env, gpus, threads = worker.flavor
        return Setup(
            self._welcome(worker),
            job.config.sys_path,
            job.config.cwd,
            job.config.aliases_ray,
            env,
            gpus if self._pool.total_gpus else None,
            threads,
            self._descriptor_limit,
            self._umask,
        )

    def on_messages(self, client: Client, messages: list[m.ToNode]) -> None:
        if handlers := self._handlers:
            for message in messages:
                handlers[type(message)](client, message)

    def on_worker_exit(self, worker: Worker, how: str) -> None:
        self._meters.on_exit(worker)
        if worker is self._victim:
            self._victim, self._relieved_at = None, time.monotonic()
        if not self._is_stopping:
            self._store.forget(worker)
            self.core.on_worker_exit(worker, how, was_retired=worker in self._launcher.retired)

    def _welcome(self, client: Client) -> Welcome:
        job, config = client.job, self.config
        return Welcome(
            client.id,
            job.id,
            self._id.hex(),
            job.config.namespace,
            config.session_dir,
            config.spill_dir,
            self._cluster_address,
            config.address,
            self._head,
        )

    def _on_imported(self, client: Client, imported: m.Imported) -> None:
        if not imported.are_awaited:
            self._launcher.on_imported(client, imported.modules)
            return
        client.job.preloads |= set(imported.modules)
        if self._pool.total.get("CPU"):  # otherwise the workers will probably be elsewhere
            self._launcher.preload_for(client.job)

    def _on_log_levels(self, client: Client, levels: m.LogLevels) -> None:
        self.set_log_levels(client.job, levels.levels)

    def set_log_levels(self, job: Job, levels: dict[str, int]) -> None:
        job.log_levels = levels
        for process in self._launcher.processes.values():
            if process.worker.job is job:
                process.channel.put(m.LogLevels(levels))

    def _on_unread_error(self, job: Job, failure: m.Failure) -> None:
        if failure.on_purpose or os.environ.get("RAY_IGNORE_UNHANDLED_ERRORS") == "1":
            return
        now, source = self.core.now, (job, failure.function or failure.kind)
        if source not in self._unread_error_at:
            job.warn(f"Unhandled error, whose ref was dropped before anything read it:\n{failure.text}")
            self._unread_error_at[source] = now
        self._unread_error_at = {
            key: at for key, at in self._unread_error_at.items() if now - at < _UNREAD_ERRORS_QUIET_S
        }

    # From the thread that watches memory

    def _worker_pids(self) -> list[int]:
        return [pid for process in list(self._launcher.processes.values()) if (pid := process.worker.pid)]

    def _report_shortage(self, usage: dict[int, int], shortage: str) -> None:
        self.loop.call_soon(partial(self._relieve, usage, shortage, time.monotonic()))

    def _relieve(self, usage: dict[int, int], shortage: str, measured_at: float) -> None:
        """One at a time, and only on figures from after the last one has gone."""
        if self._victim is None and measured_at > self._relieved_at + _TICK_S and not self._is_stopping:
            workers = (process.worker for process in self._launcher.processes.values())
            by_worker = {worker: usage[worker.pid] for worker in workers if worker.pid in usage}
            if not any(worker.is_ending for worker in by_worker):
                victim = pressure.relieve(self.core.scheduler, by_worker, shortage)
                self._victim = victim if victim is not None and victim.is_ending else None


def _measure(config: NodeConfig, memory: int, is_head: bool) -> Pool:
    gpus, model = find_gpus(config.num_gpus)
    amounts = {
        "CPU": machine.cpu_count() if config.num_cpus is None else config.num_cpus,
        "GPU": len(gpus),
        "memory": memory if config.memory is None else config.memory,
        **({f"accelerator_type:{model}": 1} if model else {}),
        f"node:{config.address}": 1,
        "node:__internal_head__": int(is_head),
        **config.resources,
    }
    total = {name: round(amount * m.UNITS) for name, amount in amounts.items() if amount}
    return Pool(total, dict.fromkeys(gpus, m.UNITS))


def _raise_descriptor_limit() -> int:
    """The node has six descriptors for each worker. Return the limit that it had, which workers keep."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 10_240) if hard == resource.RLIM_INFINITY else hard, hard))
    return soft
