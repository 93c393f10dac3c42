"""The part of the engine that only asks Ray: placement groups, keys, nodes and the runtime context."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any

import ray

from skate._definitions import Interface
from skate._engine import Context, GroupInfo, NodeInfo
from skate._ray.options import native_group
from skate._ray.tables import Table
from skate._ray.values import Ref, Values
from skate._wire.series import Series

_USERS = Table("skate")
_BUNDLE_RESOURCE = re.compile(r".+_group_(\d+_)?[0-9a-f]{36}")
"""Ray lists what a placement group has reserved under names like these."""


class ClusterCalls:
    values: Values
    interface: Interface | None = None
    """That of the actor that this process is."""

    def preload(self, modules: list[str]) -> None:
        """There is no fork server to prepare."""

    def measure(self, series: Series, value: float) -> None:
        metric = _metric(series.name, series.kind, series.description, series.boundaries, tuple(dict(series.tags)))
        getattr(metric, {"counter": "inc", "gauge": "set", "histogram": "observe"}[series.kind])(
            value, dict(series.tags)
        )

    def actor_names(self) -> list[tuple[str, str]]:
        return [(found["namespace"], found["name"]) for found in ray.util.list_named_actors(all_namespaces=True)]

    def create_group(
        self,
        bundles: list[dict[str, float]],
        strategy: str,
        name: str,
        detached: bool,
        ready: Callable[[bytes], object],
    ) -> bytes:
        if name and self._named_group(name):
            raise ValueError(f"A placement group named {name!r} already exists. Remove it, or choose another name.")
        id: bytes = ray.util.placement_group(bundles, strategy, name, "detached" if detached else None).id.binary()
        return id

    def group_ready(self, id: bytes) -> Ref:
        return self.values.intern(native_group(id).ready())

    def remove_group(self, id: bytes) -> None:
        ray.util.remove_placement_group(native_group(id))

    def groups(self, id: bytes | None = None) -> list[GroupInfo]:
        table = ray.util.placement_group_table
        return [
            self._describe_group(row) for row in (table().values() if id is None else [table(native_group(id))]) if row
        ]

    def _describe_group(self, row: dict[str, Any]) -> GroupInfo:
        id, name, state = bytes.fromhex(row["placement_group_id"]), row["name"], row["state"]
        # Ray does not say which namespace a group has, but finds one by name in this one.
        is_here = name and state != "REMOVED" and self._named_group(name) == id
        return GroupInfo(
            id,
            name,
            self.context().namespace if is_here else "",
            [dict(bundle) for _, bundle in sorted(row["bundles"].items())],
            row["strategy"],
            "PENDING" if state == "PREPARED" else state,
            [node for _, node in sorted(row["bundles_to_node_id"].items())],
        )

    @staticmethod
    def _named_group(name: str) -> bytes | None:
        try:
            id: bytes = ray.util.get_placement_group(name).id.binary()
        except ValueError:
            return None
        return id

    def kv_put(self, key: str, value: bytes, overwrite: bool) -> bool:
        return _USERS.put(key, value, overwrite)

    def kv_get(self, key: str) -> bytes | None:
        return _USERS.get(key)

    def kv_delete(self, key: str) -> bool:
        return _USERS.delete(key)

    def kv_keys(self, prefix: str) -> list[str]:
        return _USERS.keys(prefix)

    def nodes(self) -> list[NodeInfo]:
        available = ray._private.state.available_resources_per_node()
        return [
            NodeInfo(
                node["NodeID"],
                node["Alive"],
                node["NodeManagerAddress"],
                node["NodeManagerHostname"],
                _without_bundles(node["Resources"]),
                _without_bundles(available.get(node["NodeID"], {})),
            )
            for node in ray.nodes()
        ]

    def context(self) -> Context:
        now = ray.get_runtime_context()
        if now.worker.mode != ray.WORKER_MODE:
            return self._process
        group = now.get_placement_group_id()
        is_async = self.interface is not None and self.interface.is_async
        return dataclasses.replace(
            self._process,
            task_id=now.get_task_id(),
            task_name=now.get_task_name(),
            cancelled=not is_async and now.is_canceled(),  # a coroutine is told by a CancelledError
            resources=now.get_assigned_resources(),
            gpus=now.get_accelerator_ids()["GPU"],
            placement_group=group and bytes.fromhex(group),
            captures_children=now.should_capture_child_tasks_in_placement_group,
            **(self._actor if self.interface else {}),
        )

    @functools.cached_property
    def _process(self) -> Context:
        now = ray.get_runtime_context()
        node = now.worker.node
        return Context(
            now.get_job_id(),
            now.get_node_id(),
            now.get_worker_id(),
            now.namespace,
            now.gcs_address,
            node.get_session_dir_path(),
            node.node_ip_address,
            dict(now.runtime_env),
        )

    @functools.cached_property
    def _actor(self) -> dict[str, Any]:
        now = ray.get_runtime_context()
        return {
            "actor_id": now.get_actor_id(),
            "actor_name": now.get_actor_name() or None,
            "actor_restarted": bool(now.was_current_actor_reconstructed),
        }


def _without_bundles(resources: dict[str, float]) -> dict[str, float]:
    return {name: amount for name, amount in resources.items() if amount and not _BUNDLE_RESOURCE.fullmatch(name)}


@functools.cache
def _metric(name: str, kind: str, description: str, boundaries: tuple[float, ...], tag_keys: tuple[str, ...]) -> Any:
    from ray.util import metrics

    options = {"boundaries": list(boundaries)} if boundaries else {}
    return getattr(metrics, kind.title())(name, description, tag_keys=tag_keys, **options)
