"""Training as a class, which Tune advances a step at a time."""

from __future__ import annotations

import functools
import json
import os
import pickle
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cloudpickle

from skate._common.checks import check_type
from skate.train import Checkpoint, Result, get_context
from skate.train._checkpoint import DICT_FILE
from skate.train._metrics import plain
from skate.tune._progress import Progress

__all__ = ["Trainable"]

_STATE_FILE = ".trainable.json"
_FORMAT_VERSION = 1


class Trainable:
    """Override `step`, and usually `setup`, `save_checkpoint` and `load_checkpoint`. It also works without Tune."""

    _last_result: dict[str, Any] | None

    _progress: Progress

    def __init__(self, config: dict[str, Any] | None = None) -> None:
        self._begin_trial(config or {})
        self.setup(self.config)

    def setup(self, config: dict[str, Any]) -> None:
        """Build the model and load the data."""

    def step(self) -> Mapping[str, Any]:
        """Train for one iteration, and return its metrics. With `done=True` among them, the trial ends."""
        raise NotImplementedError(f"{type(self).__name__} must define step().")

    def save_checkpoint(self, checkpoint_dir: str) -> dict[str, Any] | str | None:
        """Write files into the folder, or return a dict. `load_checkpoint` is given the folder or that dict."""
        raise NotImplementedError(f"{type(self).__name__} must define save_checkpoint() to be paused or saved.")

    def load_checkpoint(self, checkpoint: Any) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define load_checkpoint() to go on from a checkpoint.")

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """Under `reuse_actors`: get ready for another trial and return True, or else be replaced by a new instance."""
        return False

    def cleanup(self) -> None:
        """Release whatever `setup` took."""

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> Any:
        """What a trial with this config holds, as for `with_resources`. None is one CPU."""
        return None

    def train(self) -> dict[str, Any]:
        """Call `step`, and add the iteration and the times to its metrics."""
        began = time.perf_counter()
        metrics = self.step()
        check_type(f"What {type(self).__name__}.step() returns", metrics, Mapping, 'a dict such as {"loss": 0.1}')
        self._last_result = self._progress.stamp(plain(dict(metrics)), time.perf_counter() - began)
        return self._last_result | {"trial_id": self.trial_id, "config": self.config}

    def save(self, checkpoint_dir: str | os.PathLike[str] | None = None) -> Result:
        """Write a checkpoint, by default under `logdir`. It is the `checkpoint` of what this returns."""
        folder = Path(checkpoint_dir or Path(self.logdir, f"saved_{self.iteration:06d}")).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        returned = self.save_checkpoint(str(folder))
        state: dict[str, Any] = {"format_version": _FORMAT_VERSION, "counters": self._progress.counters, "file": "."}
        if isinstance(returned, Mapping):
            (folder / DICT_FILE).write_bytes(cloudpickle.dumps(returned))
            state["file"] = DICT_FILE
        elif returned is not None:
            if not (isinstance(returned, str | os.PathLike) and Path(returned).absolute().is_relative_to(folder)):
                raise ValueError(f"save_checkpoint() must return None, a dict or a path in {folder}, not {returned!r}.")
            state["file"] = os.path.relpath(returned, folder)
        (folder / _STATE_FILE).write_text(json.dumps(state))
        return Result(self._last_result, Checkpoint(folder), None, str(folder), config=self.config, history=[])

    def restore(self, checkpoint_path: str | os.PathLike[str] | Checkpoint | Result) -> None:
        """Go on from a checkpoint, at the iteration that made it."""
        given: Any = checkpoint_path.checkpoint if isinstance(checkpoint_path, Result) else checkpoint_path
        with (given if isinstance(given, Checkpoint) else Checkpoint(given)).as_directory() as directory:
            state_file = Path(directory, _STATE_FILE)
            state = json.loads(state_file.read_bytes()) if state_file.exists() else {}
            if state.get("format_version", 0) > _FORMAT_VERSION:
                raise RuntimeError(f"The checkpoint at {directory} was made by a newer Skate. Upgrade Skate.")
            before = self._progress
            self._progress = Progress(state.get("counters"))
            path = Path(directory, state.get("file", "."))
            try:
                self.load_checkpoint(pickle.loads(path.read_bytes()) if path.name == DICT_FILE else str(path))
            except BaseException:
                self._progress = before
                raise

    def stop(self) -> None:
        self.cleanup()

    def get_config(self) -> dict[str, Any]:
        return self.config

    @property
    def iteration(self) -> int:
        """How many steps are complete."""
        return int(self._progress.counters["training_iteration"])

    training_iteration = iteration

    @functools.cached_property
    def logdir(self) -> str:
        return self._trial.trial_dir or tempfile.mkdtemp(prefix=f"{type(self).__name__}-")

    @property
    def trial_id(self) -> str:
        return self._trial.trial_id or "default"

    @property
    def trial_name(self) -> str:
        return self._trial.trial_name or "default"

    @property
    def trial_resources(self) -> Any:
        return self._trial.trial_resources

    def _begin_trial(self, config: dict[str, Any]) -> None:
        self.config, self._trial, self._progress = config, get_context(), Progress()
        self._last_result = None
        vars(self).pop("logdir", None)


def can_be_saved(cls: type[Trainable]) -> bool:
    return cls.save_checkpoint is not Trainable.save_checkpoint
