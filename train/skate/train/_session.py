"""What a training function sees of its run. A rank of a trainer and a trial of Tune each supply a `Session`."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from skate._common.checks import check_folder_name, check_type
from skate.train._checkpoint import Checkpoint, folder_of
from skate.train._metrics import plain


@dataclass(frozen=True, kw_only=True)
class TrainContext:
    """Where this process stands in its run. The trial's fields are None outside Tune."""

    experiment_name: str | None = None
    world_size: int = 1
    world_rank: int = 0
    local_world_size: int = 1
    local_rank: int = 0
    node_rank: int = 0
    trial_id: str | None = None
    trial_name: str | None = None
    trial_dir: str | None = None
    trial_resources: Any = None
    metadata: Mapping[str, Any] = field(default_factory=dict)

    def get_experiment_name(self) -> str | None:
        return self.experiment_name

    def get_world_size(self) -> int:
        return self.world_size

    def get_world_rank(self) -> int:
        return self.world_rank

    def get_local_world_size(self) -> int:
        return self.local_world_size

    def get_local_rank(self) -> int:
        return self.local_rank

    def get_node_rank(self) -> int:
        return self.node_rank

    def get_trial_id(self) -> str | None:
        return self.trial_id

    def get_trial_name(self) -> str | None:
        return self.trial_name

    def get_trial_dir(self) -> str | None:
        return self.trial_dir

    def get_trial_resources(self) -> Any:
        return self.trial_resources

    def get_metadata(self) -> dict[str, Any]:
        return dict(self.metadata)


class Session:
    """The reporting protocol. This base class is what a training function gets when it is simply called."""

    context = TrainContext()

    def report(self, metrics: dict[str, Any], checkpoint: Checkpoint | None, checkpoint_dir_name: str | None) -> None:
        """Record checked, plain metrics, and copy the checkpoint before returning. It may raise to end the function."""
        warnings.warn("report() records nothing outside a trainer or a Tune trial.", stacklevel=3)

    def get_checkpoint(self) -> Checkpoint | None:
        """The latest checkpoint, in a form that this process can read."""
        return None

    def get_dataset_shard(self, name: str) -> Any:
        raise RuntimeError("get_dataset_shard() works only in the training function of a trainer that has datasets.")

    def meet(self, call: str, value: Any) -> Any:
        """Wait until every rank has made this call, and return rank 0's value."""
        return value


_OUTSIDE = Session()
_of_thread: ContextVar[Session | None] = ContextVar("skate.train.session", default=None)
_of_process: list[Session] = []
"""For threads that the training function starts. It holds several only in local mode."""


@contextlib.contextmanager
def activate(session: Session) -> Iterator[None]:
    token = _of_thread.set(session)
    _of_process.append(session)
    try:
        yield
    finally:
        _of_process.remove(session)
        _of_thread.reset(token)


def current() -> Session | None:
    # In local mode the main thread is the driver's, and a killed function's thread may linger beside it.
    may_be_helper = _of_process and threading.current_thread() is not threading.main_thread()
    return _of_thread.get() or (_of_process[-1] if may_be_helper else None)


def current_or_default() -> Session:
    return current() or _OUTSIDE


def report(
    metrics: Mapping[str, Any], checkpoint: Checkpoint | None = None, checkpoint_dir_name: str | None = None
) -> None:
    """Record metrics, and store a checkpoint. Every rank must call it equally often."""
    check_type("metrics", metrics, Mapping, 'a dict such as {"loss": 0.1}')
    if checkpoint is not None:
        check_type("checkpoint", checkpoint, Checkpoint, "a Checkpoint, such as Checkpoint.from_directory(folder)")
        _check_is_folder(checkpoint)
    if checkpoint_dir_name is not None:
        check_folder_name("checkpoint_dir_name", checkpoint_dir_name)
    current_or_default().report(plain(dict(metrics)), checkpoint, checkpoint_dir_name)


def _check_is_folder(checkpoint: Checkpoint) -> None:
    folder = folder_of(checkpoint)
    if not folder.exists():
        raise FileNotFoundError(f"There is no folder {folder} to report. Call report() before deleting it.")
    if folder.is_local and not folder.exists("."):
        raise NotADirectoryError(f"{folder} is a file. A checkpoint is a folder: pass the one that holds the file.")


def get_checkpoint() -> Checkpoint | None:
    """The checkpoint to go on from, or None at a fresh start."""
    return current_or_default().get_checkpoint()


def get_context() -> TrainContext:
    return current_or_default().context


def get_dataset_shard(dataset_name: str | None = None) -> Any:
    """This rank's part of one of the trainer's `datasets`. The name may be left out if there is only one."""
    return current_or_default().get_dataset_shard(dataset_name or "")
