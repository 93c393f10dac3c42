"""Placement groups, pools, queues and other tools that are built on tasks and actors."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from skate.util import scheduling_strategies
from skate.util._lookups import actor_death, get_node_ip_address, list_named_actors

# Loading a submodule binds its name here. This one must be loaded first, so that the function takes the name over.
from skate.util.placement_group import (
    get_current_placement_group,
    get_placement_group,
    placement_group,
    placement_group_table,
    remove_placement_group,
)

__all__ = [
    "ActorPool",
    "Executor",
    "actor_death",
    "as_completed",
    "deregister_serializer",
    "get_current_placement_group",
    "get_node_ip_address",
    "get_placement_group",
    "inspect_serializability",
    "joblib",
    "kv",
    "list_named_actors",
    "map_unordered",
    "metrics",
    "multiprocessing",
    "placement_group",
    "placement_group_table",
    "preload",
    "queue",
    "register_serializer",
    "remove_placement_group",
    "scheduling_strategies",
    "state",
]

_SUBMODULES = ("client", "joblib", "kv", "metrics", "multiprocessing", "queue", "sgd", "state")
_HOMES = {
    "ActorPool": "actor_pool",
    "Executor": "_executor",
    "as_completed": "_unordered",
    "map_unordered": "_unordered",
    "preload": "_preloading",
    "deregister_serializer": "_serialization",
    "inspect_serializability": "_serialization",
    "register_serializer": "_serialization",
}

if TYPE_CHECKING:
    from skate.util import joblib, kv, metrics, multiprocessing, queue, state
    from skate.util._executor import Executor
    from skate.util._preloading import preload
    from skate.util._serialization import deregister_serializer, inspect_serializability, register_serializer
    from skate.util._unordered import as_completed, map_unordered
    from skate.util.actor_pool import ActorPool
else:

    def __getattr__(name: str) -> Any:
        """Load the rest on first use, since checking a task's options imports this package."""
        if name in _SUBMODULES:
            return importlib.import_module(f"skate.util.{name}")
        if name in _HOMES:
            return getattr(importlib.import_module(f"skate.util.{_HOMES[name]}"), name)
        raise AttributeError(f"module 'skate.util' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
