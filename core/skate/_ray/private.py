"""The private names of Ray's that this engine uses. They have no public counterpart."""

from __future__ import annotations

import importlib
from operator import attrgetter

import ray

TESTED = "2.61"

_NAMES = {
    "ray._private.state": ("actors", "available_resources_per_node"),
    "ray._private.worker": ("global_worker.node",),
    "ray._private.node": ("Node.get_session_dir_path",),
    "ray.actor": ("ActorMethod._remote",),
    "ray.experimental.internal_kv": ("_internal_kv_del", "_internal_kv_get", "_internal_kv_list", "_internal_kv_put"),
}
_OF_A_HANDLE = ("_ray_actor_id", "_ray_method_signatures", "_ray_weak_ref")


def check_names() -> None:
    """Refuse a Ray that lacks one of them, before any work is sent to it."""
    missing = [f"{module}.{name}" for module, names in _NAMES.items() for name in names if not _has(module, name)]
    assigned = ray.actor.ActorHandle.__init__.__code__.co_names
    missing += [f"ray.actor.ActorHandle.{name}" for name in _OF_A_HANDLE if name not in assigned]
    if missing:
        raise RuntimeError(
            f"The Ray engine cannot work with Ray {ray.__version__}, which lacks {', '.join(missing)}. "
            f"It is tested with Ray {TESTED}. Use that, or Skate's own engine."
        )


def _has(module: str, name: str) -> bool:
    try:
        attrgetter(name)(importlib.import_module(module))
    except (ImportError, AttributeError):
        return False
    return True
