"""The one node of local mode. Placement groups reserve its resources; tasks and actors are only checked for fit."""

from __future__ import annotations

import dataclasses
import socket
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from skate._engine import GroupInfo, NodeInfo
from skate._local.objects import Objects, failure, snapshot
from skate._node.gpus import find_gpus
from skate._node.machine import cpu_count, memory_limit
from skate._refs import ObjectRef
from skate._wire.messages import UNITS
from skate.exceptions import TaskPlacementGroupRemoved, TaskUnschedulableError

Resources = dict[str, float]


@dataclasses.dataclass
class Group:
    info: GroupInfo
    ready: ObjectRef[Any]
    value: object
    """What `ready` resolves to."""


class Machine:
    """The caller holds the lock."""

    def __init__(self, objects: Objects, options: Mapping[str, Any], namespace: str) -> None:
        self.address: str = options.get("_node_ip_address", "127.0.0.1")
        self.gpus, model = find_gpus(int(options["num_gpus"]) if "num_gpus" in options else None)
        amounts = {
            "CPU": options.get("num_cpus", cpu_count()),
            "GPU": len(self.gpus),
            "memory": options.get("_memory", memory_limit()[0]),
            f"accelerator_type:{model}": 1 if model else 0,
            f"node:{self.address}": 1,
            **options.get("resources", {}),
        }
        self.groups: dict[bytes, Group] = {}
        self._objects = objects
        self._total = {name: float(amount) for name, amount in amounts.items() if amount}
        self._free = _units([self._total])
        self._namespace = namespace

    def describe(self) -> NodeInfo:
        free = {name: units / UNITS for name, units in self._free.items() if units}
        return NodeInfo(self._objects.node.hex(), True, self.address, socket.gethostname(), dict(self._total), free)

    def fits(self, demand: Resources) -> bool:
        return _covers(self._total, demand)

    def check_bundles(self, name: str, demand: Resources, bundles: list[Resources], index: int) -> None:
        candidates = bundles if index == -1 else [bundles[index]]
        if not any(_covers(bundle, demand) for bundle in candidates):
            raise ValueError(f"{name} asks for {demand}, which fits none of the bundles that it may use: {candidates}.")

    def create_group(
        self, bundles: list[Resources], strategy: str, name: str, value_of: Callable[[bytes], object]
    ) -> bytes:
        if name and any(group.info.name == name and group.info.state != "REMOVED" for group in self.groups.values()):
            raise ValueError(f"A placement group named {name!r} already exists. Remove it, or choose another name.")
        if not _units(bundles) <= _units([self._total]) or (strategy == "STRICT_SPREAD" and len(bundles) > 1):
            raise TaskUnschedulableError(
                f"The placement group asks for {bundles} ({strategy}), but there is one node, with {self._total}."
            )
        ready = self._objects.create()
        info = GroupInfo(ready._id, name, self._namespace, bundles, strategy, "PENDING", [])
        self.groups[info.id] = Group(info, ready, value_of(info.id))
        self._place()
        return info.id

    def remove_group(self, id: bytes) -> None:
        if (group := self.groups.get(id)) is None:
            return
        if group.info.state == "CREATED":
            self._free += _units(group.info.bundles)
        group.info = dataclasses.replace(group.info, state="REMOVED")
        self._objects.resolve(group.ready, failure(TaskPlacementGroupRemoved, "The placement group was removed."))
        self._place()

    def _place(self) -> None:
        for group in self.groups.values():
            if group.info.state == "PENDING" and (needed := _units(group.info.bundles)) <= self._free:
                self._free -= needed
                nodes = [self._objects.node.hex()] * len(group.info.bundles)
                group.info = dataclasses.replace(group.info, state="CREATED", nodes=nodes)
                self._objects.resolve(group.ready, snapshot(group.value, "the placement group"))


def _units(tables: Iterable[Mapping[str, float]]) -> Counter[str]:
    total: Counter[str] = Counter()
    for table in tables:
        total.update({name: round(amount * UNITS) for name, amount in table.items()})
    return total


def _covers(supply: Resources, demand: Resources) -> bool:
    return all(amount <= supply.get(name, 0) for name, amount in demand.items())
