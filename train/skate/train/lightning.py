"""Runs a Lightning `Trainer` in the training function of a `TorchTrainer`.

It builds on the package `lightning` or, where only that is installed, on `pytorch_lightning`.
"""

from __future__ import annotations

import importlib.util
import os
import tempfile
from typing import Any

from skate._common.checks import check_count, unsupported
from skate._common.packages import require
from skate._common.scratch import scratch_dir
from skate.train._checkpoint import Checkpoint
from skate.train._session import get_context, report
from skate.train.torch._prepare import get_device

_HAS_ONLY_OLD_NAME = importlib.util.find_spec("pytorch_lightning") and not importlib.util.find_spec("lightning")
pl: Any = require("pytorch_lightning" if _HAS_ONLY_OLD_NAME else "lightning.pytorch")
_environments: Any = require(f"{pl.__name__}.plugins.environments")

__all__ = [
    "RayDDPStrategy",
    "RayDeepSpeedStrategy",
    "RayFSDPStrategy",
    "RayLightningEnvironment",
    "RayTrainReportCallback",
    "prepare_trainer",
]


class RayLightningEnvironment(_environments.LightningEnvironment):  # type: ignore[misc]
    """Tells Lightning that the ranks exist already, and which one this is."""

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def world_size(self) -> int:
        return get_context().world_size

    def global_rank(self) -> int:
        return get_context().world_rank

    def local_rank(self) -> int:
        return get_context().local_rank

    def node_rank(self) -> int:
        return get_context().node_rank

    def teardown(self) -> None:
        """Lightning's own would delete `WORLD_SIZE`, though the group goes on."""


class _OnRank:
    """Lightning would work these out from `devices` and `num_nodes`, but nodes may have unequal numbers of ranks."""

    @property
    def root_device(self) -> Any:
        return get_device()

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        return {"num_replicas": get_context().world_size, "rank": get_context().world_rank}


class RayDDPStrategy(_OnRank, pl.strategies.DDPStrategy):  # type: ignore[misc]
    def _setup_model(self, model: Any) -> Any:
        from skate.train.torch._parallel import speed_up

        replica = super()._setup_model(model)
        if self._ddp_comm_hook is None:
            speed_up(replica)
        return replica


class _OwnPath(str):
    """A path in a folder that goes when this rank does, even if it is killed."""


class RayFSDPStrategy(_OnRank, pl.strategies.FSDPStrategy):  # type: ignore[misc]
    def broadcast(self, obj: Any, src: int = 0) -> Any:
        """FSDP would have every rank write to rank 0's path, which on another node nobody would remove."""
        return obj if isinstance(obj, _OwnPath) else super().broadcast(obj, src)


class RayDeepSpeedStrategy:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise unsupported("DeepSpeed", "Use RayFSDPStrategy or RayDDPStrategy.")


class RayTrainReportCallback(pl.Callback):  # type: ignore[misc]
    """Reports what has been logged after each epoch, with a checkpoint after every `checkpoint_frequency` of them.

    The last weights are always stored.
    """

    CHECKPOINT_NAME = "checkpoint.ckpt"

    def __init__(self, *, checkpoint_frequency: int = 1) -> None:
        check_count("checkpoint_frequency", checkpoint_frequency, 1)
        self._frequency = checkpoint_frequency
        self._unsaved: dict[str, Any] | None = None
        """The last report, if it had no checkpoint."""

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        metrics = {**trainer.callback_metrics, "epoch": trainer.current_epoch, "step": trainer.global_step}
        if (done := trainer.current_epoch + 1) % self._frequency and done != trainer.max_epochs:
            self._unsaved = metrics
            report(metrics)
        else:
            self._save(trainer, metrics)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._unsaved is not None:  # it stopped early
            self._save(trainer, self._unsaved)

    def _save(self, trainer: Any, metrics: dict[str, Any]) -> None:
        self._unsaved = None
        with tempfile.TemporaryDirectory(prefix="checkpoint-", dir=scratch_dir()) as folder:
            trainer.save_checkpoint(_OwnPath(os.path.join(folder, self.CHECKPOINT_NAME)), weights_only=False)
            report(metrics, Checkpoint.from_directory(folder))


def prepare_trainer(trainer: Any) -> Any:
    """Check that the trainer will use this group of workers, and return it."""
    if not isinstance(trainer.strategy, RayDDPStrategy | RayFSDPStrategy):
        raise RuntimeError(
            f"The Lightning trainer's strategy is {type(trainer.strategy).__name__}, which knows nothing of the other "
            "workers. Pass strategy=RayDDPStrategy() or RayFSDPStrategy()."
        )
    if not isinstance(environment := trainer.strategy.cluster_environment, RayLightningEnvironment):
        raise RuntimeError(
            f"The Lightning trainer's environment is {type(environment).__name__}, which has the wrong ranks. "
            "Pass plugins=[RayLightningEnvironment()]."
        )
    return trainer
