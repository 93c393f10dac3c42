"""Placement groups, pools, queues and other tools that are built on tasks and actors."""

from __future__ import annotations

from skate.util import scheduling_strategies

# Loading a submodule binds its name here. This one must be loaded first, so that the function takes the name over.
from skate.util.placement_group import (
    get_current_placement_group,
    get_placement_group,
    placement_group,
    placement_group_table,
    remove_placement_group,
)

__all__ = [
    "get_current_placement_group",
    "get_placement_group",
    "placement_group",
    "placement_group_table",
    "remove_placement_group",
    "scheduling_strategies",
]
