"""Placement groups: bundles of resources that are reserved all together or not at all."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable

from skate._head.tables import Names
from skate._node.clients import Client
from skate._node.objects import Objects
from skate._node.resources import Grant, Pool, describe
from skate._wire.messages import Amounts, CreateGroup, Failure

REMOVED_GROUPS_KEPT = 1000


class Group:
    def __init__(self, request: CreateGroup, creator: Client, now: float) -> None:
        self.id = request.id
        self.request = request
        self.job = creator.job
        self.creator: Client | None = None if request.detached else creator
        self.maker = task.id if (task := creator.running()) else None
        self.created_at = now
        self.state = "PENDING"
        self.grants: list[Grant] = []
        self.pools: list[Pool] = []
        """One for each bundle, once it is placed."""
        self.tenants = 0
        """Workers that hold part of it. Its resources go back only when they have gone."""


class Groups:
    def __init__(self, pool: Pool, objects: Objects) -> None:
        self._pool, self._objects = pool, objects
        self._names: Names[Group] = Names()
        self.live: dict[bytes, Group] = {}
        self.removed: OrderedDict[bytes, Group] = OrderedDict()
        self.pending: dict[tuple[Amounts, ...], OrderedDict[bytes, Group]] = {}
        """By shape, so that one attempt answers for every group of that shape."""

    def create(self, request: CreateGroup, creator: Client, now: float) -> Failure | None:
        is_too_wide = request.strategy == "STRICT_SPREAD" and len(request.bundles) > 1
        if is_too_wide or self._pool.emptied().acquire_all(largest_first(request.bundles)) is None:
            asked = ", ".join(map(describe, request.bundles[:20]))
            return Failure(
                "TaskUnschedulableError",
                f"The {request.strategy} placement group [{asked}] can never be placed: the cluster is one node with "
                f"{describe(self._pool.total.items())}. Ask for less, or declare more in skate.init().",
            )
        group = Group(request, creator, now)
        if request.name and self._names.claim(group.job.config.namespace, request.name, group) is not group:
            return name_taken(request.name)
        self.live[group.id] = group
        self.pending.setdefault(tuple(request.bundles), OrderedDict())[group.id] = group
        self._objects.create_pinned(group.id, group.job)
        return None

    def place(self) -> None:
        for bundles, line in list(self.pending.items()):
            ordered = largest_first(bundles)
            while line and (grants := self._pool.acquire_all(ordered)) is not None:
                group = line.popitem(last=False)[1]
                group.state, group.grants = "CREATED", in_order_of(bundles, grants)
                group.pools = [grant.as_pool() for grant in group.grants]
                self._objects.resolve(group.id, group.request.ready, group.job)
            if not line:
                del self.pending[bundles]

    def remove(self, group: Group) -> None:
        if group.state == "PENDING":
            shape = tuple(group.request.bundles)
            del self.pending[shape][group.id]
            if not self.pending[shape]:
                del self.pending[shape]
            self._objects.resolve(group.id, removal(group.id), group.job)
        if group.request.name:
            self._names.release(group.job.config.namespace, group.request.name)
        group.state, group.creator = "REMOVED", None
        self.removed[group.id] = self.live.pop(group.id)
        if len(self.removed) > REMOVED_GROUPS_KEPT:
            self._objects.unpin([self.removed.popitem(last=False)[0]])
        self.settle(group)

    @staticmethod
    def settle(group: Group) -> None:
        if group.state == "REMOVED" and not group.tenants:
            while group.grants:
                group.grants.pop().release()


def name_taken(name: str) -> Failure:
    return Failure("ValueError", f"A placement group named {name!r} exists. Choose another name.")


def removal(id: bytes, for_actor: bool = False) -> Failure:
    kind = "ActorPlacementGroupRemoved" if for_actor else "TaskPlacementGroupRemoved"
    return Failure(kind, f"The placement group {id.hex()} was removed, along with the work in it.", on_purpose=True)


def in_order_of(bundles: Iterable[Amounts], grants: list[Grant]) -> list[Grant]:
    by_shape: dict[Amounts, list[Grant]] = {}
    for grant in reversed(grants):
        by_shape.setdefault(grant.amounts, []).append(grant)
    return [by_shape[bundle].pop() for bundle in bundles]


def largest_first(bundles: list[Amounts] | tuple[Amounts, ...]) -> list[Amounts]:
    """Shares of GPUs pack better in this order."""
    return sorted(bundles, key=lambda bundle: -dict(bundle).get("GPU", 0))
