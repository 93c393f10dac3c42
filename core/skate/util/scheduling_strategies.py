"""Values for the `scheduling_strategy` option, besides "DEFAULT" and "SPREAD"."""

from __future__ import annotations

from dataclasses import dataclass

from skate._checks import is_count, is_flag, is_text
from skate.util.placement_group import PlacementGroup

__all__ = ["NodeAffinitySchedulingStrategy", "PlacementGroupSchedulingStrategy"]


@dataclass(frozen=True)
class PlacementGroupSchedulingStrategy:
    """Run inside a group: in one bundle, or in any that has room. A group of None opts out of a parent's capture."""

    placement_group: PlacementGroup | None
    placement_group_bundle_index: int = -1
    placement_group_capture_child_tasks: bool | None = None

    def __post_init__(self) -> None:
        group, index = self.placement_group, self.placement_group_bundle_index
        if group is not None and not isinstance(group, PlacementGroup):
            raise TypeError(f"placement_group must be None or come from skate.util.placement_group(), not {group!r}.")
        is_count(-1)("placement_group_bundle_index", index)
        if group is None and index != -1:
            raise ValueError(f"placement_group_bundle_index is {index}, but no placement_group was given.")
        if group is not None and index >= group.bundle_count:
            raise ValueError(
                f"placement_group_bundle_index is {index}, but the group's last bundle is {group.bundle_count - 1}. "
                "Use -1 for any bundle."
            )
        if self.placement_group_capture_child_tasks is not None:
            is_flag("placement_group_capture_child_tasks", self.placement_group_capture_child_tasks)


@dataclass(frozen=True)
class NodeAffinitySchedulingStrategy:
    """Run on one node. If that node is dead or can never fit the work, a `soft` request runs elsewhere."""

    node_id: str
    soft: bool

    def __post_init__(self) -> None:
        is_text("node_id", self.node_id)
        is_flag("soft", self.soft)
