"""Tasks and actor calls that their owners have sent here to run."""

from __future__ import annotations

from functools import partial
from typing import cast
from weakref import WeakKeyDictionary

from skate._node.cluster.backlogs import Pace
from skate._node.cluster.dispatch import AskForRoom, Places
from skate._node.cluster.lodgers import Lodger
from skate._node.cluster.peers import Peer, Peers, Visitor
from skate._node.cluster.targets import Targets, is_tied
from skate._node.cluster.tasks import ClusterTasks
from skate._node.core import Core
from skate._node.lanes import Lane, Route
from skate._node.tasks import Outcome, Task
from skate._wire import messages as m
from skate._wire import peers as p
from skate._wire.ids import guest_id, stay_id, without_guest_mark

_MOVED_AHEAD_S = 0.2
_MOVED_IN_A_GROUP = 16


class Guests:
    def __init__(self, core: Core, peers: Peers, tasks: ClusterTasks, targets: Targets, ask: AskForRoom) -> None:
        self._core, self._peers, self._tasks, self._targets, self._ask = core, peers, tasks, targets, ask
        self.lessons: dict[bytes, tuple[Visitor, Route]] = {}
        self._newest: dict[Lane, bytes] = {}
        """The last task of each waiting lane, as of the last tick."""
        self._paces: WeakKeyDictionary[Lane, Pace] = WeakKeyDictionary()

    def learn(self, visitor: Visitor, define: m.Define) -> None:
        core = self._core
        visitor.held = visitor.link.held
        core.handlers[m.Define](visitor, define)
        self.lessons[define.id] = visitor, core.router.route(core.definitions[define.id], visitor)

    def on_visit(self, peer: Peer, visit: p.Visit) -> None:
        visitor, route = self.lessons[visit.definition]
        work, venue = route.definition.work, self._core.scheduler
        task = Task(
            self._id(peer, visit.id), visitor, venue, work, visit.args, visit.inputs, visit.definition, None, route
        )
        task.retries_used, task.on_finish = visit.retries_used, self._report
        now = self._tasks.history.clock()
        task.origin, task.submitted, task.ready = visit.parent, now - visit.age_s, now - visit.ready_s
        self._tasks.enter(task, route.refusal)

    def on_call(self, peer: Peer, call: p.VisitActor) -> None:
        actor = cast(Lodger | None, self._core.actors.known.get(call.actor))
        if actor is None or actor.stay != call.stay:
            peer.put(p.Bounce(call.id))
            return
        caller = actor.visitor(call.caller, peer)
        task = Task(self._id(peer, call.id), caller, actor, call.work, call.args, call.inputs, b"", None)
        task.retries_used, task.on_finish = call.retries_used, self._report
        task.origin, task.submitted = call.parent, self._tasks.history.clock() - call.age_s
        self._tasks.enter(task)

    def on_cancel(self, peer: Peer, cancel: m.Cancel) -> None:
        """It is about a guest, or from a third node that has a ref to one of this node's own tasks."""
        if (task := self._tasks.unfinished.get(self._id(peer, cancel.task))) is not None:
            self._tasks.cancel(task.id, cancel.recursive, cancel.force and not task.work.method)

    def on_consumed(self, peer: Peer, consumed: m.Consumed) -> None:
        task = self._tasks.unfinished.get(self._id(peer, consumed.task))
        if task is not None and task.worker is not None:
            task.worker.link.put(m.Consumed(task.id, consumed.count))

    def pass_on(self, task: Task, item: m.Yield) -> None:
        peer, id = self._owner(task)
        peer.put(m.Yield(id, item.index, self._tasks.objects.ship(peer, item.value)))

    def _id(self, peer: Peer, id: bytes) -> bytes:
        return guest_id(id) if peer is self._peers.me else id

    def _owner(self, task: Task) -> tuple[Peer, bytes]:
        peer = cast(Peer, task.caller.link)
        return peer, without_guest_mark(task.id)

    def _report(self, task: Task, outcome: Outcome) -> None:
        peer, id = self._owner(task)
        ship = self._tasks.objects.ship
        seconds = 0.0 if task.place is None else task.place.definition.seconds
        if isinstance(outcome, m.Failure):
            peer.put(m.Done(id, [], seconds, ship(peer, outcome)))
        else:
            peer.put(m.Done(id, [value if type(value) is bytes else ship(peer, value) for value in outcome], seconds))

    def send_back(self, task: Task, to: bytes = b"") -> None:
        """It must not have begun."""
        if task.place is not None and task.place.lane.shape.for_actors:
            cast(Lodger, self._core.actors.known[task.place.definition.id]).evict(to, self.send_back)
            return
        peer, id = self._owner(task)
        task.on_finish = lambda task, outcome: peer.put(p.Bounce(id, to))
        task.venue.withdraw(task)
        self._tasks.finish(task, [])

    def announce_stop(self) -> None:
        """Work that has only waited here can go elsewhere without using a retry. Nothing may begin after this."""
        begun: dict[Peer, list[bytes]] = {}
        for task in self._tasks.unfinished.values():
            if task.on_finish == self._report:
                ids = begun.setdefault(cast(Peer, task.caller.link), [])
                if task.worker is not None or task.retries_used:
                    ids.append(task.id)
        for actor in self._core.actors.known.values():
            begun.setdefault(cast(Lodger, actor).owner, []).append(stay_id(actor.id))
        for peer, ids in begun.items():
            peer.put(p.Stopping(ids))

    def on_death(self, dead: Peer) -> None:
        """Nobody can have the results. A call may be meant for its effect, and so goes on if it can."""
        for task in list(self._tasks.unfinished.values()):
            is_function = not task.work.method
            if task.caller.link is dead and task.on_finish == self._report and (is_function or task.work.backpressure):
                self._tasks.cancel(task.id, force=is_function)
        self._tasks.objects.release_all(dead)

    # Moving on those that wait here while there is room elsewhere

    def tick(self, now: float) -> None:
        before, self._newest = self._newest, {}
        for lane in self._core.scheduler.waiting.firsts():
            shape = lane.shape
            if not shape.is_guest or not lane.queue or is_tied(shape, self._peers.id):
                continue
            self._newest[lane] = next(reversed(lane.queue))
            pace = self._paces.setdefault(lane, Pace())
            if before.get(lane) not in lane.queue or now < pace.due:
                continue
            if shape.placement is not None:
                pace.on_answer(False, now)
                self._rotate(lane)
            elif not self._core.pool.room_for(shape.resources):
                pace.on_asked()
                want = p.Want(shape.resources, shape.wants_cpus_present, len(lane.queue), True, False)
                self._ask(want, partial(self._on_offer, lane, pace))

    def _on_offer(self, lane: Lane, pace: Pace, places: Places) -> None:
        pace.on_answer(bool(places), self._core.now)
        for node, slots in places:
            if lane.queue:
                seconds = next(iter(lane.queue.values())).place.definition.seconds
                ahead = min(int(_MOVED_AHEAD_S / seconds) * slots, len(lane.queue) // 2) if seconds else 0
                self._move(lane, max(slots, ahead), node)

    def _rotate(self, lane: Lane) -> None:
        """The head does not know how full bundles are, so they try the group's next node."""
        nodes = list(dict.fromkeys(self._targets.candidates(lane)))
        if len(nodes) > 1 and self._peers.id in nodes:
            following = nodes[(nodes.index(self._peers.id) + 1) % len(nodes)]
            self._move(lane, min(_MOVED_IN_A_GROUP, (len(lane.queue) + 1) // 2), following)

    def _move(self, lane: Lane, count: int, to: bytes) -> None:
        for _ in range(min(count, len(lane.queue))):
            self.send_back(next(reversed(lane.queue.values())), to)
