"""Adds samples and updates up into results."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from skate.rl._runner import Sample
from skate.rl.utils.metrics.metrics_logger import MetricsLogger


class SampleTally:
    def __init__(self, window: int) -> None:
        self.steps = self.lifetime_steps = self.lifetime_episodes = 0
        self._window, self._new_episodes = window, 0
        self._episodes: list[tuple[float, int]] = []
        self._metrics = MetricsLogger()

    def add(self, samples: Iterable[Sample]) -> None:
        for sample in samples:
            self.steps += sample.steps
            self.lifetime_steps += sample.steps
            self._new_episodes += len(sample.episodes)
            self.lifetime_episodes += len(sample.episodes)
            self._episodes += sample.episodes
            self._metrics._merge(sample.metrics)

    def report(self) -> dict[str, Any]:
        """Cover the episodes since the last report, topped up with older ones to fill the window."""
        covered = self._episodes[-max(self._window, self._new_episodes) :]
        result: dict[str, Any] = {}
        for name, column in ("episode_return", 0), ("episode_reward", 0), ("episode_len", 1):
            values = [episode[column] for episode in covered] or [math.nan]
            result |= {f"{name}_mean": statistics.fmean(values), f"{name}_min": min(values), f"{name}_max": max(values)}
        result |= {
            "num_episodes": self._new_episodes,
            "num_episodes_lifetime": self.lifetime_episodes,
            "num_env_steps_sampled": self.steps,
            "num_env_steps_sampled_lifetime": self.lifetime_steps,
        }
        self._metrics._report(result)
        self._episodes, self._new_episodes, self.steps = covered[-self._window :], 0, 0
        return result

    def get_state(self) -> dict[str, Any]:
        return {"steps": self.lifetime_steps, "episodes": self.lifetime_episodes, "recent": self._episodes}

    def set_state(self, state: Mapping[str, Any]) -> None:
        self.lifetime_steps, self.lifetime_episodes = state["steps"], state["episodes"]
        self._episodes, self._new_episodes, self.steps = list(map(tuple, state["recent"])), 0, 0


class UpdateTally:
    def __init__(self) -> None:
        self.steps = self.lifetime_steps = 0
        self._values: defaultdict[str, list[float]] = defaultdict(list)

    def add(self, steps: int, metrics: Mapping[str, float]) -> None:
        self.steps += steps
        self.lifetime_steps += steps
        for name, value in metrics.items():
            self._values[name].append(value)

    def report(self) -> dict[str, Any]:
        """The means over the updates since the last report."""
        means = {name: statistics.fmean(values) for name, values in self._values.items()}
        counts = {"num_env_steps_trained": self.steps, "num_env_steps_trained_lifetime": self.lifetime_steps}
        self._values.clear()
        self.steps = 0
        return {"default_policy": means, "__all_modules__": counts}


def old_keys(env_runners: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the runners' figures that older programs look for one level up."""
    names = "episode_reward_mean", "episode_reward_min", "episode_reward_max", "episode_len_mean", "custom_metrics"
    return {name: env_runners[name] for name in names if name in env_runners}
