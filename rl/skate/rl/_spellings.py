"""RLlib's other and older names for options, and the options that make no difference here."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from skate._common.text import hint
from skate.rl.env.multi_agent_env import REFUSAL

_RENAMED = {
    "callbacks": "callbacks_class",
    "entropy_coeff_schedule": "entropy_coeff",
    "evaluation_num_episodes": "evaluation_duration",
    "evaluation_num_workers": "evaluation_num_env_runners",
    "framework": "framework_str",
    "lambda": "lambda_",
    "learning_starts": "num_steps_sampled_before_learning_starts",
    "lr_schedule": "lr",
    "max_num_worker_restarts": "max_num_env_runner_restarts",
    "metrics_smoothing_episodes": "metrics_num_episodes_for_smoothing",
    "min_iter_time_s": "min_time_s_per_iteration",
    "mini_batch_size_per_learner": "minibatch_size",
    "model_config_dict": "model_config",
    "num_cpus_for_driver": "num_cpus_for_main_process",
    "num_cpus_for_local_worker": "num_cpus_for_main_process",
    "num_cpus_per_learner_worker": "num_cpus_per_learner",
    "num_cpus_per_worker": "num_cpus_per_env_runner",
    "num_envs_per_worker": "num_envs_per_env_runner",
    "num_gpus_per_learner_worker": "num_gpus_per_learner",
    "num_gpus_per_worker": "num_gpus_per_env_runner",
    "num_learner_workers": "num_learners",
    "num_rollout_workers": "num_env_runners",
    "num_sgd_iter": "num_epochs",
    "num_workers": "num_env_runners",
    "recreate_failed_env_runners": "restart_failed_env_runners",
    "recreate_failed_workers": "restart_failed_env_runners",
    "sgd_minibatch_size": "minibatch_size",
    "timesteps_per_iteration": "min_sample_timesteps_per_iteration",
}
_KEYS_OF_OTHERS = {
    "buffer_size": ("replay_buffer_config", "capacity"),
    "hiddens": ("model", "head_fcnet_hiddens"),
    "vf_share_layers": ("model", "vf_share_layers"),
}
_MERGED = {"env_config", "evaluation_config", "exploration_config", "model", "replay_buffer_config"}
IGNORED = {
    "compress_observations",
    "create_env_on_driver",
    "create_env_on_local_worker",
    "create_local_env_runner",
    "disable_env_checking",
    "eager_tracing",
    "enable_connectors",
    "enable_env_runner_and_connector_v2",
    "enable_rl_module_and_learner",
    "log_level",
    "log_sys_usage",
    "num_cpus",
    "simple_optimizer",
    "validate_env_runners_after_construction",
}


def current_name(key: str) -> str:
    return _RENAMED.get(key, key)


def translate(key: str, value: Any, options: Mapping[str, Any], owner: str) -> dict[str, Any]:
    """The options to change when `key` is set to `value`, given the present ones."""
    if key in IGNORED or (value is None and key in ("lr_schedule", "entropy_coeff_schedule", "rl_module_spec")):
        return {}
    if key in ("multiagent", "policies", "policy_mapping_fn"):
        raise NotImplementedError(REFUSAL)
    name = current_name(key)
    if key in _KEYS_OF_OTHERS:
        name, inner = _KEYS_OF_OTHERS[key]
        value = {inner: value}
    elif key == "rl_module_spec":
        name, value = "model_config", value.model_config or {}
    elif name == "num_cpus_per_learner" and value == "auto":
        value = None
    if name not in options:
        raise ValueError(f"Skate does not support the option {key!r} of {owner}.{hint(str(key), options, 0.75)}")
    if isinstance(value, Mapping):
        before = options[name]
        is_merged = name in _MERGED and isinstance(before, dict) and "grid_search" not in {*before, *value}
        value = {**before, **value} if is_merged else dict(value)
    return {name: value}
