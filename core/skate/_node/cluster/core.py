"""The deciding parts of a node among others, joined up, and what each message from a client or a peer does to them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

from skate._node.clients import Client, Job, Launcher, Worker
from skate._node.cluster.bundles import Bundles
from skate._node.cluster.dispatch import Dispatcher, Places
from skate._node.cluster.guests import Guests
from skate._node.cluster.jobs import Jobs, Site
from skate._node.cluster.lodgers import Lodger
from skate._node.cluster.objects import Copies, SharedObjects
from skate._node.cluster.peers import Peer, Peers, Visitor
from skate._node.cluster.routing import ClusterRouter
from skate._node.cluster.stewards import Stewards
from skate._node.cluster.stubs import Stubs
from skate._node.cluster.targets import Targets
from skate._node.cluster.tasks import ClusterTasks
from skate._node.cluster.visits import Visits
from skate._node.core import Core
from skate._node.lanes import Definition
from skate._node.resources import Pool
from skate._wire import messages as m
from skate._wire import peers as p
from skate._wire.launch import JobConfig

_TICKS_BETWEEN_SWEEPS = 50


class ClusterCore(Core):
    objects: SharedObjects
    tasks: ClusterTasks
    groups: Bundles

    def __init__(
        self,
        me: p.Member,
        pool: Pool,
        launcher: Launcher,
        site: Site,
        copies: Copies,
        on_unread_error: Callable[[Job, m.Failure], None],
    ) -> None:
        peers = self.peers = Peers(me)
        self.nobody = Client(b"", Job("", JobConfig("", [], "", False), lambda text: None), peers.me)
        """Stands in where a record needs a job, and belongs to none."""
        objects = SharedObjects(peers, copies, self.nobody.job, on_unread_error)
        tasks, groups = ClusterTasks(peers, objects), Bundles(pool, objects, peers, self.nobody)
        super().__init__(pool, launcher, tasks, groups, ClusterRouter(me, pool, groups))
        jobs = self.jobs = Jobs(peers, site, self.nobody.job, self._on_job_end)
        targets = self.targets = Targets(peers, objects)
        visits = self.visits = Visits(peers, tasks, jobs)
        self.venue = self.dispatcher = Dispatcher(peers, tasks, self.scheduler, targets, visits, self._ask_for_room)
        guests = self.guests = Guests(self, peers, tasks, targets, self._ask_for_room)
        stewards = self.stewards = Stewards(peers, tasks, self.router, self.dispatcher, visits, jobs)
        stubs = self.stubs = Stubs(peers, tasks, visits)
        self.created_groups: dict[bytes, tuple[Client, bytes | None]] = {}
        """Those that are not detached, each with its creator and the task that this was running."""
        self.store_used: Callable[[], int] = lambda: 0
        self.on_departure: list[Callable[[Peer, str], object]] = []
        self._load: p.Load | None = None
        self._ticks = 0

        self.handlers |= {
            m.Call: stubs.call,
            m.CreateActor: lambda client, request: stewards.add(client, request).start(),
            m.Kill: stubs.kill,
            m.Consumed: self._consumed,
            m.Yield: self._yield,
            m.LogLevels: lambda client, levels: jobs.set_log_levels(client.job.id, levels.levels),
        }
        self.peer_handlers: dict[type, Callable[[Peer, Any], object]] = {
            p.Joined: self._on_joined,
            p.Admitted: self._on_admitted,
            p.Left: self._on_left,
            m.Reply: peers.on_reply,
            p.Borrow: objects.on_borrow,
            m.Watch: lambda peer, watch: objects.watch(watch.ids[0], peer),
            m.Ready: objects.on_ready,
            m.Holds: lambda peer, holds: objects.change_holds(holds.changes, peer),
            p.Teach: lambda peer, teach: guests.learn(self._visitor(peer, teach.job, teach.depth), teach.definition),
            p.Visit: guests.on_visit,
            p.VisitActor: guests.on_call,
            m.Cancel: guests.on_cancel,
            m.Consumed: guests.on_consumed,
            m.Done: visits.on_done,
            p.Bounce: visits.on_bounce,
            p.Stopping: visits.on_stopping,
            m.Yield: visits.on_yield,
            p.Lodge: lambda peer, lodge: Lodger(
                self.actors, lodge, self._visitor(peer, lodge.job, lodge.depth)
            ).start(),
            p.Dismiss: self._on_dismiss,
            p.Lodged: stewards.on_lodged,
            p.Locate: stewards.on_locate,
            m.Kill: stewards.on_kill,
            p.Located: stubs.on_located,
            p.ReleaseName: lambda peer, release: peers.head.put(release),
            p.Reserve: self._on_reserve,
            p.Conclude: self._on_conclude,
            p.GroupAt: self._on_group,
            p.JobSeen: jobs.on_seen,
            p.Attending: jobs.on_attending,
            p.JobLevels: lambda peer, levels: jobs.set_log_levels(levels.job, levels.log_levels),
            p.JobEnded: lambda peer, ended: jobs.end(ended.job),
            p.JobCleared: lambda peer, cleared: jobs.on_cleared(peer, cleared.job),
            p.Warn: lambda peer, warn: jobs.get(warn.job).warn(warn.text),
        }

    def on_packet(self, peer: Peer, packet: p.Packet) -> None:
        objects, handlers = self.objects, self.peer_handlers
        objects.on_lent(peer, packet.lent)
        for message in packet.messages:
            handlers[type(message)](peer, message)
        objects.on_returned(peer, packet.returned)
        objects.unpin(packet.lent)

    def settle(self) -> None:
        me, unsent = self.peers.me, self.peers.unsent
        while True:
            super().settle()
            self.dispatcher.pump(self.now)
            if me not in unsent:
                return
            self.on_packet(me, me.take_packet())

    def tick(self) -> None:
        for part in (self.objects, self.groups, self.dispatcher, self.guests):
            part.tick(self.now)
        self.report_load()  # on a tick, and not after each task, it seldom catches the gap before the next one
        super().tick()
        self._ticks += 1
        if self._ticks % _TICKS_BETWEEN_SWEEPS == 0:
            self.stubs.sweep()

    def report_load(self) -> None:
        pool, last, used = self.pool, self._load, self.store_used()
        if last is not None and (last.free, last.free_gpus, last.store_used) == (pool.free, pool.free_gpus, used):
            return
        attainable = dict(pool.free)
        for lease in self.scheduler.leases.values():
            if lease.lane.group is None and not (lease.lane.shape.for_actors or lease.is_blocked):
                for name, amount in lease.grant.amounts:
                    attainable[name] += amount
        self._load = p.Load(dict(pool.free), dict(pool.free_gpus), attainable, used)
        self.peers.head.put(self._load)

    def _ask_for_room(self, want: p.Want, then: Callable[[Places], None]) -> None:
        self.report_load()
        self.peers.ask_head(want, then)

    # Clients

    def on_driver_gone(self, driver: Client) -> None:
        self.jobs.end(driver.job.id)
        self.objects.release_all(driver)
        self.stewards.created_by.pop(driver, None)

    def _end_creations(self, creator: Client, goes_too: Callable[[bytes | None], bool]) -> None:
        self.stewards.on_creator_gone(creator, goes_too)
        self._remove_groups(lambda client, maker: client is creator and goes_too(maker))

    def _remove_groups(self, is_doomed: Callable[[Client, bytes | None], bool]) -> None:
        for id in [id for id, origin in self.created_groups.items() if is_doomed(*origin)]:
            del self.created_groups[id]
            self.peers.ask_head(m.RemoveGroup(id))

    def _on_job_end(self, job: Job) -> None:
        """Its calls to actors that live on are left to finish."""
        self.stewards.on_job_end(job)
        for actor in list(self.actors.known.values()):
            if actor.creator.job is job:
                is_idle = actor.worker is not None and not actor.worker.queue
                actor.end("the job that created it ended.", may_restart=False, gently=is_idle)
        self._remove_groups(lambda client, maker: client.job is job)
        for task in reversed(list(self.tasks.unfinished.values())):
            if task.caller.job is job and not task.work.method:
                self.tasks.cancel(task.id, recursive=False, force=True)
        self.objects.release_all(job)

    def _undefine(self, definition: Definition) -> None:
        super()._undefine(definition)
        self.visits.forget(definition)
        self.guests.lessons.pop(definition.id, None)

    def _cancel(self, client: Client, cancel: m.Cancel) -> m.Failure | None:
        if (owner := self.peers.owner(cancel.task)) is self.peers.me:
            return super()._cancel(client, cancel)
        owner.put(cancel)
        return None

    def _consumed(self, client: Client, consumed: m.Consumed) -> None:
        self.tasks.on_consumed(consumed)
        if (task := self.tasks.unfinished.get(consumed.task)) is not None and task.away is not None:
            task.away.put(consumed)

    def _yield(self, worker: Worker, item: m.Yield) -> None:
        if (task := worker.queue.get(item.task)) is not None and task.caller.is_guest:
            self.guests.pass_on(task, item)
        else:
            self.tasks.on_yield(worker, item)

    # Peers

    def _visitor(self, peer: Peer, job: str, depth: int) -> Visitor:
        return Visitor(peer.id, self.jobs.get(job), peer, depth)

    def _on_dismiss(self, peer: Peer, dismiss: p.Dismiss) -> None:
        if (actor := self.actors.known.get(dismiss.actor)) is not None:
            is_idle = actor.worker is not None and not actor.worker.queue
            actor.end(dismiss.reason, dismiss.may_restart, dismiss.gently and is_idle)

    def _on_reserve(self, head: Peer, reserve: p.Reserve) -> None:
        self.groups.reserve(reserve, self.now)
        self.scheduler.is_dirty = True

    def _on_conclude(self, head: Peer, conclusion: p.Conclude) -> None:
        self.groups.conclude(conclusion)
        self.scheduler.is_dirty = True

    def _on_group(self, head: Peer, news: p.GroupAt) -> None:
        if not news.bundles:
            self.created_groups.pop(news.group, None)
            if (group := self.groups.live.get(news.group)) is not None:
                self.scheduler.remove_group(group)
        self.targets.on_group(news)
        self.dispatcher.on_group(news)

    def _on_joined(self, head: Peer, joined: p.Joined) -> None:
        self.peers.members.update((member.id, member) for member in joined.members)
        head.put(p.Noted([member.id for member in joined.members]))

    def _on_admitted(self, head: Peer, admitted: p.Admitted) -> None:
        members = self.peers.members
        self.peers.workers.update((id, members[id]) for id in admitted.nodes if members[id].port is not None)
        self.targets.on_change()

    def _on_left(self, head: Peer, left: p.Left) -> None:
        dead = self.peers.remove(left.node)
        self.targets.on_change()
        self.objects.on_death(dead, self.now)
        self.dispatcher.on_death(dead)
        self.jobs.on_death(dead)
        for actor in list(self.actors.known.values()):
            if cast(Lodger, actor).owner is dead:
                actor.end(f"the node where it was created was lost. {left.why}", may_restart=False)
        self.guests.on_death(dead)
        self.visits.on_death(dead, left.why)
        self.stubs.on_death(dead, left.why)
        for follow_up in self.on_departure:
            follow_up(dead, left.why)
