"""The base class of callbacks. A hook is given, by keyword, those arguments that it asks for."""

from __future__ import annotations

from typing import Any

__all__ = ["RLlibCallback"]


class RLlibCallback:
    """The algorithm and each env runner make an instance of their own."""

    def on_algorithm_init(self, **kwargs: Any) -> None:
        """Takes `algorithm` and `metrics_logger`."""

    def on_train_result(self, **kwargs: Any) -> None:
        """Takes `algorithm`, `metrics_logger` and `result`, which it may change."""

    def on_evaluate_start(self, **kwargs: Any) -> None:
        """Takes `algorithm` and `metrics_logger`."""

    def on_evaluate_end(self, **kwargs: Any) -> None:
        """Takes `algorithm`, `metrics_logger` and `evaluation_metrics`."""

    def on_checkpoint_loaded(self, **kwargs: Any) -> None:
        """Takes `algorithm` and `metrics_logger`."""

    def on_env_runners_recreated(self, **kwargs: Any) -> None:
        """Takes `algorithm`, `env_runner_group`, `env_runner_indices` and `is_evaluation`."""

    def on_environment_created(self, **kwargs: Any) -> None:
        """In a runner. Takes `env_runner`, `metrics_logger`, `env`, whose `envs` are the copies, and `env_context`."""

    def on_episode_created(self, **kwargs: Any) -> None:
        """In a runner, as are those below. Each takes `episode`, `env_runner`, `metrics_logger`, `env`, `env_index`
        and `rl_module`."""

    def on_episode_start(self, **kwargs: Any) -> None:
        """The episode has its first observation."""

    def on_episode_step(self, **kwargs: Any) -> None:
        """The episode has one more step."""

    def on_episode_end(self, **kwargs: Any) -> None:
        """The episode has terminated or been truncated, and its environment has not been reset yet."""
