"""Placement groups: bundles of resources that are reserved all together or not at all."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from skate._api import wait
from skate._checks import is_amount, is_text, suggest
from skate._engine import GroupInfo
from skate._options import check_gpus, check_lifetime
from skate._refs import ObjectRef
from skate._session import running_engine

__all__ = [
    "PlacementGroup",
    "get_current_placement_group",
    "get_placement_group",
    "placement_group",
    "placement_group_table",
    "remove_placement_group",
]

_STRATEGIES = ("PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD")


@dataclass(frozen=True, repr=False)
class PlacementGroupID:
    _id: bytes

    def binary(self) -> bytes:
        return self._id

    def hex(self) -> str:
        return self._id.hex()

    def __repr__(self) -> str:
        return f"PlacementGroupID({self.hex()})"


class PlacementGroup:
    """A handle on a group. Dropping it frees nothing: the group lasts until it is removed, or its creator ends."""

    def __init__(self, id: PlacementGroupID, bundles: list[dict[str, float]]) -> None:
        self.id = id
        self._bundles = bundles

    @property
    def bundle_specs(self) -> list[dict[str, float]]:
        return [dict(bundle) for bundle in self._bundles]

    @property
    def bundle_count(self) -> int:
        return len(self._bundles)

    def ready(self) -> ObjectRef[PlacementGroup]:
        """Return a ref that resolves to this group once every bundle is reserved."""
        return running_engine().group_ready(self.id.binary())

    def wait(self, timeout_seconds: float | None = 30) -> bool:
        """Wait for the reservation, and return whether the group now has it."""
        wait([self.ready()], timeout=timeout_seconds)
        return any(info.state == "CREATED" for info in running_engine().groups(self.id.binary()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PlacementGroup) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"PlacementGroup({self.id.hex()}, {self._bundles})"


def placement_group(
    bundles: Sequence[Mapping[str, float]], strategy: str = "PACK", name: str = "", lifetime: str | None = None
) -> PlacementGroup:
    """Ask for `bundles`, such as `[{"CPU": 2, "GPU": 1}] * 4`, and return without waiting for them."""
    if not isinstance(bundles, list | tuple):
        raise ValueError(f'bundles must be a list of dicts, such as [{{"CPU": 1}}], not {bundles!r}.')
    if not bundles:
        raise ValueError("A placement group needs at least one bundle.")
    specs = [_checked_bundle(f"bundles[{index}]", bundle) for index, bundle in enumerate(bundles)]
    if strategy not in _STRATEGIES:
        raise ValueError(f"Unknown placement strategy {strategy!r}. {suggest(str(strategy).upper(), _STRATEGIES)}")
    if name not in ("", None):
        is_text("name", name)
    if lifetime is not None:
        check_lifetime("lifetime", lifetime)

    def handle(id: bytes) -> PlacementGroup:
        return PlacementGroup(PlacementGroupID(id), specs)

    return handle(running_engine().create_group(specs, strategy, name or "", lifetime == "detached", handle))


def remove_placement_group(placement_group: PlacementGroup) -> None:
    """Give the group's resources back. Its actors die, and its unfinished tasks fail."""
    running_engine().remove_group(_id_of(placement_group))


def get_placement_group(placement_group_name: str) -> PlacementGroup:
    """Return the group that has this name in the current namespace."""
    is_text("placement_group_name", placement_group_name)
    engine = running_engine()
    namespace = engine.context().namespace
    named = {
        info.name: info
        for info in engine.groups()
        if info.name and info.namespace == namespace and info.state != "REMOVED"
    }
    if placement_group_name not in named:
        raise ValueError(
            f"No placement group is named {placement_group_name!r} in the namespace {namespace!r}."
            + (f" {suggest(placement_group_name, named)}" if named else "")
        )
    return _handle(named[placement_group_name])


def get_current_placement_group() -> PlacementGroup | None:
    """Return the group that the current task or actor runs in, if any."""
    engine = running_engine()
    id = engine.context().placement_group
    return None if id is None else next(map(_handle, engine.groups(id)), None)


def placement_group_table(placement_group: PlacementGroup | None = None) -> dict[str, Any]:
    """Describe one group or, without an argument, every group by its hex id."""
    if placement_group is None:
        return {info.id.hex(): _row(info) for info in running_engine().groups()}
    return next(map(_row, running_engine().groups(_id_of(placement_group))), {})


def _checked_bundle(name: str, bundle: object) -> dict[str, float]:
    if not isinstance(bundle, Mapping) or not all(isinstance(key, str) for key in bundle):
        raise ValueError(f'{name} must be a dict from resource names to amounts, such as {{"CPU": 1}}, not {bundle!r}.')
    for resource, amount in bundle.items():
        (check_gpus if resource == "GPU" else is_amount)(f"{name}[{resource!r}]", amount)
    if not any(bundle.values()):
        raise ValueError(f"{name} must ask for more than 0 of some resource, but is {bundle!r}.")
    return {resource: float(amount) for resource, amount in bundle.items() if amount}


def _id_of(group: object) -> bytes:
    if not isinstance(group, PlacementGroup):
        raise TypeError(f"placement_group must come from skate.util.placement_group(), but is {group!r}.")
    return group.id.binary()


def _handle(info: GroupInfo) -> PlacementGroup:
    return PlacementGroup(PlacementGroupID(info.id), info.bundles)


def _row(info: GroupInfo) -> dict[str, Any]:
    return {
        "placement_group_id": info.id.hex(),
        "name": info.name,
        "bundles": dict(enumerate(info.bundles)),
        "bundles_to_node_id": dict(enumerate(info.nodes or [""] * len(info.bundles))),
        "strategy": info.strategy,
        "state": info.state,
        "stats": {"scheduling_state": {"PENDING": "NO_RESOURCES", "CREATED": "FINISHED"}.get(info.state, info.state)},
    }
