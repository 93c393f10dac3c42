"""Adds samples and updates up into results."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from skate.rl._runner import Sample
from skate.rl.utils.metrics.metrics_logger import MetricsLogger

_LONGEST_AWAITED = 10_000
"""The steps after which an episode is taken for endless, and no longer keeps others out of the means."""

_Episode = tuple[float, int]


class _Backlog:
    """Episodes that have ended while one that began no later is still under way.

    Short episodes end first, so a mean over all that have ended would favour them, above all while a run is young or
    episodes grow longer. Time is counted in calls of `add`, whose samples were taken side by side.
    """

    def __init__(self) -> None:
        self._time = 0
        self._waiting: list[tuple[float, _Episode]] = []
        self._steps: defaultdict[int, int] = defaultdict(int)
        """What each runner has taken in each of its copies."""
        self._running: dict[int, list[tuple[float, int]]] = {}
        """For each runner's copies, the time and the runner's step at which the present episode began."""

    def add(self, samples: Iterable[Sample]) -> None:
        for sample in samples:
            if not sample.batch:  # an evaluation has its own way to be fair
                self._waiting += [(-1, episode) for episode in sample.episodes]
                continue
            length, copies = sample.batch["terminated"].shape
            if (running := self._running.get(sample.runner)) is None:
                running = self._running[sample.runner] = [(self._time, 0)] * copies
            if sample.episodes:
                ends = np.argwhere(sample.batch["terminated"] | sample.batch["truncated"]).tolist()
                for (step, copy), episode in zip(ends, sample.episodes, strict=True):
                    self._waiting.append((running[copy][0], episode))
                    running[copy] = self._time + (step + 1) / length, self._steps[sample.runner] + step + 1
            self._steps[sample.runner] += length
        self._time += 1

    def take(self) -> list[_Episode]:
        """Those that need wait no longer, in the order in which they began."""
        awaited = (
            began
            for runner, running in self._running.items()
            for began, step in running
            if self._steps[runner] - step < _LONGEST_AWAITED
        )
        horizon, waiting = min(awaited, default=math.inf), sorted(self._waiting, key=lambda pair: pair[0])
        self._waiting = [pair for pair in waiting if pair[0] >= horizon]
        return [episode for began, episode in waiting if began < horizon]


class SampleTally:
    def __init__(self, window: int) -> None:
        self.steps = self.lifetime_steps = self.lifetime_episodes = 0
        self._window, self._new_episodes = window, 0
        self._episodes: list[_Episode] = []
        self._backlog, self._metrics = _Backlog(), MetricsLogger()

    def add(self, samples: Sequence[Sample]) -> None:
        self._backlog.add(samples)
        for sample in samples:
            self.steps += sample.steps
            self.lifetime_steps += sample.steps
            self._new_episodes += len(sample.episodes)
            self.lifetime_episodes += len(sample.episodes)
            self._metrics._merge(sample.metrics)

    def report(self) -> dict[str, Any]:
        """Cover the episodes that the backlog lets go, topped up with older ones to fill the window."""
        new = self._backlog.take()
        covered = [*self._episodes, *new][-max(self._window, len(new)) :]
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
        self._backlog = _Backlog()  # episodes start afresh, so the longest of that time will never be known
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
