"""Data-parallel training that survives crashes. Importing this package loads no torch."""

from skate.train._checkpoint import Checkpoint
from skate.train._config import CheckpointConfig, FailureConfig, RunConfig, ScalingConfig, SyncConfig
from skate.train._result import Result
from skate.train._session import TrainContext, get_checkpoint, get_context, get_dataset_shard, report

__all__ = [
    "Checkpoint",
    "CheckpointConfig",
    "FailureConfig",
    "Result",
    "RunConfig",
    "ScalingConfig",
    "SyncConfig",
    "TrainContext",
    "get_checkpoint",
    "get_context",
    "get_dataset_shard",
    "report",
]
