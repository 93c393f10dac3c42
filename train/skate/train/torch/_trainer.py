"""The trainer for PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from skate._common.checks import check_type
from skate.train._checkpoint import Checkpoint
from skate.train._config import RunConfig, ScalingConfig
from skate.train._shards import DataConfig
from skate.train._trainer import Trainer
from skate.train.torch._backend import TorchBackend
from skate.train.torch._config import TorchConfig


class TorchTrainer(Trainer):
    """Runs a function on each of a group of workers, which have joined one `torch.distributed` process group."""

    _TUNABLE = (*Trainer._TUNABLE, "torch_config")

    def __init__(
        self,
        train_loop_per_worker: Callable[..., Any],
        *,
        train_loop_config: Mapping[str, Any] | None = None,
        torch_config: TorchConfig | None = None,
        scaling_config: ScalingConfig | None = None,
        run_config: RunConfig | None = None,
        datasets: Mapping[str, Any] | None = None,
        dataset_config: DataConfig | None = None,
        metadata: Mapping[str, Any] | None = None,
        resume_from_checkpoint: Checkpoint | None = None,
    ) -> None:
        self.torch_config = TorchConfig() if torch_config is None else torch_config
        super().__init__(
            train_loop_per_worker,
            train_loop_config=train_loop_config,
            scaling_config=scaling_config,
            run_config=run_config,
            datasets=datasets,
            dataset_config=dataset_config,
            metadata=metadata,
            resume_from_checkpoint=resume_from_checkpoint,
        )

    def _check(self) -> None:
        super()._check()
        check_type("torch_config", self.torch_config, TorchConfig, "a TorchConfig")

    def _backend(self) -> TorchBackend:
        return TorchBackend(self.torch_config)
