"""Runs a `transformers.Trainer` in the training function of a `TorchTrainer`."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from skate._common.checks import check_type
from skate._common.packages import require
from skate._common.scratch import scratch_dir
from skate.train._checkpoint import Checkpoint
from skate.train._session import report
from skate.train.collective import barrier

__all__ = ["RayTrainReportCallback", "prepare_trainer"]

transformers: Any = require("transformers")
torch: Any = require("torch", "train")


class RayTrainReportCallback(transformers.TrainerCallback):  # type: ignore[misc]
    """Whenever the trainer saves, reports that checkpoint with the latest value of all that has been logged."""

    CHECKPOINT_NAME = "checkpoint"

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        metrics = {name: value for entry in state.log_history for name, value in entry.items()}
        saved = os.path.abspath(os.path.join(args.output_dir, f"checkpoint-{state.global_step}"))
        barrier()  # ranks on one disk write to the same folder
        with tempfile.TemporaryDirectory(prefix="checkpoint-", dir=scratch_dir()) as folder:
            if os.path.isdir(saved):
                os.symlink(saved, os.path.join(folder, self.CHECKPOINT_NAME))
            report(metrics | {"epoch": state.epoch, "step": state.global_step}, Checkpoint.from_directory(folder))


def prepare_trainer(trainer: Any) -> Any:
    """Let the trainer take a shard's batches as a dataset, and average in shared memory where that applies."""
    check_type("trainer", trainer, transformers.Trainer, "a transformers.Trainer")
    trainer.add_callback(_SpeedUp(trainer))
    trainer.add_callback(_GoOn())
    for_training, for_evaluation = trainer.get_train_dataloader, trainer.get_eval_dataloader

    def get_train_dataloader() -> Any:
        return _load(trainer.train_dataset, for_training)

    def get_eval_dataloader(eval_dataset: Any = None) -> Any:
        dataset = trainer.eval_dataset if eval_dataset is None else eval_dataset
        dataset = trainer.eval_dataset[dataset] if isinstance(dataset, str) else dataset
        return _load(dataset, lambda: for_evaluation(eval_dataset))

    trainer.get_train_dataloader, trainer.get_eval_dataloader = get_train_dataloader, get_eval_dataloader
    return trainer


def _load(dataset: Any, as_usual: Callable[[], Any]) -> Any:
    """An iterable that is no torch dataset holds this rank's batches, which must not be divided or batched again."""
    is_dataset = hasattr(dataset, "__getitem__") or not isinstance(dataset, Iterable)
    return as_usual() if is_dataset else torch.utils.data.DataLoader(_Batches(dataset), batch_size=None)


class _Batches(torch.utils.data.IterableDataset):  # type: ignore[misc]
    def __init__(self, batches: Iterable[Any]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Any]:
        return iter(self._batches)


class _GoOn(transformers.TrainerCallback):  # type: ignore[misc]
    """To resume on data without a length, Transformers 4.46 skips a batch for every step so far.

    If that is the whole first pass, it takes the data for empty, and ends as though it had finished.
    """

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._resumed_at = state.global_step or None

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._resumed_at == state.global_step < state.max_steps:
            control.should_training_stop = False
        self._resumed_at = None


class _SpeedUp(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        from skate.train.torch._parallel import speed_up

        if isinstance(model := self._trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel):
            speed_up(model)
