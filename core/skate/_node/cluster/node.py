"""A running node among others: the deciding core, with the network around it, from joining to leaving."""

from __future__ import annotations

import contextlib
import socket
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial

from skate._cluster import records
from skate._head.head import Head
from skate._node.clients import Client, Flavor, Worker
from skate._node.cluster import questions
from skate._node.cluster.copies import StoreCopies
from skate._node.cluster.core import ClusterCore
from skate._node.cluster.drivers import Drivers
from skate._node.cluster.packages import Packages
from skate._node.cluster.peers import Peer
from skate._node.cluster.sites import DriversOwnSite, NodeSite
from skate._node.cluster.sockets import Sockets
from skate._node.cluster.sources import Sources
from skate._node.cluster.transfers import Transfers
from skate._node.cluster.transport import SILENCE_S, Transport
from skate._node.loop import Link
from skate._node.node import Node
from skate._node.server_process import ServerProcess
from skate._wire import messages as m
from skate._wire import peers as p
from skate._wire.launch import JobConfig, Membership, NodeConfig

_FAREWELL_S = 1.0


class ClusterNode(Node):
    core: ClusterCore

    def __init__(self, config: NodeConfig, server: ServerProcess, membership: Membership) -> None:
        self._membership = membership
        self._transfers = Transfers()
        self._copies = StoreCopies(self._transfers)
        site = self._site = (DriversOwnSite if membership.listen is None else NodeSite)(self)
        super().__init__(config, server, is_head=membership.head is None)
        core, peers = self.core, self.core.peers
        self._copies.store, self._copies.peers, self._transport.peers = self._store, peers, peers
        self._store.on_shortage = self._copies.drop_spares
        self._packages = Packages(config.session_dir, self.loop, peers, core.jobs, self._transfers)
        site.core, site.launcher, site.packages = core, self._launcher, self._packages
        self._drivers = Drivers(self.loop, self._on_greeting, self._drivers_here)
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
            p.Printed: site.on_printed,
            p.Shown: site.on_shown,
            p.Inspecting: lambda peer, request: self._observers.on_inspecting(peer, request),
            p.Inspected: lambda peer, answer: self._observers.on_inspected(peer.id, answer),
        }
        self._as_head = Head(core, site.derive_job) if membership.head is None else None
        if self._as_head is not None:
            self._as_head.slow_answers |= {p.KeepPackage: self._packages.keep, p.MeasurePackage: self._packages.measure}

    def _make_core(self) -> ClusterCore:
        membership, pool = self._membership, self._pool
        self._transport = Transport(Sockets(self.loop, membership.token), self)
        port = None if membership.listen is None else self._transport.listen(*membership.listen)
        gpus = list(pool.total_gpus)
        me = p.Member(self._id, self.config.address, port, socket.gethostname(), pool.total, gpus, self._capacity)
        return ClusterCore(me, pool, self, self._site, self._copies, self._on_unread_error)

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
        self._drivers.listen(config.session_dir)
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
            self._drivers.dismiss(why)
            self.exit_code, self._is_cut_off = 1, True
            self.stop()

    def _on_departure(self, dead: Peer, why: str) -> None:
        self._transport.forget(dead.id)
        self._transfers.on_death(dead)
        self._site.on_death(dead)
        self._log(why)

    def on_packet(self, peer: Peer, packet: p.Packet) -> None:
        if packet.messages and type(last := packet.messages[-1]) is p.Left and last.node == peer.id:
            self.on_turned_away(f"The head at {self._cluster_address} was stopped.")
        elif not self._is_stopping:
            self.core.now = time.monotonic()
            self.core.on_packet(peer, packet)

    def _shut_down(self) -> None:
        peers, transport = self.core.peers, self._transport
        self._handlers = {}
        self._drivers.dismiss(f"This program's node, {self._id.hex()}, was stopped.")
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
        self._site.stop_sending()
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
        self._site.tick(now)

    # Drivers and workers

    def _on_greeting(self, link: Link, configs: list[JobConfig]) -> None:
        if configs and not self._is_stopping:
            self.core.jobs.add(self.add_driver(link, configs[0]).job)

    def _on_driver_gone(self, driver: Client) -> None:
        self._drivers_here.discard(driver)
        self._meters.on_exit(driver)
        self.core.tasks.history.note_departure(driver.job.id)
        if not self._is_stopping:
            self._store.forget(driver)
            self.core.on_driver_gone(driver)

    def on_worker_exit(self, worker: Worker, how: str) -> None:
        super().on_worker_exit(worker, how)
        self._site.on_worker_exit(worker.job)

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

    def _answer_observer(self, question: m.Question, then: Callable[[object], None]) -> None:
        questions.ask(self.core, self.core.nobody, question, then)

    def prepare(self, flavor: Flavor, then: Callable[[str | None], None]) -> None:
        def on_installed(failure: m.Failure | None) -> None:
            then(None if failure is None else f"could not start. {failure.text}")

        self._packages.install(flavor.job, flavor.env, on_installed)

    # Bulk data

    def on_chunk(self, transfer: int, start: int, parts: Sequence[memoryview]) -> None:
        self._transfers.on_chunk(transfer, start, parts)
