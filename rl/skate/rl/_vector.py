"""Steps several copies of an environment, checks what they return, and starts their next episodes.

Gymnasium's vector environments hide an episode's last observation or spend a step on the reset, depending on their
mode. This one resets a copy itself, after it has stored that observation.
"""

from __future__ import annotations

import math
import reprlib
from collections.abc import Sequence
from inspect import signature
from typing import Any, Protocol

import gymnasium
import numpy as np

from skate.rl import _spaces
from skate.rl._environments import EnvSource
from skate.rl._observations import Layout
from skate.rl.env import EnvContext, EnvError, MultiAgentEnv
from skate.rl.env.multi_agent_env import REFUSAL

_brief = reprlib.Repr()
_brief.maxother = 200


class Observer(Protocol):
    def began(self, index: int, observation: Any, info: Any) -> None: ...

    def stepped(
        self, index: int, action: Any, observation: Any, reward: float, terminated: bool, truncated: bool, info: Any
    ) -> None: ...


class EnvVector:
    def __init__(self, source: EnvSource, contexts: Sequence[EnvContext]) -> None:
        self._name, self._contexts = source.name, contexts
        self.envs: list[Any] = []
        try:
            for index in range(len(contexts)):
                self._add(source, index)
            self.spaces = self._describe()
            self._layout = Layout(_spaces.rebuild(self.spaces[0]))
        except BaseException:
            self.close()
            raise
        self.num_envs = len(self.envs)
        self.observer: Observer | None = None
        self.observations = np.zeros((self.num_envs, self._layout.width), self._layout.dtype)
        """What each copy is to act on, packed."""
        self.finished: list[tuple[float, int]] = []
        """The return and length of each episode that has ended, for the caller to take."""
        self._returns, self._lengths = [0.0] * self.num_envs, [0] * self.num_envs

    @property
    def unwrapped(self) -> EnvVector:
        return self

    def get_sub_environments(self) -> list[Any]:
        return self.envs

    def reset(self, index: int, seed: int | None = None) -> None:
        env, method = self.envs[index], "reset()"
        try:
            if seed is not None and not {"seed", "kwargs"} & set(signature(env.reset).parameters):
                getattr(env, "seed", id)(seed)  # an environment of the older `gym`
                seed = None
            result = env.reset() if seed is None else env.reset(seed=seed)
        except Exception as error:
            raise self._error(index, f"raised {error!r} in {method}") from error
        has_info = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
        if has_info and isinstance(self._layout.space, gymnasium.spaces.Tuple):
            has_info = isinstance(result[0], tuple | list)  # or else the dict is a part of the observation
        observation, info = result if has_info else (result, {})
        self._pack(index, method, observation, self.observations[index])
        if fault := self._layout.check(self.observations[index : index + 1]):
            raise self._bad_observation(index, method, observation, fault[1])
        self._returns[index], self._lengths[index] = 0.0, 0
        if self.observer:
            self.observer.began(index, observation, info)

    def step(
        self, actions: Sequence[Any], indices: Sequence[int]
    ) -> tuple[np.ndarray, list[float], list[bool], list[bool]]:
        """Step these copies. Return what they saw next, their rewards, and which terminated and were truncated."""
        following = np.empty((len(indices), self._layout.width), self._layout.dtype)
        seen, rewards, terminations, truncations = [], [], [], []
        for row, index, action in zip(following, indices, actions, strict=True):
            observation, reward, terminated, truncated, info = self._step(index, action)
            self._pack(index, "step()", observation, row)
            self._returns[index] += reward
            self._lengths[index] += 1
            seen.append(observation)
            rewards.append(reward)
            terminations.append(terminated)
            truncations.append(truncated)
            if self.observer:
                self.observer.stepped(index, action, observation, reward, terminated, truncated, info)
        if fault := self._layout.check(following):
            raise self._bad_observation(indices[fault[0]], "step()", seen[fault[0]], fault[1])
        self.observations[slice(None) if len(indices) == self.num_envs else indices] = following
        if any(terminations) or any(truncations):
            for index, terminated, truncated in zip(indices, terminations, truncations, strict=True):
                if terminated or truncated:
                    self.finished.append((self._returns[index], self._lengths[index]))
                    self.reset(index)
        return following, rewards, terminations, truncations

    def close(self) -> None:
        while self.envs:
            if close := getattr(self.envs.pop(), "close", None):
                close()

    def _add(self, source: EnvSource, index: int) -> None:
        try:
            env = source.create(self._contexts[index])
        except Exception as error:
            config = _brief.repr(dict(self._contexts[index]))
            raise self._error(index, f"raised {error!r} as it was made from the env_config {config}") from error
        self.envs.append(env)
        if isinstance(getattr(env, "unwrapped", env), MultiAgentEnv):
            raise NotImplementedError(f"{self._name} is a MultiAgentEnv. {REFUSAL}")
        if isinstance(env, gymnasium.vector.VectorEnv):
            raise self._error(index, "is a vector already. Give a single one, and set num_envs_per_env_runner")
        for name in ("observation_space", "action_space", "reset", "step"):
            if getattr(env, name, None) is None:
                raise self._error(index, f"is {_brief.repr(env)}, which has no {name}. Subclass gymnasium.Env")

    def _describe(self) -> tuple[dict[str, Any], dict[str, Any]]:
        first, *others = [tuple(map(_spaces.describe, (env.observation_space, env.action_space))) for env in self.envs]
        for index, other in enumerate(others, 1):
            if other != first:
                raise self._error(index, "has other spaces than copy 0. Give every copy the same ones")
        return first[0], first[1]

    def _step(self, index: int, action: Any) -> tuple[Any, float, bool, bool, Any]:
        try:
            result = self.envs[index].step(action)
        except Exception as error:
            raise self._error(index, f"raised {error!r} in step({_brief.repr(action)})") from error
        try:
            if len(result) == 4:  # the older `gym` has one flag, and tells of a time limit in the info
                observation, reward, done, info = result
                truncated = done and info.get("TimeLimit.truncated")
                terminated = done and not truncated
            else:
                observation, reward, terminated, truncated, info = result
            outcome = observation, _number(reward), bool(terminated), bool(truncated), info
        except (AttributeError, TypeError, ValueError):
            wanted = "(observation, reward, terminated, truncated, info), with one number as the reward"
            raise self._error(index, f"returned {_brief.repr(result)} from step(), and not {wanted}") from None
        if not math.isfinite(outcome[1]):
            raise self._error(index, f"returned the reward {reward} from step({_brief.repr(action)})")
        return outcome

    def _pack(self, index: int, method: str, observation: Any, row: np.ndarray) -> None:
        try:
            self._layout.pack(observation, row)
        except ValueError as error:
            raise self._bad_observation(index, method, observation, str(error)) from None

    def _bad_observation(self, index: int, method: str, observation: Any, fault: str) -> EnvError:
        return self._error(index, f"returned {_brief.repr(observation)} from {method}: {fault}")

    def _error(self, index: int, what: str) -> EnvError:
        runner = self._contexts[index].worker_index
        where = f"copy {index} in " + (f"env runner {runner}" if runner else "the algorithm's process")
        return EnvError(f"The environment {self._name} ({where}) {what}.")


def _number(reward: Any) -> float:
    return float(reward.item() if isinstance(reward, np.ndarray) else reward)
