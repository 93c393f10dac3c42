"""The older form of `report` and its companions, with the methods of the context as functions."""

from typing import Any

from skate.train import get_checkpoint, get_context, get_dataset_shard, report

__all__ = [
    "get_checkpoint",
    "get_dataset_shard",
    "get_experiment_name",
    "get_local_rank",
    "get_local_world_size",
    "get_node_rank",
    "get_trial_dir",
    "get_trial_id",
    "get_trial_name",
    "get_trial_resources",
    "get_world_rank",
    "get_world_size",
    "report",
]


def get_experiment_name() -> str | None:
    return get_context().experiment_name


def get_local_rank() -> int:
    return get_context().local_rank


def get_local_world_size() -> int:
    return get_context().local_world_size


def get_node_rank() -> int:
    return get_context().node_rank


def get_trial_dir() -> str | None:
    return get_context().trial_dir


def get_trial_id() -> str | None:
    return get_context().trial_id


def get_trial_name() -> str | None:
    return get_context().trial_name


def get_trial_resources() -> Any:
    return get_context().trial_resources


def get_world_rank() -> int:
    return get_context().world_rank


def get_world_size() -> int:
    return get_context().world_size
