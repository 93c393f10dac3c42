"""What every trainer has, whatever its framework."""

from __future__ import annotations

import copy
import inspect
import os
import re
import tempfile
import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from skate._common.checks import check_type, unsupported
from skate._common.scratch import scratch_dir
from skate.train import _session
from skate.train._backend import Backend
from skate.train._callback import RunContext, UserCallback
from skate.train._checkpoint import Checkpoint, folder_of
from skate.train._config import CheckpointConfig, FailureConfig, RunConfig, ScalingConfig
from skate.train._controller import Controller, Job, takes_config
from skate.train._inputs import describe_inputs
from skate.train._manifest import FILE as MANIFEST_FILE
from skate.train._manifest import Manifest
from skate.train._progress import ProgressDisplay
from skate.train._records import open_records
from skate.train._result import Result
from skate.train._retention import settle_order, settle_stored_order
from skate.train._settings import describe, is_verbatim
from skate.train._shards import DataConfig, check_datasets, load, make_shards
from skate.train._storage import Folder

T = TypeVar("T", bound="Trainer")


class Trainer:
    """Runs one function on a group of workers."""

    _TUNABLE: tuple[str, ...] = ("train_loop_config", "scaling_config", "datasets", "dataset_config", "metadata")
    _is_restored = False

    def __init__(
        self,
        train_loop_per_worker: Callable[..., Any],
        *,
        train_loop_config: Mapping[str, Any] | None = None,
        scaling_config: ScalingConfig | None = None,
        run_config: RunConfig | None = None,
        datasets: Mapping[str, Any] | None = None,
        dataset_config: DataConfig | None = None,
        metadata: Mapping[str, Any] | None = None,
        resume_from_checkpoint: Checkpoint | None = None,
    ) -> None:
        self.train_loop_per_worker, self.train_loop_config = train_loop_per_worker, train_loop_config
        self.scaling_config = ScalingConfig() if scaling_config is None else scaling_config
        self.run_config = RunConfig() if run_config is None else run_config
        self.datasets = {} if datasets is None else datasets
        self.dataset_config = DataConfig() if dataset_config is None else dataset_config
        self.metadata = {} if metadata is None else metadata
        self.resume_from_checkpoint = resume_from_checkpoint
        self._check()

    def _check(self) -> None:
        if not callable(self.train_loop_per_worker):
            raise TypeError(f"train_loop_per_worker must be a function, not {self.train_loop_per_worker!r}.")
        kinds = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
        if any(is_lazy(self.train_loop_per_worker) for is_lazy in kinds):
            raise TypeError("train_loop_per_worker cannot yield or be async. Use a plain function that calls report().")
        takes_config(self.train_loop_per_worker)
        check_type("scaling_config", self.scaling_config, ScalingConfig, "a ScalingConfig")
        check_type("run_config", self.run_config, RunConfig, "a RunConfig")
        check_type("metadata", self.metadata, Mapping, "a dict")
        check_type("resume_from_checkpoint", self.resume_from_checkpoint, (Checkpoint, type(None)), "a Checkpoint")
        check_datasets(self.datasets, self.dataset_config)

    def _backend(self) -> Backend:
        raise NotImplementedError

    def fit(self) -> Result:
        """Train, and return the result. A run that already has this name is resumed.

        Raises:
            TrainingFailedError: The workers failed, and no restart is left.
            ValueError: The run of this name has other settings, or has finished with other datasets or variables.
        """
        _check_fits_a_trainer(self.run_config)
        keeping = settle_order(self.run_config.checkpoint_config)
        if self.resume_from_checkpoint is not None and not folder_of(self.resume_from_checkpoint).exists():
            raise FileNotFoundError(f"There is nothing to resume from at {self.resume_from_checkpoint}.")
        name = self.run_config.name or f"{type(self).__name__}_{time.strftime('%F_%H-%M-%S')}_{uuid.uuid4().hex[:6]}"
        config = replace(self.run_config, name=name, checkpoint_config=keeping)
        folder = Folder.at(config.storage_path or "", config.storage_filesystem) / name
        outer = _session.get_context()
        unused = [load(self.datasets)]
        options = self._options(keeping) | {"inputs": {} if self._is_trial() else self._inputs(unused[0], folder)}
        job = Job(
            self.train_loop_per_worker,
            self._backend(),
            RunContext(config, self.train_loop_config, self.scaling_config),
            replace(outer, experiment_name=outer.experiment_name if self._is_trial() else name, metadata=self.metadata),
            lambda size: make_shards(unused.pop() if unused else load(self.datasets), self.dataset_config, size),
            self.resume_from_checkpoint,
        )
        with (
            open_records(folder, Manifest(self._settings(), options), keeping) as records,
            ProgressDisplay(name, config.verbose) as display,
        ):
            return Controller(job, records, display).run()

    def _is_trial(self) -> bool:
        return any(isinstance(callback, _ToTrial) for callback in self.run_config.callbacks or ())

    def _inputs(self, datasets: Mapping[str, Any], folder: Folder) -> dict[str, str | None]:
        options = {f"metadata[{key!r}]": value for key, value in self.metadata.items()}
        if not self._is_restored:  # `restore` need not be given these again
            options |= {f"whether {name!r} is divided": self.dataset_config.splits(name) for name in datasets}
            first = self.resume_from_checkpoint
            if first is None or folder_of(first).parent != folder:  # it would go on from its own anyway
                options["resume_from_checkpoint"] = first
        return describe_inputs(self.train_loop_per_worker, datasets, options)

    def _settings(self) -> dict[str, Any]:
        return {
            "train_loop_per_worker": describe(self.train_loop_per_worker),
            "train_loop_config": describe({} if self.train_loop_config is None else self.train_loop_config),
            "num_workers": describe(self.scaling_config.num_workers),
        }

    @classmethod
    def can_restore(cls, path: str | os.PathLike[str], storage_filesystem: Any = None) -> bool:
        return Folder.at(path, storage_filesystem).exists(MANIFEST_FILE)

    @classmethod
    def restore(
        cls: type[T],
        path: str | os.PathLike[str],
        train_loop_per_worker: Callable[..., Any] | None = None,
        *,
        storage_filesystem: Any = None,
        **options: Any,
    ) -> T:
        """The older way to resume. A run's folder holds no code, so give the function, and any datasets, again."""
        folder = Folder.at(path, storage_filesystem)
        if (manifest := Manifest.read(folder)) is None:
            raise FileNotFoundError(f"{folder} holds no run. Give the folder that was a result's `path`.")
        if train_loop_per_worker is None:
            raise ValueError(
                "A run's folder holds no code. Pass train_loop_per_worker, and any datasets, to restore()."
            )
        stored = manifest.options
        options.setdefault("scaling_config", ScalingConfig(**stored["scaling_config"]))
        if "train_loop_config" not in options:
            if not stored["config_is_json"]:
                raise ValueError("This run's train_loop_config was not plain JSON. Pass it to restore() again.")
            options["train_loop_config"] = manifest.settings["train_loop_config"]
        if (run_config := options.pop("run_config", None)) is None:
            keeping = CheckpointConfig(**stored["checkpoint_config"])
            run_config = RunConfig(
                checkpoint_config=keeping if stored.get("order_is_settled") else settle_stored_order(keeping),
                failure_config=FailureConfig(**stored["failure_config"]),
            )
        place = {"name": folder.name, "storage_path": folder.parent.path, "storage_filesystem": folder.filesystem}
        trainer = cls(train_loop_per_worker, run_config=replace(run_config, **place), **options)
        trainer._is_restored = True
        return trainer

    def _options(self, keeping: CheckpointConfig) -> dict[str, Any]:
        """What `restore` needs."""
        config = {} if self.train_loop_config is None else self.train_loop_config
        return {
            "scaling_config": vars(self.scaling_config),
            "checkpoint_config": vars(keeping),
            "order_is_settled": True,
            "failure_config": vars(self.run_config.failure_config),
            "config_is_json": is_verbatim(config),
        }

    # As Tune's trainable

    def scaling_for(self, config: Mapping[str, Any]) -> ScalingConfig:
        """The workers of a trial that has this config."""
        given = config.get("scaling_config", self.scaling_config)
        check_type("scaling_config", given, (ScalingConfig, Mapping), "a ScalingConfig or a dict")
        return replace(self.scaling_config, **given) if isinstance(given, Mapping) else replace(given)

    def as_trainable(self) -> Callable[[dict[str, Any]], None]:
        """A function for Tune. Its config's keys are the names of this trainer's options."""

        def trainable(config: dict[str, Any]) -> None:
            self._with(config)._fit_as_trial()

        trainable.__name__ = trainable.__qualname__ = type(self).__name__
        return trainable

    def _with(self: T, config: Mapping[str, Any]) -> T:
        if unknown := sorted(set(config) - set(self._TUNABLE)):
            raise ValueError(
                f"A trainer's param_space has {unknown}, but its keys can only be {list(self._TUNABLE)}. "
                'Put hyperparameters under "train_loop_config".'
            )
        trainer = copy.copy(self)
        vars(trainer).update(config, scaling_config=self.scaling_for(config))
        for name in {"train_loop_config", "datasets", "metadata"} & set(config):
            setattr(trainer, name, _merged(getattr(self, name), config[name]))
        trainer._check()
        return trainer

    def _fit_as_trial(self) -> None:
        """Tune stores the checkpoints and retries, so this run's own folder is only a staging place."""
        own = [callback for callback in self.run_config.callbacks or () if isinstance(callback, UserCallback)]
        with tempfile.TemporaryDirectory(prefix="trainer-", dir=scratch_dir()) as staging:  # a trial may be killed
            self.resume_from_checkpoint = _session.get_checkpoint() or self.resume_from_checkpoint
            self.run_config = RunConfig(
                storage_path=staging,
                checkpoint_config=CheckpointConfig(num_to_keep=1),
                verbose=0,
                callbacks=[*own, _ToTrial()],
                worker_runtime_env=self.run_config.worker_runtime_env,
            )
            self.fit()


class _ToTrial(UserCallback):
    def after_report(
        self, run_context: RunContext, metrics: list[dict[str, Any]], checkpoint: Checkpoint | None
    ) -> None:
        name = folder_of(checkpoint).name if checkpoint else ""
        _session.report(metrics[0], checkpoint, None if re.fullmatch(r"(checkpoint_\d{6})?", name) else name)


def _merged(base: Any, changes: Any) -> Any:
    if not (isinstance(base, Mapping) and isinstance(changes, Mapping)):
        return changes
    return {**base, **{key: _merged(base.get(key), value) for key, value in changes.items()}}


def _check_fits_a_trainer(config: RunConfig) -> None:
    """These options of `RunConfig` are Tune's."""
    if config.log_to_file:
        raise unsupported("log_to_file for a trainer", "Workers' output is in the cluster's log folder.")
    if config.checkpoint_config.checkpoint_frequency or config.checkpoint_config.checkpoint_at_end:
        raise unsupported("checkpoint_frequency or checkpoint_at_end for a trainer", "Pass a checkpoint to report().")
    for callback in config.callbacks or ():
        check_type("A trainer's callback", callback, UserCallback, "a skate.train.UserCallback")
