"""An env runner: a vector of environments, and a policy to act in them. It is an actor, or lives in the driver."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from skate.rl import _seeds
from skate.rl._environments import EnvSource
from skate.rl._episode_hooks import EpisodeHooks
from skate.rl._hooks import Hooks
from skate.rl._options import copied
from skate.rl._placement import device_for
from skate.rl._vector import EnvVector
from skate.rl.core.rl_module.rl_module import RLModule, make_module
from skate.rl.env import EnvContext
from skate.rl.utils.metrics.metrics_logger import MetricsLogger

if TYPE_CHECKING:
    from skate.rl.algorithms.algorithm_config import AlgorithmConfig

Batch = dict[str, np.ndarray]
"""Transitions, by time and then by environment.

`obs` and `next_obs` are packed. Where an episode ends, `next_obs` is its last observation and not the next one's
first. `actions` are as the policy has them, and `outputs` are what it drew them from. The other keys are `rewards`,
`terminated` and `truncated`.
"""

Weights = Mapping[str, np.ndarray]


@dataclass
class Sample:
    runner: int
    steps: int
    episodes: list[tuple[float, int]]
    """The return and length of those that ended, in order."""
    metrics: MetricsLogger
    batch: Batch
    unfinished: list[int] = field(default_factory=list)
    """In evaluation, the copies whose episodes were still under way."""


class EnvRunner:
    """Its environments are made on first use, so that their errors do not pass for the actor's death."""

    env: EnvVector
    module: RLModule

    def __init__(self, config: AlgorithmConfig, source: EnvSource, index: int, seeds: np.random.SeedSequence) -> None:
        self.config, self._source, self.worker_index = config, source, index
        self.metrics = MetricsLogger()
        self._is_open = False
        self.reseed(seeds)

    def reseed(self, seeds: np.random.SeedSequence) -> None:
        """Give up the episodes that are under way, and go on with another random stream."""
        self._seeds, self._generator, self._must_reset = seeds, _seeds.generator(seeds), True
        if self.worker_index:
            _seeds.seed_globals(seeds.spawn(1)[0])

    def spaces(self) -> tuple[dict[str, Any], dict[str, Any]]:
        self._open()
        return self.env.spaces

    def sample(self, weights: Weights | None, steps: int) -> Sample:
        """Take `steps` steps in each environment, going on from the last sample."""
        self._begin(weights)
        everyone, rows = range(self.env.num_envs), []
        act = (self.config.explore and self.module._quick_explorer(steps, len(everyone), self._generator)) or self._act
        with torch.no_grad():
            for _ in range(steps):
                obs = self.env.observations.copy()
                outputs, actions, env_actions = act(obs)
                rows.append((obs, outputs, actions, *self.env.step(env_actions, everyone)))
        names = "obs", "outputs", "actions", "next_obs", "rewards", "terminated", "truncated"
        batch = {name: np.array(column) for name, column in zip(names, zip(*rows, strict=True), strict=True)}
        batch["rewards"] = _clipped(batch["rewards"].astype(np.float32), self.config.clip_rewards)
        self._must_reset = False
        return self._end(steps * len(everyone), batch)

    def play(
        self, weights: Weights | None, copies: list[int], afresh: bool, most_steps: float, limit_s: float
    ) -> Sample:
        """Have each of these copies play to the end of its episode, unless the steps or the time run out first."""
        self._must_reset |= afresh
        self._begin(weights)
        deadline, steps = time.monotonic() + limit_s, 0
        with torch.no_grad():
            while copies and most_steps > 0 and time.monotonic() < deadline:
                *_, terminated, truncated = self.env.step(self._act(self.env.observations[copies])[2], copies)
                steps, most_steps = steps + len(copies), most_steps - 1
                copies = [index for index, *ends in zip(copies, terminated, truncated, strict=True) if not any(ends)]
        self._must_reset = False
        sample = self._end(steps, {})
        sample.unfinished = copies
        return sample

    def apply(self, function: Callable[[EnvRunner], Any]) -> Any:
        self._open()
        return function(self)

    def close(self) -> None:
        if self._is_open:
            self.env.close()

    def _open(self) -> None:
        if self._is_open:
            return
        config = self.config
        contexts = [
            EnvContext(copied(config.env_config), self.worker_index, index, config.num_env_runners)
            for index in range(config.num_envs_per_env_runner)
        ]
        self.env, hooks = EnvVector(self._source, contexts), Hooks(config.callbacks_class, config.callback_functions)
        self._is_open = True
        if hooks.follow_episodes:
            self.env.observer = EpisodeHooks(hooks, self)
        hooks.call(
            "on_environment_created",
            env_runner=self,
            metrics_logger=self.metrics,
            env=self.env,
            env_context=contexts[0],
        )

    def _begin(self, weights: Weights | None) -> None:
        """Without weights, `module` is the learner's own."""
        self._open()
        if weights is not None:
            if not hasattr(self, "module"):
                device = device_for("num_gpus_per_env_runner", self.config)
                self.module = make_module(self.config._blueprint(*self.env.spaces)).to(device)
            self.module.set_state(weights)
        if self._must_reset:
            self.env.finished.clear()  # those of a call that was cut short
            for index, seeds in enumerate(self._seeds.spawn(self.env.num_envs)):
                self.env.reset(index, _seeds.number(seeds))
        self._must_reset = True  # in case this call is cut short

    def _act(self, obs: np.ndarray) -> tuple[np.ndarray, np.ndarray, list[Any]]:
        outputs = self.module.outputs_for(torch.from_numpy(obs))
        actions = self.module.choose(outputs, self.config.explore, self._generator)
        return outputs.cpu().numpy(), actions.cpu().numpy(), self.module.actions.each(actions)

    def _end(self, steps: int, batch: Batch) -> Sample:
        episodes, self.env.finished = self.env.finished, []
        return Sample(self.worker_index, steps, episodes, self.metrics._take(), batch)


def shares(total: int, count: int) -> list[int]:
    return [total // count + (index < total % count) for index in range(count)]


def side_by_side(samples: list[Sample]) -> Batch:
    """Join batches of the same length, as if one runner had had all their environments."""
    first = samples[0].batch
    return first if len(samples) == 1 else {name: np.hstack([each.batch[name] for each in samples]) for name in first}


def _clipped(rewards: np.ndarray, limit: bool | float | None) -> np.ndarray:
    return np.sign(rewards) if limit is True else rewards.clip(-limit, limit) if limit else rewards
