"""An episode as callbacks see it."""

from __future__ import annotations

import copy
import uuid
from typing import Any

__all__ = ["SingleAgentEpisode"]

Indices = int | slice | list[int] | None


class SingleAgentEpisode:
    """All of an episode so far, as the environment had it. It has one observation and info more than actions."""

    def __init__(self, observation: Any, info: Any) -> None:
        self.id_ = self.episode_id = uuid.uuid4().hex
        self.observations, self.infos = [copy.deepcopy(observation)], [copy.copy(info)]
        self.actions: list[Any] = []
        self.rewards: list[float] = []
        self.is_terminated = self.is_truncated = False
        self.custom_data: dict[str, Any] = {}
        self.user_data = self.custom_data
        self.custom_metrics: dict[str, float] = {}

    def __len__(self) -> int:
        return len(self.actions)

    @property
    def is_done(self) -> bool:
        return self.is_terminated or self.is_truncated

    def get_return(self) -> float:
        return sum(self.rewards)

    def get_observations(self, indices: Indices = None) -> Any:
        return _take(self.observations, indices)

    def get_actions(self, indices: Indices = None) -> Any:
        return _take(self.actions, indices)

    def get_rewards(self, indices: Indices = None) -> Any:
        return _take(self.rewards, indices)

    def get_infos(self, indices: Indices = None) -> Any:
        return _take(self.infos, indices)

    # Older spellings

    length = property(__len__)
    total_reward = property(get_return)

    def last_info_for(self) -> Any:
        return self.infos[-1]

    def last_observation_for(self) -> Any:
        return self.observations[-1]


def _take(values: list[Any], indices: Indices) -> Any:
    if isinstance(indices, list):
        return [values[index] for index in indices]
    return values[slice(None) if indices is None else indices]
