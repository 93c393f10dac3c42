"""Chooses a node for work that says where it belongs: by group, by affinity, by spreading or by where its inputs are.

Every node knows what the others have in total, so none of this asks the head.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from itertools import count
from weakref import WeakKeyDictionary

from skate._node.cluster.objects import SharedObjects
from skate._node.cluster.peers import Peers
from skate._node.lanes import Lane, Shape
from skate._node.resources import Pool, describe
from skate._node.tasks import Task
from skate._wire.messages import UNITS, Amounts, Failure, blob_in
from skate._wire.peers import GroupAt, Member, WatchGroup

_WORTH_A_JOURNEY_BYTES = 1024 * 1024


def could_hold(member: Member, resources: Amounts, needs_cpus: bool) -> bool:
    if member.port is None or (needs_cpus and "CPU" not in member.total):
        return False
    return Pool(member.total, dict.fromkeys(member.gpus, UNITS)).room_for(resources) > 0


def is_tied(shape: Shape, node: bytes) -> bool:
    """Whether it may not leave this node for one with more room."""
    return shape.node == node.hex() or (shape.placement is not None and shape.placement.bundle >= 0)


class Targets:
    def __init__(self, peers: Peers, objects: SharedObjects) -> None:
        self._peers, self._objects = peers, objects
        self._groups: dict[bytes, list[tuple[Amounts, bytes]] | None] = {}
        """None until the head has answered."""
        self._candidates: WeakKeyDictionary[Lane, list[bytes]] = WeakKeyDictionary()
        self._next_turn: Callable[[], int] = count(peers.id[-1]).__next__
        self._turns: WeakKeyDictionary[Lane, int] = WeakKeyDictionary()

    def choose(self, task: Task) -> bytes | Failure | None:
        """None means that it can go anywhere, or has to wait for its group."""
        lane: Lane = task.place.lane
        shape = lane.shape
        if shape.placement is not None:
            node, bundles = self._take_turn(lane), self._groups.get(shape.placement.group)
            return _misfit(task, bundles) if node is None and bundles else node
        if shape.node is not None and (named := self._named(task, shape)) is not None:
            return named
        if shape.spread or (shape.for_actors and not shape.resources):
            return self._take_turn(lane)
        return self._nearest(task, lane) if task.inputs else None

    def _named(self, task: Task, shape: Shape) -> bytes | Failure | None:
        try:
            member = self._peers.members.get(bytes.fromhex(shape.node or ""))
        except ValueError:
            member = None
        if member is not None and could_hold(member, shape.resources, False):
            return member.id
        if shape.soft:
            return None
        why = "is dead, or not in skate.nodes()" if member is None else f"cannot hold {describe(shape.resources)}"
        kind = "ActorUnschedulableError" if shape.for_actors else "TaskUnschedulableError"
        return Failure(kind, f"{task.work.name}() must run on the node {shape.node}, which {why}. Pass soft=True.")

    def _nearest(self, task: Task, lane: Lane) -> bytes | None:
        me, sizes = self._peers.id, Counter[bytes]()
        for payload in map(self._objects.stored, task.inputs):
            if (blob := blob_in(payload)) is not None:
                sizes[blob.node()] += sum(blob.sizes)
                if blob.node() != me and self._objects.is_here(payload):
                    sizes[me] += sum(blob.sizes)
        if lane.is_home:
            sizes[me] += _WORTH_A_JOURNEY_BYTES
        for node, size in sizes.most_common():
            if size >= _WORTH_A_JOURNEY_BYTES and self._suits(node, lane.shape):
                return node
        return me if lane.is_home else None

    def _suits(self, node: bytes, shape: Shape) -> bool:
        member = self._peers.workers.get(node)
        return member is not None and could_hold(member, shape.resources, shape.wants_cpus_present)

    def _take_turn(self, lane: Lane) -> bytes | None:
        if not (candidates := self.candidates(lane)):
            return None
        turn = self._turns[lane] = self._turns[lane] + 1 if lane in self._turns else self._next_turn()
        return candidates[turn % len(candidates)]

    def candidates(self, lane: Lane) -> list[bytes]:
        """The nodes that could hold one of its tasks. In a group, a node comes once for each such bundle."""
        if (found := self._candidates.get(lane)) is None:
            shape = lane.shape
            if shape.placement is None:
                found = [node for node in self._peers.workers if self._suits(node, shape)]
            else:
                bundles, index = self._bundles(shape.placement.group), shape.placement.bundle
                found = [
                    node
                    for amounts, node in (bundles if index < 0 else bundles[index : index + 1])
                    if node in self._peers.members and Pool.like(amounts).room_for(shape.resources)
                ]
            self._candidates[lane] = found
        return found

    def _bundles(self, group: bytes) -> list[tuple[Amounts, bytes]]:
        if group not in self._groups:
            self._groups[group] = None
            self._peers.head.put(WatchGroup(group))
        return self._groups[group] or []

    def on_group(self, news: GroupAt) -> None:
        if news.bundles:
            self._groups[news.group] = news.bundles
        else:
            self._groups.pop(news.group, None)
        self.on_change()

    def on_change(self) -> None:
        self._candidates.clear()


def _misfit(task: Task, bundles: list[tuple[Amounts, bytes]]) -> Failure | None:
    shape: Shape = task.place.lane.shape
    if any(Pool.like(amounts).room_for(shape.resources) for amounts, _ in bundles):
        return None
    return Failure(
        "ActorUnschedulableError" if shape.for_actors else "TaskUnschedulableError",
        f"{task.work.name}() can never be scheduled: it asks for {describe(shape.resources)}, which no bundle of "
        "its placement group offers. Ask for less, or make the bundles larger.",
    )
