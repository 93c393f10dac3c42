"""Data-parallel training that survives crashes. Importing this package loads no torch."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from skate.train._checkpoint import Checkpoint
from skate.train._config import CheckpointConfig, FailureConfig, RunConfig, ScalingConfig, SyncConfig
from skate.train._result import Result
from skate.train._session import TrainContext, get_checkpoint, get_context, get_dataset_shard, report
from skate.train.error import TrainingFailedError, WorkerGroupError

__all__ = [
    "TRAIN_DATASET_KEY",
    "Checkpoint",
    "CheckpointConfig",
    "DataConfig",
    "FailureConfig",
    "Result",
    "RunConfig",
    "ScalingConfig",
    "SyncConfig",
    "TrainContext",
    "TrainingFailedError",
    "UserCallback",
    "WorkerGroupError",
    "average_weights",
    "collective",
    "get_checkpoint",
    "get_context",
    "get_dataset_shard",
    "report",
]  # not "torch", or `import *` would hide PyTorch

_HOMES = {
    "TRAIN_DATASET_KEY": "_shards",
    "DataConfig": "_shards",
    "UserCallback": "_callback",
    "average_weights": "_fusion",
}

if TYPE_CHECKING:
    from skate.train import collective
    from skate.train import torch as torch
    from skate.train._callback import UserCallback
    from skate.train._fusion import average_weights
    from skate.train._shards import TRAIN_DATASET_KEY, DataConfig
else:

    def __getattr__(name: str) -> Any:
        """Load the rest on first use, since each trial of a sweep imports this package."""
        if name in ("collective", "huggingface", "lightning", "torch"):
            return importlib.import_module(f"skate.train.{name}")
        if name in _HOMES:
            return getattr(importlib.import_module(f"skate.train.{_HOMES[name]}"), name)
        raise AttributeError(f"module 'skate.train' has no attribute {name!r}")
