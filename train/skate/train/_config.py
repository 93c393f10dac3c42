"""The options of a run, which `skate.tune` and `skate.air` share."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from skate._common.checks import check_amount, check_choice, check_count, check_folder_name, check_type, unsupported

DEFAULT_STORAGE = "~/ray_results"


@dataclass
class CheckpointConfig:
    """Which checkpoints to keep. The latest is always kept too, since a restart needs it.

    Args:
        num_to_keep: How many to keep. The default is all.
        checkpoint_score_attribute: The metric by which the best are kept, as `a/b` if it is nested. The default is
            to keep the newest.
        checkpoint_score_order: "max" or "min". The default is the sweep's `mode` for that metric, and otherwise
            "max". For a name that is plainly a loss or an error, `fit` raises `ValueError` rather than assume "max".
        checkpoint_frequency: For Tune's class trainables, the number of iterations between checkpoints.
        checkpoint_at_end: For Tune's class trainables, whether to store one after the last iteration.
    """

    num_to_keep: int | None = None
    checkpoint_score_attribute: str | None = None
    checkpoint_score_order: str | None = None
    checkpoint_frequency: int = 0
    checkpoint_at_end: bool | None = None

    def __post_init__(self) -> None:
        if self.num_to_keep is not None:
            check_count("num_to_keep", self.num_to_keep, 1)
        check_type("checkpoint_score_attribute", self.checkpoint_score_attribute, (str, type(None)), "a metric's name")
        check_choice("checkpoint_score_order", self.checkpoint_score_order, ("max", "min", None))
        check_count("checkpoint_frequency", self.checkpoint_frequency, 0)
        check_choice("checkpoint_at_end", self.checkpoint_at_end, (True, False, None))


@dataclass
class FailureConfig:
    """How often to start again from the last checkpoint. -1 is without limit."""

    max_failures: int = 0
    fail_fast: bool | str = False

    def __post_init__(self) -> None:
        check_count("max_failures", self.max_failures, -1)
        check_choice("fail_fast", self.fail_fast, (True, False, "raise", "RAISE"))
        if self.fail_fast and self.max_failures:
            raise ValueError(f"fail_fast stops at the first failure, so max_failures={self.max_failures} must be 0.")


@dataclass
class SyncConfig:
    """How often, in seconds, Tune copies its records to remote storage.

    A trial's own files are always stored, whatever `sync_artifacts` says.
    """

    sync_period: float = 300
    sync_timeout: float = 1800
    sync_artifacts: bool = False
    sync_artifacts_on_checkpoint: bool = True

    def __post_init__(self) -> None:
        check_amount("sync_period", self.sync_period)
        check_amount("sync_timeout", self.sync_timeout)


@dataclass
class RunConfig:
    """A run's name, where it is stored, and what happens along the way."""

    name: str | None = None
    storage_path: str | os.PathLike[str] | None = None
    storage_filesystem: Any = None
    failure_config: FailureConfig = None  # type: ignore[assignment]
    checkpoint_config: CheckpointConfig = None  # type: ignore[assignment]
    sync_config: SyncConfig | None = None
    verbose: int | None = None
    stop: Any = None
    callbacks: Sequence[Any] | None = None
    progress_reporter: Any = None
    log_to_file: bool | str | Sequence[str] = False
    local_dir: str | os.PathLike[str] | None = None
    worker_runtime_env: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.name is not None:
            check_folder_name("name", self.name)
        self._settle_storage()
        if self.failure_config is None:
            self.failure_config = FailureConfig()
        if self.checkpoint_config is None:
            self.checkpoint_config = CheckpointConfig()
        check_type("failure_config", self.failure_config, FailureConfig, "a FailureConfig")
        check_type("checkpoint_config", self.checkpoint_config, CheckpointConfig, "a CheckpointConfig")
        check_type("sync_config", self.sync_config, (SyncConfig, type(None)), "a SyncConfig")
        check_choice("verbose", self.verbose, (None, 0, 1, 2, 3))
        if not (self.stop is None or isinstance(self.stop, Mapping) or callable(self.stop)):
            raise TypeError(f"stop must be a dict of limits, a function or a Stopper, not {self.stop!r}.")
        check_type("callbacks", self.callbacks, (list, tuple, type(None)), "a list")
        check_type("log_to_file", self.log_to_file, (bool, str, list, tuple), "a bool, a file's name or two names")
        check_type("worker_runtime_env", self.worker_runtime_env, (Mapping, type(None)), "a dict")

    def _settle_storage(self) -> None:
        given = [path for path in (self.storage_path, self.local_dir) if path is not None]
        for path in given:
            check_type("storage_path", path, (str, os.PathLike), "a path or a URI")
        if len({os.fspath(path) for path in given}) > 1:
            raise ValueError("local_dir is the old name of storage_path. Give only one of them.")
        if self.storage_filesystem is not None and not given:
            raise ValueError("storage_filesystem needs a storage_path: the folder to use on that file system.")
        self.storage_path = os.fspath(given[0]) if given else os.path.expanduser(DEFAULT_STORAGE)
        self.local_dir = None


@dataclass(kw_only=True)
class ScalingConfig:
    """How many workers there are, and what each holds. `num_workers=(least, most)` takes as many as fit."""

    num_workers: int | tuple[int, int] = 1
    use_gpu: bool = False
    resources_per_worker: Mapping[str, float] | None = None
    placement_strategy: str = "PACK"
    accelerator_type: str | None = None
    trainer_resources: Mapping[str, float] | None = None
    use_tpu: bool = False
    elastic_resize_monitor_interval_s: float = 60.0

    def __post_init__(self) -> None:
        if self.use_tpu:
            raise unsupported("TPUs", "Use CPUs or GPUs.")
        if _has_search_space(vars(self)):
            return  # Tune makes a copy for each trial, which is checked
        if isinstance(self.num_workers, tuple | list):
            if len(self.num_workers) != 2:
                raise ValueError(f"num_workers must be a number or a pair (least, most), not {self.num_workers!r}.")
            self.num_workers = (self.num_workers[0], self.num_workers[1])
        check_count("num_workers", self.min_workers, 1)
        check_count("the larger of num_workers", self.max_workers, self.min_workers)
        check_type("use_gpu", self.use_gpu, bool, "True or False")
        check_choice("placement_strategy", self.placement_strategy, ("PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"))
        check_type("accelerator_type", self.accelerator_type, (str, type(None)), "a string")
        _check_resources("resources_per_worker", self.resources_per_worker)
        _check_resources("trainer_resources", self.trainer_resources)
        check_amount("elastic_resize_monitor_interval_s", self.elastic_resize_monitor_interval_s)
        if self.use_gpu != (self.num_gpus_per_worker > 0):
            raise ValueError(
                f"use_gpu={self.use_gpu} contradicts resources_per_worker={self.resources_per_worker}. "
                "Set use_gpu=True exactly when the workers have GPUs."
            )

    @property
    def min_workers(self) -> int:
        return self.num_workers[0] if isinstance(self.num_workers, tuple) else self.num_workers

    @property
    def max_workers(self) -> int:
        return self.num_workers[1] if isinstance(self.num_workers, tuple) else self.num_workers

    @property
    def num_cpus_per_worker(self) -> float:
        return (self.resources_per_worker or {}).get("CPU", 0 if self.use_gpu else 1)

    @property
    def num_gpus_per_worker(self) -> float:
        return (self.resources_per_worker or {}).get("GPU", 1 if self.use_gpu else 0)

    @property
    def additional_resources_per_worker(self) -> dict[str, float]:
        return {name: amount for name, amount in worker_bundle(self).items() if name not in ("CPU", "GPU")}

    @property
    def total_resources(self) -> dict[str, float]:
        return {name: amount * self.max_workers for name, amount in worker_bundle(self).items()}


def worker_bundle(scaling: ScalingConfig) -> dict[str, float]:
    """What one worker holds."""
    bundle = {**(scaling.resources_per_worker or {})}
    bundle |= {"CPU": scaling.num_cpus_per_worker, "GPU": scaling.num_gpus_per_worker}
    if scaling.accelerator_type:
        bundle[f"accelerator_type:{scaling.accelerator_type}"] = 0.001
    return {name: amount for name, amount in bundle.items() if amount}


def _check_resources(option: str, resources: Mapping[str, float] | None) -> None:
    check_type(option, resources, (Mapping, type(None)), 'a dict such as {"CPU": 2}')
    for name, amount in (resources or {}).items():
        check_type(f"A key of {option}", name, str, "a string")
        check_amount(f"{option}[{name!r}]", amount)
        if name in ("cpu", "gpu"):
            raise ValueError(f"Write {name.upper()!r} in {option}: {name!r} would be a custom resource.")


def _has_search_space(value: object) -> bool:
    if isinstance(value, Mapping):
        return "grid_search" in value or any(map(_has_search_space, value.values()))
    return hasattr(value, "sample")
