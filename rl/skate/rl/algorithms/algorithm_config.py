"""The options that all algorithms have."""

from __future__ import annotations

import os
from collections.abc import Mapping
from inspect import getattr_static, signature
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from skate.rl import _registry
from skate.rl._blueprint import Blueprint
from skate.rl._hooks import check_hook_names
from skate.rl._options import (
    AMOUNT,
    CALLABLE,
    DICT,
    FLAG,
    FRACTION,
    GPUS,
    NONE,
    POSITIVE,
    Option,
    Rule,
    Schedule,
    copied,
    has_search_space,
    list_of,
    one_of,
    only,
    option,
    schedule,
    whole,
)
from skate.rl._spellings import current_name, translate
from skate.rl.connectors.env_to_module import FlattenObservations, MeanStdFilter
from skate.rl.core.rl_module.default_model_config import MODEL, complete
from skate.rl.env.multi_agent_env import REFUSAL

if TYPE_CHECKING:
    from skate.rl.algorithms.algorithm import Algorithm

__all__ = ["AlgorithmConfig"]

C = TypeVar("C", bound="AlgorithmConfig")

_ENV = Rule("a name, a class or a function", lambda value: isinstance(value, str) or callable(value))
_PATH = Rule("a path", lambda value: isinstance(value, str | os.PathLike))
_RESOURCES = Rule("a dict of amounts", lambda value: DICT.accepts(value) and all(map(AMOUNT.accepts, value.values())))
_OF_THE_POLICY = ("normalize_actions", "clip_actions", "observation_filter", "model", "model_config")
_WRAP = "Wrap the environment instead."


class AlgorithmConfig:
    """Each method sets options and returns the config. Options are attributes and keys too. Use a subclass."""

    _ALGORITHM: ClassVar[str]
    _MODEL_DEFAULTS: ClassVar[dict[str, Any]] = {}
    _EXPLORATION: ClassVar[str] = "StochasticSampling"

    env: Any = option(None, _ENV | NONE)
    env_config: dict[str, Any] = option({}, DICT)
    normalize_actions: bool = option(True, FLAG)
    clip_actions: bool = option(False, FLAG)
    clip_rewards: bool | float | None = option(None, FLAG | POSITIVE | NONE)
    render_env: bool = only(False, "Pass a render_mode in env_config.")
    horizon: None = only(None, "Wrap the environment in gymnasium.wrappers.TimeLimit.")

    num_env_runners: int = option(0, whole(0))
    num_envs_per_env_runner: int = option(1, whole(1))
    rollout_fragment_length: Any = option("auto", whole(1) | one_of("auto"))
    batch_mode: str = only("truncate_episodes", "Leave it out: an episode that is cut goes on in the next sample.")
    explore: bool = option(True, FLAG)
    exploration_config: dict[str, Any] = option({}, DICT)
    observation_filter: str = option("NoFilter", one_of("NoFilter", "MeanStdFilter"))
    env_to_module_connector: Any = option(None, CALLABLE | NONE)
    module_to_env_connector: None = only(None, _WRAP)
    num_cpus_per_env_runner: float | None = option(None, AMOUNT | NONE)
    num_gpus_per_env_runner: float = option(0, GPUS)
    custom_resources_per_env_runner: dict[str, float] = option({}, _RESOURCES)
    max_requests_in_flight_per_env_runner: int = option(2, whole(1))
    sample_timeout_s: float | None = option(None, POSITIVE | NONE)
    restart_failed_env_runners: bool = option(True, FLAG)
    max_num_env_runner_restarts: int = option(1000, whole(0))
    restart_failed_sub_environments: bool = only(False, "An environment's exception stops training. " + _WRAP)

    gamma: float = option(0.99, FRACTION)
    lr: Schedule = option(1e-3, schedule(AMOUNT))
    train_batch_size: int = option(32, whole(1))
    train_batch_size_per_learner: int | None = option(None, whole(1) | NONE)
    grad_clip: float | None = option(None, POSITIVE | NONE)
    grad_clip_by: str = option("global_norm", one_of("global_norm", "norm", "value"))
    adam_epsilon: float = option(1e-8, POSITIVE)
    learner_class: None = only(None, "Use one of Skate's update rules.")
    learner_connector: None = only(None, _WRAP)

    framework_str: str = only("torch", 'Use framework("torch").')
    model: dict[str, Any] = option({}, MODEL)
    model_config: dict[str, Any] = option({}, MODEL)
    network: Any = option(None, CALLABLE | NONE)

    num_gpus: float = option(0, GPUS)
    num_cpus_for_main_process: float = option(1, AMOUNT)
    num_learners: int = option(0, whole(0))
    num_cpus_per_learner: float | None = option(None, AMOUNT | NONE)
    num_gpus_per_learner: float = option(0, GPUS)
    _fake_gpus: bool = option(False, FLAG)

    evaluation_interval: int | None = option(None, whole(0) | NONE)
    evaluation_duration: int = option(10, whole(1))
    evaluation_duration_unit: str = option("episodes", one_of("episodes", "timesteps"))
    evaluation_num_env_runners: int = option(0, whole(0))
    evaluation_config: dict[str, Any] | None = option(None, DICT | NONE)
    evaluation_sample_timeout_s: float | None = option(120, POSITIVE | NONE)
    evaluation_parallel_to_training: bool = only(False, "Leave it out, and evaluation follows each iteration.")
    custom_evaluation_function: None = only(None, "Evaluate get_module() yourself, in on_train_result.")

    metrics_num_episodes_for_smoothing: int = option(100, whole(1))
    min_time_s_per_iteration: float | None = option(None, AMOUNT | NONE)
    min_sample_timesteps_per_iteration: int = option(0, whole(0))
    min_train_timesteps_per_iteration: int = option(0, whole(0))
    seed: int | None = option(None, whole(0) | NONE)
    log_dir: Any = option(None, _PATH | NONE)
    callbacks_class: Any = option(None, CALLABLE | list_of("a list of them", CALLABLE) | NONE)
    callback_functions: dict[str, Any] = option({}, DICT)

    def __init__(self) -> None:
        for cls in reversed(type(self).__mro__):
            vars(self).update(
                {name: copied(each.default) for name, each in vars(cls).items() if isinstance(each, Option)}
            )

    def training(self: C, **options: Any) -> C:
        """RLlib has moved options between these methods over time, so each of them takes any option."""
        return self.update_from_dict(options)

    env_runners = rollouts = exploration = learners = resources = evaluation = training
    reporting = debugging = fault_tolerance = checkpointing = rl_module = api_stack = experimental = training

    def environment(self: C, env: Any = None, **options: Any) -> C:
        """`env` is a Gymnasium id, a class, a function, or a name that was given to `tune.register_env`."""
        return self.update_from_dict(options if env is None else {"env": env, **options})

    def framework(self: C, framework: str = "torch", **options: Any) -> C:
        return self.update_from_dict({"framework": framework, **options})

    def callbacks(self: C, callbacks_class: Any = None, **functions: Any) -> C:
        """Give an `RLlibCallback` class, a list of them, or functions by the names of hooks."""
        check_hook_names(functions)
        self.callback_functions |= functions
        return self if callbacks_class is None else self.update_from_dict({"callbacks": callbacks_class})

    def multi_agent(self, **options: Any) -> Any:
        raise NotImplementedError(REFUSAL)

    def offline_data(self, **options: Any) -> Any:
        raise NotImplementedError("Skate does not support offline data. Train in an environment.")

    @staticmethod
    def overrides(**options: Any) -> dict[str, Any]:
        """For `evaluation_config`."""
        return options

    def update_from_dict(self: C, config_dict: Mapping[str, Any]) -> C:
        for name, value in config_dict.items():
            self[name] = value
        return self

    def to_dict(self) -> dict[str, Any]:
        spelled = {"lambda_": "lambda", "framework_str": "framework", "callbacks_class": "callbacks"}
        return {spelled.get(name, name): copied(value) for name, value in vars(self).items()}

    @classmethod
    def from_dict(cls: type[C], config_dict: Mapping[str, Any]) -> C:
        return cls().update_from_dict(config_dict)

    def copy(self: C, copy_frozen: bool | None = None) -> C:
        twin = object.__new__(type(self))
        vars(twin).update(copied(vars(self)))
        return twin

    def build_algo(self, env: Any = None) -> Algorithm:
        algorithm: Algorithm = self.algo_class(self, env)
        return algorithm

    build = build_algo

    @property
    def algo_class(self) -> Any:
        if not hasattr(self, "_ALGORITHM"):
            raise TypeError("AlgorithmConfig names no algorithm. Use PPOConfig, DQNConfig, SACConfig or IMPALAConfig.")
        return _registry.algorithm_class(self._ALGORITHM)

    @property
    def total_train_batch_size(self) -> int:
        per_learner = self.train_batch_size_per_learner
        return self.train_batch_size if per_learner is None else per_learner * max(self.num_learners, 1)

    def validate(self) -> None:
        """Check the options against each other, and those that were changed in place."""
        for name, value in vars(self).items():
            if has_search_space(value):
                raise ValueError(f"{name} holds a search space. Pass the config to Tune as its param_space.")
            getattr_static(type(self), name).rule.check(name, value)
        self._model()
        self._normalizes_observations()
        evaluation = self._for_evaluation()
        for name in _OF_THE_POLICY:
            if evaluation[name] != self[name]:
                raise ValueError(f"evaluation_config cannot change {name}, which belongs to the policy. Leave it out.")
        self._check_exploration(dict(self.exploration_config))
        if self.num_learners and self.num_gpus:
            raise ValueError("num_gpus is for a learner in this process. With num_learners, set num_gpus_per_learner.")
        if self.total_train_batch_size < self.num_learners**2:
            raise ValueError(
                f"train_batch_size={self.total_train_batch_size} is too small to share among the learners."
            )

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def __setitem__(self, key: str, value: Any) -> None:
        for name, meant in translate(key, value, vars(self), type(self).__name__).items():
            super().__setattr__(name, meant)

    def __getitem__(self, key: str) -> Any:
        if key not in self:
            raise KeyError(key)
        return vars(self)[current_name(key)]

    def __contains__(self, key: str) -> bool:
        return current_name(key) in vars(self)

    def get(self, key: str, default: Any = None) -> Any:
        return vars(self).get(current_name(key), default)

    def keys(self) -> Any:
        return self.to_dict().keys()

    def items(self) -> Any:
        return self.to_dict().items()

    def __repr__(self) -> str:
        usual = vars(type(self)())
        changed = [f"{name}={value!r}" for name, value in vars(self).items() if repr(value) != repr(usual[name])]
        return f"{type(self).__name__}({', '.join(changed)})"

    def _check_exploration(self, given: dict[str, Any]) -> None:
        if given.pop("type", self._EXPLORATION) != self._EXPLORATION or given:
            raise ValueError(
                f"Skate does not support exploration_config={self.exploration_config}. "
                f"{self._ALGORITHM} explores by {self._EXPLORATION}."
            )

    def _model(self) -> dict[str, Any]:
        return complete(self._MODEL_DEFAULTS | self.model | self.model_config, keeps_others=self.network is not None)

    def _normalizes_observations(self) -> bool:
        pieces: Any = []
        if make := self.env_to_module_connector:
            made = make(*[None] * len(signature(make).parameters))
            pieces = made if isinstance(made, list | tuple) else [made]
        for piece in pieces:
            if not isinstance(piece, FlattenObservations | MeanStdFilter):
                raise ValueError(f"Skate does not support the connector {piece!r}. {_WRAP}")
        return self.observation_filter == "MeanStdFilter" or any(isinstance(each, MeanStdFilter) for each in pieces)

    def _blueprint(self, observations: dict[str, Any], actions: dict[str, Any]) -> Blueprint:
        return Blueprint(
            algorithm=self._ALGORITHM,
            observations=observations,
            actions=actions,
            normalizes_observations=self._normalizes_observations(),
            normalizes_actions=self.normalize_actions,
            clips_actions=self.clip_actions,
            model=self._model(),
            network=self.network,
        )

    def _for_evaluation(self: C) -> C:
        config = self.copy().update_from_dict({"explore": False, **(self.evaluation_config or {})})
        config.env_config = self.env_config | config.env_config
        config.num_env_runners = self.evaluation_num_env_runners
        return config
