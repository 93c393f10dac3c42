"""What every algorithm does around its own `training_step`: start its processes, report, evaluate, save and stop."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

import skate
from skate import tune
from skate.rl import _checkpoint, _evaluation, _files, _seeds, _tensorboard
from skate.rl._environments import find_env
from skate.rl._hooks import Hooks
from skate.rl._learner import Learner, Update
from skate.rl._learner_group import LearnerGroup
from skate.rl._placement import check_room, device_for, trial_request
from skate.rl._policy import Policy
from skate.rl._runner import Batch, Sample
from skate.rl._runner_group import RemoteRunnerGroup, RunnerGroup
from skate.rl._seeds import Purpose
from skate.rl._spaces import is_alike, refuse_action_mask
from skate.rl._tally import SampleTally, UpdateTally, old_keys
from skate.rl.algorithms.algorithm_config import AlgorithmConfig
from skate.rl.core import DEFAULT_MODULE_ID
from skate.rl.core.rl_module import RLModule
from skate.rl.env import EnvError
from skate.rl.utils.metrics.metrics_logger import MetricsLogger

__all__ = ["Algorithm"]

logger = logging.getLogger("skate.rl")

_SMALL_NETWORK = 500_000
"""Below this many weights, more threads only wait for each other."""


class Algorithm(tune.Trainable):
    """Use it from one thread."""

    _config_class: ClassVar[type[AlgorithmConfig]]
    _module_class: ClassVar[type[RLModule]]
    _learner_class: ClassVar[type[Learner]]

    config: Any

    def __init__(self, config: AlgorithmConfig | Mapping[str, Any] | None = None, env: Any = None) -> None:
        self._resources = contextlib.ExitStack()
        self._is_stopped = False
        if tune.get_context().get_trial_id() and isinstance(config, Mapping) and (capped := _capped(config)):
            logger.warning("This trial trains with %s, since its config has more than that, which is the most.", capped)
            config = {**config, **capped}
        try:
            super().__init__(self._as_config(config).environment(env).to_dict())
        except BaseException:
            self._resources.close()
            raise

    @classmethod
    def get_default_config(cls) -> AlgorithmConfig:
        if not hasattr(cls, "_config_class"):
            raise TypeError("Algorithm is a base class. Use PPO, DQN, SAC or IMPALA.")
        return cls._config_class()

    @classmethod
    def default_resource_request(cls, config: Any) -> tune.PlacementGroupFactory:
        return trial_request(cls._as_config({**config, **_capped(config)}))

    @classmethod
    def _as_config(cls, given: AlgorithmConfig | Mapping[str, Any] | None) -> AlgorithmConfig:
        config = cls.get_default_config()
        if isinstance(given, AlgorithmConfig) and not isinstance(given, type(config)):
            raise TypeError(f"{cls.__name__} takes a {type(config).__name__} or a dict, not a {type(given).__name__}.")
        return given.copy() if isinstance(given, AlgorithmConfig) else config.update_from_dict(given or {})

    def setup(self, config: Any) -> None:
        self.config = config = self._as_config(config)
        config.validate()
        self._env, self._entropy = find_env(config.env), np.random.SeedSequence(config.seed)
        self._evaluation_env = find_env(config._for_evaluation().env)
        self.metrics, self._hooks = MetricsLogger(), Hooks(config.callbacks_class, config.callback_functions)
        self._sampled, self._trained = SampleTally(config.metrics_num_episodes_for_smoothing), UpdateTally()
        self._timers: dict[str, float] = {}
        self._last_evaluation: dict[str, Any] | None = None
        self._evaluators: RunnerGroup | None = None
        gpu_option = "num_gpus" if config.num_gpus else "num_gpus_per_learner"
        device = "cpu" if config.num_learners else device_for(gpu_option, config)
        if config.num_env_runners or config.evaluation_num_env_runners or config.num_learners:
            skate.get_runtime_context()  # starts a cluster if need be
            check_room(config)
            # Only DDP needs torch's compiler.
            skate.util.preload("skate.rl", "torch" if config.num_learners else "torch.nn")
        if config.seed is not None:
            _seeds.seed_globals(self._stream(Purpose.DRIVER))
        self.env_runner_group = self._start_runners(config, Purpose.SAMPLING)
        self._spaces = self.env_runner_group.spaces()
        self._module: RLModule = self._module_class(config._blueprint(*self._spaces)).to(device)
        self._learner = self._learner_class(config, self._module)
        self._updater: Learner | LearnerGroup = self._learner
        if config.num_learners:
            self._updater = LearnerGroup(config, self._learner)
            self._resources.callback(self._updater.stop)
        self._set_up()
        self._call_hook("on_algorithm_init")

    def _set_up(self) -> None:
        """Make what only this algorithm has."""

    def _start_runners(self, config: AlgorithmConfig, purpose: Purpose) -> RunnerGroup:
        is_sampling, seeds = purpose is Purpose.SAMPLING, self._stream(purpose)
        env = self._env if is_sampling else self._evaluation_env
        if config.num_env_runners:
            group: RunnerGroup = RemoteRunnerGroup(
                config, env, seeds, 0 if is_sampling else self.config.num_env_runners
            )
        else:
            group = RunnerGroup(config, env, seeds)
        self._resources.callback(group.stop)
        return group

    def _stream(self, purpose: Purpose) -> np.random.SeedSequence:
        """It depends on how far training has come, so that a restored run does not repeat its first episodes."""
        return _seeds.branch(self._entropy, purpose, self._sampled.lifetime_steps)

    # Training

    def training_step(self) -> None:
        """Sample and learn once. `step` repeats it until the iteration is long enough."""
        raise NotImplementedError

    def step(self) -> dict[str, Any]:
        config, began = self.config, time.perf_counter()
        refuse_action_mask(*self._spaces)  # here, so that a policy that was saved can still be loaded and used
        with self._working(), self._timing("training_iteration"):
            while True:
                self.training_step()
                if (
                    self._sampled.steps >= config.min_sample_timesteps_per_iteration
                    and self._trained.steps >= config.min_train_timesteps_per_iteration
                    and time.perf_counter() - began >= (config.min_time_s_per_iteration or 0)
                ):
                    break
        self._tell_of_replacements(self.env_runner_group)
        if config.evaluation_interval and (self.iteration + 1) % config.evaluation_interval == 0:
            with self._timing("evaluation_iteration"):
                self.evaluate()
        return self._result()

    def train(self) -> dict[str, Any]:
        """Run one iteration, and return its result."""
        result = super().train() | {"config": self.config.to_dict()}
        self._call_hook("on_train_result", result=result)
        self.metrics._report(result)
        if not self._is_trial:
            self._event_file.write(result, self._sampled.lifetime_steps)
        return result

    def _sample(self, steps: int) -> list[Sample]:
        """Have every runner take this many steps in each environment, with the present weights."""
        with self._timing("env_runner_sampling_timer"):
            self.env_runner_group.publish(self._module)
            return self._count(self.env_runner_group.sample(steps))

    def _count(self, samples: list[Sample]) -> list[Sample]:
        self._sampled.add(samples)
        if (normalizer := self._module.features.normalizer) is not None:
            for sample in samples:
                normalizer.observe(torch.as_tensor(sample.batch["obs"]).flatten(0, 1))
        return samples

    def _learn(self, batch: Batch, **metrics: float) -> Update:
        with self._timing("learner_update_timer"):
            update = self._updater.update(batch, self._sampled.lifetime_steps, self._stream(Purpose.LEARNING))
        self._trained.add(batch["rewards"].size, update.metrics | metrics)
        return update

    @property
    def _env_count(self) -> int:
        return int(max(self.config.num_env_runners, 1) * self.config.num_envs_per_env_runner)

    def _result(self) -> dict[str, Any]:
        env_runners, timers, self._timers = self._sampled.report(), self._timers, {}
        steps, episodes = self._sampled.lifetime_steps, self._sampled.lifetime_episodes
        result = {
            "env_runners": env_runners,
            "learners": self._trained.report(),
            "timers": timers,
            "fault_tolerance": {
                "num_healthy_workers": self.env_runner_group.num_healthy_remote_workers(),
                "num_remote_worker_restarts": self.env_runner_group.restarts,
            },
            "num_env_steps_sampled_lifetime": steps,
            "num_env_steps_trained_lifetime": self._trained.lifetime_steps,
            "num_episodes_lifetime": episodes,
            **old_keys(env_runners),
            "num_env_steps_sampled": steps,
            "timesteps_total": steps,
            "episodes_total": episodes,
            "episodes_this_iter": env_runners["num_episodes"],
        }
        if self.config.evaluation_interval:  # Tune wants its metric in every result
            result["evaluation"] = self._last_evaluation or _evaluation_result(SampleTally(1).report())
        return result

    @contextlib.contextmanager
    def _timing(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._timers[name] = self._timers.get(name, 0) + time.perf_counter() - began

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        if self._is_stopped:
            raise RuntimeError(f"This {type(self).__name__} has been stopped. Build another, and restore a checkpoint.")
        threads = torch.get_num_threads()
        if sum(each.numel() for each in self._module.parameters()) < _SMALL_NETWORK:
            torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(threads)

    def _call_hook(self, name: str, **arguments: Any) -> None:
        self._hooks.call(name, algorithm=self, trainer=self, metrics_logger=self.metrics, **arguments)

    def _tell_of_replacements(self, group: RunnerGroup) -> None:
        indices, group.replaced = group.replaced, []
        if indices:
            is_evaluation = group is not self.env_runner_group
            self._call_hook(
                "on_env_runners_recreated",
                env_runner_group=group,
                env_runner_indices=indices,
                is_evaluation=is_evaluation,
            )

    @property
    def _is_trial(self) -> bool:
        return self.trial_id != "default"

    @functools.cached_property
    def logdir(self) -> str:
        """Where TensorBoard's files go, and checkpoints that are given no folder."""
        if self._is_trial:
            return super().logdir
        if self.config.log_dir is not None:
            return str(Path(self.config.log_dir).expanduser().absolute())
        return _tensorboard.new_folder(type(self).__name__, self._env.name)

    @functools.cached_property
    def _event_file(self) -> _tensorboard.EventFile:
        return _tensorboard.EventFile(self.logdir)

    # Using the policy

    def evaluate(self) -> dict[str, Any]:
        """Play new episodes in environments of their own, by default without exploring."""
        with self._working():
            self._call_hook("on_evaluate_start")
            group = self.eval_env_runner_group
            group.publish(self._module)
            env_runners = _evaluation.evaluate(group, self.config._for_evaluation())
        self._tell_of_replacements(group)
        result = self._last_evaluation = _evaluation_result(env_runners)
        self._call_hook("on_evaluate_end", evaluation_metrics=result)
        return result | {"evaluation": result}

    @property
    def eval_env_runner_group(self) -> RunnerGroup:
        if self._evaluators is None:
            group = self._start_runners(self.config._for_evaluation(), Purpose.EVALUATION)
            if not is_alike(list(group.spaces()), list(self._spaces)):
                group.stop()
                raise EnvError(f"For evaluation, {self._evaluation_env.name} has other spaces than training has.")
            self._evaluators = group
        return self._evaluators

    def get_module(self, module_id: str = DEFAULT_MODULE_ID) -> RLModule:
        """The policy itself, which training goes on changing."""
        if module_id != DEFAULT_MODULE_ID:
            raise KeyError(f"There is no policy {module_id!r}. The only one is {DEFAULT_MODULE_ID!r}.")
        return self._module

    def get_policy(self, policy_id: str = DEFAULT_MODULE_ID) -> Policy:
        return Policy(self.get_module(policy_id), self.config.explore)

    def compute_single_action(
        self, observation: Any, *, explore: bool | None = None, policy_id: str = DEFAULT_MODULE_ID
    ) -> Any:
        """An action that the environment can take. It explores as training does, unless `explore=False`."""
        return self.get_policy(policy_id).compute_single_action(observation, explore=explore)[0]

    compute_action = compute_single_action

    def get_weights(self) -> dict[str, dict[str, np.ndarray]]:
        return {DEFAULT_MODULE_ID: self._module.get_state()}

    def set_weights(self, weights: Mapping[str, Mapping[str, Any]]) -> None:
        for module_id, state in weights.items():
            self.get_module(module_id).set_state(state)

    def export_policy_model(self, export_dir: str | os.PathLike[str]) -> str:
        """Write `model.pt2`, which needs only torch, and return its path."""
        return self.get_policy().export_model(export_dir)

    # Checkpoints

    def save(self, checkpoint_dir: str | os.PathLike[str] | None = None) -> _checkpoint.Saved:
        """What it returns has `.checkpoint.path`, and can stand for that path too."""
        if "://" in str(checkpoint_dir):
            raise ValueError(f"Cannot save to {checkpoint_dir}. Save to a local folder, or let Tune store checkpoints.")
        saved = super().save(checkpoint_dir and Path(checkpoint_dir).expanduser())
        return _checkpoint.Saved(
            saved.metrics, saved.checkpoint, None, saved.path, config=self.config.to_dict(), history=[]
        )

    def save_to_path(self, path: str | os.PathLike[str] | None = None) -> str:
        return self.save(path).path

    def restore_from_path(self, path: _files.Source) -> None:
        self.restore(path)

    @classmethod
    def from_checkpoint(cls, path: _files.Source, **overrides: Any) -> Algorithm:
        """Build what was saved, with these options changed. Its config's classes and functions are unpickled."""
        with _files.opened(path) as folder:
            saved_class, config = _checkpoint.read_config(folder, overrides)
            algorithm: Algorithm = (saved_class if cls is Algorithm else cls)(config)
            try:
                algorithm.restore(folder)
            except BaseException:
                algorithm.stop()
                raise
        return algorithm

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        counters = {"sampled": self._sampled.get_state(), "trained": self._trained.lifetime_steps}
        with _checkpoint.replacing(Path(checkpoint_dir)) as folder:
            self._module.save_to_path(folder / _files.MODULE_FOLDER)
            torch.save(self._learner.get_state(), folder / _checkpoint.LEARNER_FILE)
            _checkpoint.write_manifest(folder, self.config, counters | self._save_more(folder))

    def load_checkpoint(self, checkpoint: str) -> None:
        folder = Path(checkpoint)
        counters = _checkpoint.read_counters(folder, self.config)
        learner_state = _files.read_tensors(folder / _checkpoint.LEARNER_FILE)
        self._module.restore_from_path(folder)
        self._learner.set_state(learner_state)
        self._sampled.set_state(counters["sampled"])
        self._trained.lifetime_steps, self._last_evaluation = counters["trained"], None
        self._load_more(folder, counters)
        self.env_runner_group.reseed(self._stream(Purpose.SAMPLING))
        if self._evaluators is not None:
            self._evaluators.reseed(self._stream(Purpose.EVALUATION))
        self._call_hook("on_checkpoint_loaded")

    def _save_more(self, folder: Path) -> dict[str, Any]:
        """Write what only this algorithm has, and return its counters."""
        return {}

    def _load_more(self, folder: Path, counters: Mapping[str, Any]) -> None:
        """Read what `_save_more` wrote."""

    def cleanup(self) -> None:
        """End the runners and learners. The policy can still be used and saved."""
        self._is_stopped = True
        self._resources.close()

    def __enter__(self) -> Algorithm:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()


def _capped(config: Mapping[str, Any]) -> dict[str, float]:
    """The fractions that are above 1. Population-based training multiplies values without knowing their ranges."""
    values = {name: config.get(name) for name in ("gamma", "lambda", "lambda_", "tau")}
    return {name: 1.0 for name, value in values.items() if isinstance(value, float) and value > 1}


def _evaluation_result(env_runners: dict[str, Any]) -> dict[str, Any]:
    return {"env_runners": env_runners, **old_keys(env_runners)}
