"""The cluster's placement groups. Bundles are set aside on every node first, and kept only if all succeed."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from skate._head.placement import Plan, plan
from skate._head.scheduler import GlobalScheduler, View
from skate._head.tables import Names
from skate._node.clients import Job
from skate._node.cluster.peers import Peer, Peers
from skate._node.groups import REMOVED_GROUPS_KEPT, name_taken, removal
from skate._node.objects import Objects
from skate._node.resources import Pool, describe, in_units
from skate._node.starvation import PATIENCE_S
from skate._wire import peers as p
from skate._wire.messages import UNITS, Amounts, Failure

_INSISTENCE_S = 2.0
"""How often a group that waits only for running tasks has their nodes hold back further ones."""


@dataclass(eq=False)
class Record:
    placing: p.PlaceGroup
    creator: Peer
    nodes: list[bytes]
    warn_at: float
    insist_at: float
    state: str = "PENDING"
    attempt: int | None = None
    watchers: set[Peer] = field(default_factory=set)

    def missing(self) -> dict[int, Amounts]:
        return {index: self.placing.request.bundles[index] for index, node in enumerate(self.nodes) if not node}


@dataclass
class Attempt:
    record: Record
    plan: Plan
    awaited: set[bytes]


class GroupTable:
    def __init__(self, peers: Peers, scheduler: GlobalScheduler, objects: Objects, nobody: Job) -> None:
        self._peers, self._scheduler, self._objects, self._nobody = peers, scheduler, objects, nobody
        self._live: dict[bytes, Record] = {}
        self._removed: OrderedDict[bytes, Record] = OrderedDict()
        self._pending: dict[bytes, Record] = {}
        self._names: Names[Record] = Names()
        self._attempts: dict[int, Attempt] = {}
        self._numbers = count()

    def create(self, creator: Peer, placing: p.PlaceGroup, now: float) -> Failure | None:
        request = placing.request
        record = Record(placing, creator, [b""] * len(request.bundles), now + PATIENCE_S, now + _INSISTENCE_S / 4)
        if request.name and self._names.claim(placing.namespace, request.name, record) is not record:
            return name_taken(request.name)
        self._live[request.id] = self._pending[request.id] = record
        self._objects.create_pinned(request.id, self._nobody)
        self._try(record, now)
        return None

    def remove(self, id: bytes) -> None:
        if (record := self._live.pop(id, None)) is None:
            return
        if record.attempt is not None:
            self._conclude(record.attempt, keep=False)
        if record.state == "PENDING":
            self._objects.resolve(id, removal(id), self._nobody)
        if record.placing.request.name:
            self._names.release(record.placing.namespace, record.placing.request.name)
        for peer in {record.creator, *record.watchers, *map(self._peers.get, record.nodes)}:
            peer.put(p.GroupAt(id, []))
        record.state, record.watchers, self._removed[id] = "REMOVED", set(), record
        self._pending.pop(id, None)
        if len(self._removed) > REMOVED_GROUPS_KEPT:
            self._objects.unpin([self._removed.popitem(last=False)[0]])

    def watch(self, peer: Peer, watch: p.WatchGroup) -> None:
        if (record := self._live.get(watch.group)) is not None:
            record.watchers.add(peer)
        peer.put(p.GroupAt(watch.group, []) if record is None else _whereabouts(record))

    def describe(self, id: bytes | None) -> list[tuple[Any, ...]]:
        """The fields of each `GroupInfo`."""
        tables = self._removed, self._live
        found = [table[key] for table in tables for key in (table if id is None else [id]) if key in table]
        return list(map(_fields, found))

    # Placing

    def _try(self, record: Record, now: float) -> bool:
        chosen = self._plan(record, _as_it_is)
        if chosen is None and now > record.insist_at:
            record.insist_at = now + _INSISTENCE_S
            chosen = self._plan(record, _once_tasks_end)
        if chosen is None:
            return False
        request, number = record.placing.request, next(self._numbers)
        by_node: dict[bytes, dict[int, Amounts]] = {}
        for index, node in chosen.items():
            by_node.setdefault(node, {})[index] = request.bundles[index]
        record.attempt, self._attempts[number] = number, Attempt(record, chosen, set(by_node))
        for node, bundles in by_node.items():
            self._scheduler.promise(self._scheduler.views[node], bundles.values(), now)
            self._peers.get(node).put(p.Reserve(number, request.id, request.name, bundles, len(request.bundles)))
        return True

    def _plan(self, record: Record, pool_of: Callable[[View], Pool]) -> Plan | None:
        pools = {node: pool_of(view) for node, view in self._scheduler.views.items()}
        return plan(record.placing.request.strategy, record.missing(), pools, list(filter(None, record.nodes)))

    def on_reserved(self, peer: Peer, reserved: p.Reserved) -> None:
        if (attempt := self._attempts.get(reserved.attempt)) is not None:
            attempt.awaited.discard(peer.id)
            if not (reserved.succeeded and attempt.awaited):
                self._conclude(reserved.attempt, keep=reserved.succeeded)

    def _conclude(self, number: int, keep: bool) -> None:
        attempt = self._attempts.pop(number)
        record, request = attempt.record, attempt.record.placing.request
        record.attempt = None
        for node in set(attempt.plan.values()):
            self._peers.get(node).put(p.Conclude(number, keep))
        if not keep:
            return
        for index, node in attempt.plan.items():
            record.nodes[index] = node
        if record.state == "PENDING":
            self._objects.resolve(request.id, request.ready, self._nobody)
        if all(record.nodes):
            record.state = "CREATED"
            del self._pending[request.id]
        for peer in record.watchers:
            peer.put(_whereabouts(record))

    def on_death(self, dead: Peer, now: float) -> None:
        for number, attempt in list(self._attempts.items()):
            if dead.id in attempt.plan.values():
                self._conclude(number, keep=False)
        for id, record in list(self._live.items()):
            record.watchers.discard(dead)
            if record.creator is dead and not record.placing.request.detached:
                self.remove(id)
            elif dead.id in record.nodes:
                record.nodes = [b"" if node == dead.id else node for node in record.nodes]
                record.state, record.warn_at, self._pending[id] = "RESCHEDULING", now + PATIENCE_S, record

    def tick(self, now: float) -> None:
        """One try answers for every group of the same shape."""
        hopeless: set[object] = set()
        for record in list(self._pending.values()):
            request = record.placing.request
            shape = request.strategy, tuple(request.bundles), tuple(record.nodes)
            if shape in hopeless:
                continue
            if now > record.warn_at:
                record.warn_at = math.inf
                record.creator.put(p.Warn(record.placing.job, self._warning(record)))
            if record.attempt is None and not self._try(record, now):
                hopeless.add(shape)

    def _warning(self, record: Record) -> str:
        request = record.placing.request
        asked = ", ".join(map(describe, list(record.missing().values())[:8]))
        if self._plan(record, lambda view: view.pool.emptied()) is None:
            cause = "The nodes could not hold it even if they were idle. It will wait until more join."
        else:
            cause = "Other work holds what it needs. It will be placed when that is released."
        name = request.name or request.id.hex()
        return f"The {request.strategy} placement group {name} has waited over {PATIENCE_S:g} s for {asked}. {cause}"


def _as_it_is(view: View) -> Pool:
    return Pool(view.pool.free, view.pool.free_gpus)


def _once_tasks_end(view: View) -> Pool:
    return Pool(view.load.attainable, dict.fromkeys(view.member.gpus, UNITS))


def _whereabouts(record: Record) -> p.GroupAt:
    request = record.placing.request
    return p.GroupAt(request.id, list(zip(request.bundles, record.nodes, strict=True)))


def _fields(record: Record) -> tuple[Any, ...]:
    request = record.placing.request
    bundles = [in_units(dict(bundle)) for bundle in request.bundles]
    nodes = [node.hex() for node in record.nodes] if any(record.nodes) else []
    return request.id, request.name, record.placing.namespace, bundles, request.strategy, record.state, nodes
