"""Keeps a group of workers between calls, and brings it back as it was when one of them dies."""

from __future__ import annotations

import itertools
import logging
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import skate
from skate._common.checks import check_choice, check_count, check_type, unsupported
from skate._common.packages import require
from skate._common.scratch import scratch_dir
from skate.exceptions import RayTaskError
from skate.train import _session
from skate.train._checkpoint import Checkpoint
from skate.train._config import ScalingConfig
from skate.train._group import HopelessError, WorkerGroup
from skate.train._sgd import runner
from skate.train._sgd.meters import combine
from skate.train._sgd.operator import Options, TrainingOperator
from skate.train._storage import Folder
from skate.train.error import WorkerGroupError
from skate.train.torch._backend import TorchBackend
from skate.train.torch._config import TorchConfig
from skate.train.torch._drift import DriftCheck
from skate.util.scheduling_strategies import NodeAffinitySchedulingStrategy

logger = logging.getLogger("skate.train")

_RETRIES = 3
_STATE_FILE = "state.pt"


class TorchTrainer:
    """Starts `num_workers` operators, which live until `shutdown`."""

    def __init__(
        self,
        *,
        training_operator_cls: type[TrainingOperator],
        initialization_hook: Callable[[], Any] | None = None,
        config: Mapping[str, Any] | None = None,
        num_workers: int = 1,
        num_cpus_per_worker: float = 1,
        use_gpu: bool | str = "auto",
        backend: str = "auto",
        wrap_ddp: bool = True,
        timeout_s: float = 1800,
        use_fp16: bool = False,
        use_tqdm: bool = False,
        add_dist_sampler: bool = True,
        scheduler_step_freq: str | None = None,
        use_local: bool = False,
    ) -> None:
        if not (isinstance(training_operator_cls, type) and issubclass(training_operator_cls, TrainingOperator)):
            raise TypeError(f"training_operator_cls must be a TrainingOperator's class, not {training_operator_cls!r}.")
        if use_local:
            raise unsupported("use_local", "Every rank is a worker. Reach the operators with apply_all_operators().")
        check_type("config", config, (Mapping, type(None)), "a dict")
        check_count("num_workers", num_workers, 1)
        check_choice("use_gpu", use_gpu, (True, False, "auto"))
        check_choice("use_fp16", use_fp16, (True, False))
        check_choice("scheduler_step_freq", scheduler_step_freq, ("batch", "epoch", "manual", None))
        self.config = dict(config or {})
        options = Options(
            wrap_ddp=wrap_ddp,
            add_dist_sampler=add_dist_sampler,
            scheduler_step_freq=scheduler_step_freq,
            use_fp16=use_fp16,
            use_tqdm=use_tqdm,
        )
        self._recipe = training_operator_cls, self.config, options, initialization_hook
        self._torch_config = TorchConfig(backend=None if backend == "auto" else backend, timeout_s=timeout_s)
        self._scaling = ScalingConfig(
            num_workers=num_workers,
            use_gpu=_has_gpus() if use_gpu == "auto" else bool(use_gpu),
            resources_per_worker={"CPU": num_cpus_per_worker},
        )
        self._group: WorkerGroup | None = None
        self._snapshots: list[bytes] = []
        """The ranks' states after the last call that changed them. All but the first have only what is their own."""
        self._is_shut_down = False
        self._call("apply", _nothing, changes=True)
        self._scaling = replace(self._scaling, num_workers=(1, num_workers))  # a restart takes what is left

    def train(
        self,
        num_steps: int | None = None,
        profile: bool = False,
        reduce_results: bool = True,
        max_retries: int = _RETRIES,
        info: Mapping[str, Any] | None = None,
    ) -> Any:
        """Train for one pass, or for `num_steps` batches. Return the metrics, or each worker's in a list."""
        check_count("max_retries", max_retries, 0)
        results = self._call("train", *_arguments(num_steps, profile, info), changes=True, retries=max_retries)
        return combine(results) if reduce_results else results

    def validate(
        self,
        num_steps: int | None = None,
        profile: bool = False,
        reduce_results: bool = True,
        info: Mapping[str, Any] | None = None,
    ) -> Any:
        results = self._call("validate", *_arguments(num_steps, profile, info))
        return combine(results) if reduce_results else results

    def update_scheduler(self, metric: float) -> None:
        """Call `step(metric)` on each scheduler."""
        self._call("step_schedulers", metric, changes=True)

    def apply_all_workers(self, fn: Callable[[], Any]) -> list[Any]:
        return self._call("apply", lambda operator: fn())

    def apply_all_operators(self, fn: Callable[[TrainingOperator], Any]) -> list[Any]:
        return self._call("apply", fn, changes=True)

    def get_model(self, to_cpu: bool = False) -> Any:
        """A copy of the model without DDP, or a list if there are several."""
        models = self._call("models", to_cpu)[0]
        return models[0] if len(models) == 1 else models

    def state_dict(self) -> dict[str, Any]:
        return runner.parse(self._snapshots[0])

    def load_state_dict(self, state_dict: Mapping[str, Any], blocking: bool = False) -> None:
        """It is loaded on return, whatever `blocking` says."""
        if not isinstance(state_dict, Mapping) or "models" not in state_dict:
            raise ValueError("This is not a trainer's state, since it has no 'models'. Use what state_dict() gave.")
        if (version := state_dict.get("format_version", 0)) > runner.FORMAT_VERSION:
            raise ValueError(
                f"The state has format version {version}, and this Skate reads up to {runner.FORMAT_VERSION}. "
                "Upgrade Skate."
            )
        self._call("restore", runner.dump(state_dict), changes=True)

    def save(self, checkpoint: str | os.PathLike[str]) -> str | os.PathLike[str]:
        """Write the state to this file, whole or not at all, and return its path."""
        file = Folder.at(checkpoint)
        file.parent.make().write(file.name, self._snapshots[0])
        return checkpoint

    def load(self, checkpoint: str | os.PathLike[str]) -> None:
        """Read a file that `save` wrote. Like any pickle, it can run code."""
        file = Folder.at(checkpoint)
        snapshot = file.parent.read(file.name)
        try:
            state = runner.parse(snapshot)
        except Exception as error:
            raise ValueError(f"{file} is damaged, or is not a file that save() wrote ({error!r}).") from error
        self.load_state_dict(state)

    def shutdown(self, force: bool = False) -> None:
        """End the workers at once, whatever `force` says."""
        self._stop_group()
        self._is_shut_down = True

    @classmethod
    def as_trainable(
        cls, *, override_tune_step: Callable[[TorchTrainer, dict[str, Any]], Any] | None = None, **options: Any
    ) -> Callable[[dict[str, Any]], None]:
        """A function for Tune, which trains, validates and reports with a checkpoint until it is stopped."""

        def trainable(config: dict[str, Any]) -> None:
            merged: dict[str, Any] = {**options, "config": {**(options.get("config") or {}), **config}}
            trainer = cls(**merged)
            try:
                trainer._run_as_trial(override_tune_step or _train_and_validate)
            finally:
                trainer.shutdown()

        trainable.__name__ = trainable.__qualname__ = "TorchTrainable"
        return trainable

    def _run_as_trial(self, step: Callable[[TorchTrainer, dict[str, Any]], Any]) -> None:
        if _session.current() is None:
            raise RuntimeError("Give this function to Tune. Called directly, it would train for ever.")
        done = 0
        if checkpoint := _session.get_checkpoint():
            done = checkpoint.get_metadata().get("iterations", 0)
            with checkpoint.as_directory() as folder:
                self.load(os.path.join(folder, _STATE_FILE))
        for iteration in itertools.count(done):
            metrics = step(self, {"iteration": iteration})
            with tempfile.TemporaryDirectory(prefix="checkpoint-", dir=scratch_dir()) as folder:
                self.save(os.path.join(folder, _STATE_FILE))
                checkpoint = Checkpoint.from_directory(folder)
                checkpoint.set_metadata({"iterations": iteration + 1})
                _session.report(metrics, checkpoint)

    def _call(self, method: str, *args: Any, changes: bool = False, retries: int = _RETRIES) -> list[Any]:
        """A call takes effect whole or not at all: after any failure, new workers start from the last snapshot."""
        attempts = itertools.count(1)
        while True:
            try:
                outcomes = self._running_group().run(runner.call, method, args, changes)
                if method == "train":
                    _check_one_model(outcomes)
            except BaseException as error:
                self._stop_group()
                cause = next(iter(error.worker_failures.values())) if isinstance(error, WorkerGroupError) else error
                if isinstance(cause, RayTaskError):
                    raise cause from None
                was_death = isinstance(error, WorkerGroupError) and not isinstance(error, HopelessError)
                if not was_death or next(attempts) > retries:
                    raise
                logger.warning("%s\nStarting new workers, and calling %s() again.", error, method)
            else:
                if changes:
                    self._snapshots = [outcome.snapshot for outcome in outcomes]
                return [outcome.value for outcome in outcomes]

    def _running_group(self) -> WorkerGroup:
        if self._is_shut_down:
            raise RuntimeError("This trainer cannot be used, because it has been shut down. Make another.")
        if self._group is None:
            self._group = group = WorkerGroup(self._scaling, TorchBackend(self._torch_config), _session.get_context())
            # A finalizer may run on any thread, even one that holds the locks that stopping needs.
            self._finalizer = weakref.finalize(self, threading.Thread(target=group.stop, daemon=True).start)
            self._finalizer.atexit = False
            group.run(runner.set_up, *self._recipe)
            if self._snapshots:
                first = self._snapshots[0]
                own = [b"", *self._snapshots[1:], *[b""] * len(group)][: len(group)]
                group.run_each(runner.call, [("restore_own", (first, each), False) for each in own])
        return self._group

    def _stop_group(self) -> None:
        group, self._group = self._group, None
        if group is not None:
            self._finalizer.detach()
            group.stop()


def _check_one_model(outcomes: list[runner.Outcome]) -> None:
    if DriftCheck().find([outcome.weights for outcome in outcomes], None):
        raise RuntimeError(
            "The workers have drifted apart: each is training a model of its own, so this call has been undone. "
            "Register every model, and train what register() returns, as in `self.model, self.optimizer = "
            "self.register(models=model, optimizers=optimizer)`. If they are meant to differ, pass wrap_ddp=False."
        )


def _has_gpus() -> bool:
    """Whether the cluster has a GPU, on a node whose torch could use it. The driver's machine may have neither."""
    if not skate.is_initialized():
        skate.init()
    for node in skate.nodes():
        if node["Alive"] and node["Resources"].get("GPU"):
            there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            return bool(skate.get(skate.remote(num_cpus=0, scheduling_strategy=there)(_torch_has_cuda).remote()))
    return False


def _torch_has_cuda() -> bool:
    return bool(require("torch", "train").backends.cuda.is_built())


def _arguments(num_steps: int | None, profile: bool, info: Mapping[str, Any] | None) -> tuple[Any, ...]:
    if num_steps is not None:
        check_count("num_steps", num_steps, 1)
    check_type("info", info, (Mapping, type(None)), "a dict")
    return num_steps, profile, dict(info or {})


def _nothing(operator: TrainingOperator) -> None:
    pass


def _train_and_validate(trainer: TorchTrainer, info: dict[str, Any]) -> dict[str, Any]:
    metrics: dict[str, Any] = trainer.train()
    validates = trainer._call("apply", lambda operator: operator._registered.validation_loader is not None)[0]
    return (trainer.validate() if validates else {}) | metrics
