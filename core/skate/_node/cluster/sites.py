"""What a job has on one node, from opening to closing: its workers, its packages and the path of its output."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from skate._node.clients import Job
from skate._node.cluster.core import ClusterCore
from skate._node.cluster.output import RemoteSink
from skate._node.cluster.packages import Packages
from skate._node.cluster.peers import Peer
from skate._node.launcher import ProcessLauncher
from skate._node.logs import Relay
from skate._node.node import Node
from skate._wire import peers as p
from skate._wire.launch import JobConfig

_LAST_CALLS_S = 2.0
_UNSENT_CALLS_S = 30.0


class NodeSite:
    def __init__(self, node: Node) -> None:
        self._node = node
        # The core is made with its site, and these after it.
        self.core: ClusterCore
        self.launcher: ProcessLauncher
        self.packages: Packages
        self._sinks: dict[str, RemoteSink] = {}
        self._closing: dict[Job, Callable[[], object]] = {}

    def open_job(self, id: str, config: JobConfig, prints_to: str) -> Job:
        sink = RemoteSink(self._node.loop, self.core.jobs.origin(prints_to), prints_to, id, config.log_to_driver)
        relay = Relay(self._node.log_file(id), sink)
        job = Job(id, config, relay.warn)
        self._node.relays[job], self._sinks[id] = relay, sink
        return job

    def derive_job(self, parent: Job) -> Job:
        job = self.open_job(self._node.next_client_id().hex(), parent.config, parent.id)
        job.log_levels, job.sources = parent.log_levels, parent.sources
        self.packages.used_by[job.id] = set(self.packages.used_by.get(parent.id, ()))
        self.core.jobs.add(job)
        return job

    def set_log_levels(self, job: Job, levels: dict[str, int]) -> None:
        self._node.set_log_levels(job, levels)

    def close_job(self, job: Job, then: Callable[[], object]) -> None:
        self._closing[job] = then
        for process in list(self.launcher.processes.values()):
            if (worker := process.worker).job is job:
                self.core.scheduler.idle.discard(worker)
                (self.launcher.kill if worker.queue else self.launcher.retire)(worker)
        self._close_if_empty(job)

    def on_worker_exit(self, job: Job) -> None:
        if job in self._closing:
            self._node.loop.call_soon(partial(self._close_if_empty, job))

    def _close_if_empty(self, job: Job) -> None:
        if job not in self._closing or any(one.worker.job is job for one in self.launcher.processes.values()):
            return
        then = self._closing.pop(job)
        self.core.objects.release_all(job)
        if (sink := self._sinks.get(job.id)) is not None:
            sink.on_closed = lambda: (self._sinks.pop(job.id, None), then())
        self.packages.clear(job, lambda: self._node.relays.pop(job).close())

    def tick(self, now: float) -> None:
        """Only a driver's own node waits on the clock."""

    # Output

    def on_printed(self, peer: Peer, printed: p.Printed) -> None:
        shown = partial(peer.put, p.Shown(printed.sender))
        if (part := self.core.jobs.parts.get(printed.job)) is None:
            shown()
        else:
            self._node.relays[part.job].pass_on(printed.output, partial(self._node.loop.call_soon, shown))

    def on_shown(self, peer: Peer, shown: p.Shown) -> None:
        if (sink := self._sinks.get(shown.sender)) is not None:
            sink.allow_more()

    def on_death(self, dead: Peer) -> None:
        for sink in self._sinks.values():
            if sink.origin is dead:
                sink.allow_more()

    def stop_sending(self) -> None:
        for sink in self._sinks.values():
            sink.origin.is_alive = False
            sink.allow_more()


class DriversOwnSite(NodeSite):
    """A driver's own node ends with its job, once the job's last calls have reached their actors."""

    _ended: tuple[Job, float] | None = None
    _leave_at = 0.0

    def close_job(self, job: Job, then: Callable[[], object]) -> None:
        now = self.core.now
        self._ended, self._leave_at = (job, now), now + _LAST_CALLS_S
        self.tick(now)

    def tick(self, now: float) -> None:
        if self._ended is None:
            return
        job, ended_at = self._ended
        calls = self.core.tasks.unfinished.values()
        unsent = [call for call in calls if call.away is None]
        if unsent and now < ended_at + _UNSENT_CALLS_S:
            self._leave_at = now + _LAST_CALLS_S
        elif not calls or now > self._leave_at:
            if unsent:
                job.warn(
                    f"{len(unsent):,} calls, the first to {unsent[0].work.name}(), were dropped: their actors had not "
                    f"started {_UNSENT_CALLS_S:g} s after the program ended. Wait for the results before it ends."
                )
            self._node.stop()
