"""What running code can learn about itself."""

from __future__ import annotations

from typing import Any

from skate._engine import Context
from skate._session import running_engine
from skate.actor import ActorHandle

__all__ = ["RuntimeContext", "get_runtime_context"]


class RuntimeContext:
    """Describes whichever driver, task or actor is asking, at the time that it asks. Ids are hex strings."""

    @property
    def _now(self) -> Context:
        return running_engine().context()

    def get_job_id(self) -> str:
        return self._now.job_id

    def get_node_id(self) -> str:
        return self._now.node_id

    def get_worker_id(self) -> str:
        return self._now.worker_id

    def get_task_id(self) -> str | None:
        return self._now.task_id

    def get_task_name(self) -> str | None:
        return self._now.task_name

    def get_actor_id(self) -> str | None:
        return self._now.actor_id

    def get_actor_name(self) -> str | None:
        return self._now.actor_name

    def get_accelerator_ids(self) -> dict[str, list[str]]:
        return {"GPU": list(self._now.gpus)}

    def get_assigned_resources(self) -> dict[str, float]:
        return self._now.resources

    def get_placement_group_id(self) -> str | None:
        group = self._now.placement_group
        return None if group is None else group.hex()

    def is_canceled(self) -> bool:
        """Whether this call has been cancelled. A synchronous actor's method is never interrupted: it can ask."""
        return self._now.cancelled

    @property
    def namespace(self) -> str:
        return self._now.namespace

    @property
    def runtime_env(self) -> dict[str, Any]:
        return self._now.runtime_env

    @property
    def gcs_address(self) -> str:
        return self._now.address

    @property
    def should_capture_child_tasks_in_placement_group(self) -> bool:
        return self._now.captures_children

    @property
    def was_current_actor_reconstructed(self) -> bool:
        return self._now.actor_restarted

    @property
    def current_actor(self) -> ActorHandle[Any]:
        if (found := running_engine().current_actor()) is None:
            raise RuntimeError("current_actor is only available inside an actor.")
        return ActorHandle(*found)


def get_runtime_context() -> RuntimeContext:
    running_engine()
    return RuntimeContext()
