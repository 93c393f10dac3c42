"""A running node among others: the deciding core, with the network and the drivers' socket around it."""

from __future__ import annotations

import contextlib
import selectors
import socket
import sys
import time
from collections.abc import Callable
from functools import partial

from skate._cluster import records
from skate._head.head import Head
from skate._node.clients import Client, Flavor, Job, Worker
from skate._node.cluster import questions
from skate._node.cluster.copies import StoreCopies
from skate._node.cluster.core import ClusterCore
from skate._node.cluster.output import RemoteSink
from skate._node.cluster.packages import Packages
from skate._node.cluster.peers import Peer
from skate._node.cluster.sockets import Sockets
from skate._node.cluster.sources import Sources
from skate._node.cluster.transfers import Transfers
from skate._node.cluster.transport import SILENCE_S, Transport
from skate._node.logs import Relay
from skate._node.loop import Link
from skate._node.node import Node
from skate._node.server_process import ServerProcess
from skate._wire import messages as m
from skate._wire import peers as p
from skate._wire.launch import JobConfig, Membership, NodeConfig

_FAREWELL_S = 1.0
_LAST_CALLS_S = 2.0
_UNSENT_CALLS_S = 30.0


class ClusterNode(Node):
    core: ClusterCore

    def __init__(self, config: NodeConfig, membership: Membership) -> None:
        self._membership = membership
        self._transfers = Transfers()
        self._copies = StoreCopies(self._transfers)
        super().__init__(config, ServerProcess(), is_head=membership.head is None)
        core, peers = self.core, self.core.peers
        self._copies.store, self._copies.peers, self._transport.peers = self._store, peers, peers
        self._store.on_shortage = self._copies.drop_spares
        self._packages = Packages(config.session_dir, self.loop, peers, core.jobs, self._transfers)
        self._sinks: dict[str, RemoteSink] = {}
        self._closing: dict[Job, Callable[[], object]] = {}
        self._drivers: set[Client] = set()
        self._leaving: tuple[Job, float] | None = None
        self._leave_at = 0.0
        self._is_cut_off = False
        self.on_admitted: Callable[[records.Record], object] = lambda record: None

        self._handlers |= {m.Ask: self._on_ask, m.LogLevels: core.handlers[m.LogLevels]}
        core.store_used = lambda: self._store.arena.allocator.used
        core.on_departure.append(self._on_departure)
        core.peer_handlers |= {
            p.Admitted: partial(self._on_admitted, core.peer_handlers[p.Admitted]),
            p.Read: Sources(self.loop, core.objects, self._store, self._packages, self._transport).on_read,
            p.Unreadable: lambda peer, news: self._transfers.on_unreadable(news.transfer),
            p.Obsolete: lambda peer, news: self._copies.drop_spare(news.blob),
            p.Printed: self._on_printed,
            p.Shown: self._on_shown,
        }
        self._as_head = Head(core, self._derive_job) if membership.head is None else None
        if self._as_head is not None:
            self._as_head.slow_answers |= {p.KeepPackage: self._packages.keep, p.MeasurePackage: self._packages.measure}

    def _make_core(self) -> ClusterCore:
        membership, pool = self._membership, self._pool
        self._transport = Transport(Sockets(self.loop, membership.token), self)
        port = None if membership.listen is None else self._transport.listen(*membership.listen)
        gpus = list(pool.total_gpus)
        me = p.Member(self._id, self.config.address, port, socket.gethostname(), pool.total, gpus, self._capacity)
        return ClusterCore(me, pool, self, self, self._copies, self._on_unread_error)

    # Joining and leaving

    def join(self, is_wanted: Callable[[], bool]) -> None:
        if (head := self._membership.head) is not None:
            self._transport.join(*head, self._membership.patience_s, is_wanted)

    def _on_admitted(self, note: Callable[[Peer, p.Admitted], object], head: Peer, admitted: p.Admitted) -> None:
        note(head, admitted)
        if self._id not in admitted.nodes:
            return
        members, config = self.core.peers.members, self.config
        host, port = self._membership.head or (config.address, members[self._id].port)
        self._head, self._cluster_address = head.id, f"{host}:{port}"
        with records.drivers_socket(config.session_dir) as (listener, name):
            listener.bind(name)
        listener.listen(128)
        listener.setblocking(False)
        self.loop.selector.register(listener, selectors.EVENT_READ, partial(self._accept, listener))
        port = members[self._id].port
        record = records.Record(
            "driver" if port is None else "node" if self._as_head is None else "head",
            self._cluster_address,
            config.address if port is None else f"{config.address}:{port}",
            config.session_dir,
            self._id.hex(),
            self._membership.parent,
        )
        records.publish(record)
        self.on_admitted(record)

    def on_join(self, member: p.Member) -> None:
        assert self._as_head is not None
        self._as_head.members.join(member)

    def on_silence(self, node: bytes) -> None:
        if self._as_head is None:
            self.on_turned_away(f"The head at {self._cluster_address} has not been heard from for {SILENCE_S:g} s.")
        else:
            self._as_head.members.remove(node, f"was not heard from for {SILENCE_S:g} s, and was declared dead")

    def on_turned_away(self, why: str) -> None:
        if not self._is_stopping:
            self._log(why)
            self._tell_drivers(why)
            self.exit_code, self._is_cut_off = 1, True
            self.stop()

    def _on_departure(self, dead: Peer, why: str) -> None:
        self._transport.forget(dead.id)
        self._transfers.on_death(dead)
        for sink in self._sinks.values():
            if sink.origin is dead:
                sink.allow_more()
        self._log(why)

    def on_packet(self, peer: Peer, packet: p.Packet) -> None:
        if packet.messages and type(last := packet.messages[-1]) is p.Left and last.node == peer.id:
            self.on_turned_away(f"The head at {self._cluster_address} was stopped.")
        elif not self._is_stopping:
            self.core.now = time.monotonic()
            self.core.on_packet(peer, packet)

    def _tell_drivers(self, why: str) -> None:
        text = f"{why} The program has no cluster now. Call skate.shutdown() and skate.init() to begin again."
        while self._drivers:
            self._drivers.pop().link.put(m.Ended(m.Failure("NodeDiedError", text)))

    def _shut_down(self) -> None:
        peers, transport = self.core.peers, self._transport
        self._handlers = {}
        self._tell_drivers(f"This program's node, {self._id.hex()}, was stopped.")
        transport.acknowledge_all()
        if self._as_head is None:
            self.core.guests.announce_stop()
        else:
            for node in peers.members:
                peers.get(node).put(p.Left(self._id, ""))
        if not self._is_cut_off:
            self._deliver()
        if not self._is_cut_off and self._as_head is None:
            peers.head.put(p.Leaving())  # last, since the others ignore a node that has left
            self._deliver()
        for sink in self._sinks.values():
            sink.origin.is_alive = False
            sink.allow_more()
        self.loop.flush()
        super()._shut_down()

    def _deliver(self) -> None:
        transport, deadline = self._transport, time.monotonic() + _FAREWELL_S
        transport.flush(time.monotonic())
        while not transport.has_delivered_all() and (remaining := deadline - time.monotonic()) > 0:
            if not transport.sockets.read_touched():
                self.loop.poll(remaining)

    @staticmethod
    def _log(text: str) -> None:
        with contextlib.suppress(OSError):
            print(time.strftime("%Y-%m-%d %H:%M:%S"), text, file=sys.stderr, flush=True)

    # The loop

    def _exchange(self, timeout: float) -> None:
        self._transport.flush(self.core.now)
        self.loop.flush()
        if self._transport.sockets.read_touched():
            self.loop.poll(0)
        elif self._transport.is_hauling(self.core.now):
            self.loop.poll(timeout)
        else:
            self._await_news(timeout)

    def _tick(self, now: float) -> None:
        super()._tick(now)
        self._transport.tick(now)
        self._transfers.tick(now)
        self._copies.drop_spares(now)
        if self._as_head is not None:
            self._as_head.tick()
        if self._leaving is not None:
            self._leave_if_done(*self._leaving, now)

    # Drivers and jobs

    def _accept(self, listener: socket.socket, events: int) -> None:
        with contextlib.suppress(OSError):
            link = Link(self.loop)
            link.attach(listener.accept()[0])
            link.listen(JobConfig, partial(self._on_greeting, link), lambda: None)

    def _on_greeting(self, link: Link, configs: list[JobConfig]) -> None:
        if configs and not self._is_stopping:
            driver = self.add_driver(link, configs[0])
            self._drivers.add(driver)
            self.core.jobs.add(driver.job)

    def _on_driver_gone(self, driver: Client) -> None:
        self._drivers.discard(driver)
        if not self._is_stopping:
            self._store.forget(driver)
            self.core.on_driver_gone(driver)

    def open_job(self, id: str, config: JobConfig, prints_to: str) -> Job:
        sink = RemoteSink(self.loop, self.core.jobs.origin(prints_to), prints_to, id, config.log_to_driver)
        relay = Relay(self._log_file(id), sink)
        job = Job(id, config, relay.warn)
        self.relays[job], self._sinks[id] = relay, sink
        return job

    def _derive_job(self, parent: Job) -> Job:
        job = self.open_job(self.next_client_id().hex(), parent.config, parent.id)
        job.log_levels = parent.log_levels
        self._packages.used_by[job.id] = set(self._packages.used_by.get(parent.id, ()))
        self.core.jobs.add(job)
        return job

    def close_job(self, job: Job, then: Callable[[], object]) -> None:
        if self._membership.listen is None:
            self._leaving, self._leave_at = (job, self.core.now), self.core.now + _LAST_CALLS_S
            self._leave_if_done(*self._leaving, self.core.now)
            return
        self._closing[job] = then
        for process in list(self._launcher.processes.values()):
            if (worker := process.worker).job is job:
                self.core.scheduler.idle.discard(worker)
                (self.kill if worker.queue else self.retire)(worker)
        self._close_if_empty(job)

    def on_worker_exit(self, worker: Worker, how: str) -> None:
        super().on_worker_exit(worker, how)
        if worker.job in self._closing:
            self.loop.call_soon(partial(self._close_if_empty, worker.job))

    def _close_if_empty(self, job: Job) -> None:
        if job not in self._closing or any(one.worker.job is job for one in self._launcher.processes.values()):
            return
        then = self._closing.pop(job)
        self.core.objects.release_all(job)
        self._packages.clear(job.id)
        if (sink := self._sinks.get(job.id)) is not None:
            sink.on_closed = lambda: (self._sinks.pop(job.id, None), then())
        self.relays.pop(job).close()

    def _leave_if_done(self, job: Job, ended_at: float, now: float) -> None:
        """A driver's own node ends with its job, once the job's last calls have reached their actors."""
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
            self.stop()

    def _on_printed(self, peer: Peer, printed: p.Printed) -> None:
        shown = partial(peer.put, p.Shown(printed.sender))
        if (part := self.core.jobs.parts.get(printed.job)) is None:
            shown()
        else:
            self.relays[part.job].pass_on(printed.output, partial(self.loop.call_soon, shown))

    def _on_shown(self, peer: Peer, shown: p.Shown) -> None:
        if (sink := self._sinks.get(shown.sender)) is not None:
            sink.allow_more()

    def _on_ask(self, client: Client, ask: m.Ask) -> None:
        def answer(value: object) -> None:
            if ask.number != m.NO_REPLY:
                client.link.put(m.Reply.of(ask.number, value))

        if isinstance(ask.question, m.Allocate):
            self._questions.on_ask(client, ask)
        elif isinstance(ask.question, m.Share):
            self._packages.share(client.job, ask.question.package, answer)
        else:
            questions.ask(self.core, client, ask.question, answer)

    def prepare(self, flavor: Flavor, then: Callable[[str | None], None]) -> None:
        def on_installed(failure: m.Failure | None) -> None:
            then(None if failure is None else f"could not start. {failure.text}")

        self._packages.install(flavor.job, flavor.env.packages(), on_installed)

    # Bulk data

    def on_chunk(self, transfer: int, start: int, data: memoryview) -> None:
        self._transfers.on_chunk(transfer, start, data)
