"""Records a runner's episodes for its callbacks. Without such callbacks, nothing is recorded."""

from __future__ import annotations

import copy
from typing import Any

from skate.rl._hooks import Hooks
from skate.rl.env.single_agent_episode import SingleAgentEpisode


class EpisodeHooks:
    def __init__(self, hooks: Hooks, runner: Any) -> None:
        self._hooks, self._runner = hooks, runner
        self._episodes: dict[int, SingleAgentEpisode] = {}

    def began(self, index: int, observation: Any, info: Any) -> None:
        self._episodes[index] = SingleAgentEpisode(observation, info)
        self._call("on_episode_created", index)
        self._call("on_episode_start", index)

    def stepped(
        self, index: int, action: Any, observation: Any, reward: float, terminated: bool, truncated: bool, info: Any
    ) -> None:
        episode = self._episodes[index]
        episode.actions.append(action)
        episode.observations.append(copy.deepcopy(observation))  # an environment may use its array again
        episode.rewards.append(reward)
        episode.infos.append(copy.copy(info))
        episode.is_terminated, episode.is_truncated = terminated, truncated
        self._call("on_episode_step", index)
        if episode.is_done:
            self._call("on_episode_end", index)
            window = self._runner.config.metrics_num_episodes_for_smoothing
            for name, value in episode.custom_metrics.items():
                for how in ("mean", "min", "max"):
                    self._runner.metrics.log_value(
                        ("custom_metrics", f"{name}_{how}"), value, reduce=how, window=window
                    )

    def _call(self, name: str, index: int) -> None:
        runner = self._runner
        self._hooks.call(
            name,
            episode=self._episodes[index],
            env_runner=runner,
            metrics_logger=runner.metrics,
            env=runner.env,
            env_index=index,
            rl_module=runner.module,
            worker=runner,
            base_env=runner.env,
            policies={"default_policy": runner.module},
        )
