"""What DQN and SAC share: a replay buffer, the pace of learning from it, and target networks."""

from __future__ import annotations

import copy
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn

from skate.rl._checkpoint import REPLAY_FILE
from skate.rl._learner import Learner, Tensors
from skate.rl._options import (
    AMOUNT,
    DICT,
    FLAG,
    FRACTION,
    NONE,
    POSITIVE,
    Option,
    one_of,
    option,
    settings,
    whole,
)
from skate.rl._replay import ReplayBuffer
from skate.rl._runner import side_by_side
from skate.rl._seeds import Purpose
from skate.rl.algorithms.algorithm import Algorithm
from skate.rl.algorithms.algorithm_config import AlgorithmConfig

logger = logging.getLogger("skate.rl")

_STORED_UNASKED_BYTES = 2**28
_UNIFORM = ("EpisodeReplayBuffer", "MultiAgentReplayBuffer", "ReplayBuffer")
_PRIORITIZED = ("PrioritizedEpisodeReplayBuffer", "MultiAgentPrioritizedReplayBuffer", "PrioritizedReplayBuffer")
_REPLAY_KEYS: dict[str, Option] = {
    "type": option(_PRIORITIZED[0], one_of(*_UNIFORM, *_PRIORITIZED)),
    "capacity": option(50_000, whole(1) | POSITIVE),
    "alpha": option(0.6, AMOUNT),
    "beta": option(0.4, AMOUNT),
}


class OffPolicyConfig(AlgorithmConfig):
    replay_buffer_config: dict[str, Any] = option({}, DICT)
    store_buffer_in_checkpoints: bool | None = option(None, FLAG | NONE)
    n_step: int = option(1, whole(1))
    training_intensity: float | None = option(None, POSITIVE | NONE)
    num_steps_sampled_before_learning_starts: int = option(1000, whole(0))
    target_network_update_freq: int = option(500, whole(0))
    tau: float = option(1.0, FRACTION)

    def validate(self) -> None:
        super().validate()
        self._replay()

    def _replay(self) -> dict[str, Any]:
        given = {key.removeprefix("prioritized_replay_"): value for key, value in self.replay_buffer_config.items()}
        return settings("replay_buffer_config", given, _REPLAY_KEYS)


class OffPolicyLearner(Learner):
    """Its `target` follows the part of the module that `followed` gives."""

    def followed(self) -> nn.Module:
        raise NotImplementedError

    def set_up(self) -> None:
        self.target = copy.deepcopy(self.followed()).requires_grad_(False)
        self.register_buffer("target_updated_at", torch.zeros((), dtype=torch.int64))

    def learn(self, batch: Tensors) -> Tensors:
        report = self.descend(batch)
        if self.steps_sampled - int(self.target_updated_at) >= self.config.target_network_update_freq:
            self.target_updated_at.fill_(self.steps_sampled)
            with torch.no_grad():
                for old, new in zip(self.target.parameters(), self.followed().parameters(), strict=True):
                    old.lerp_(new, self.config.tau)
                for old, new in zip(self.target.buffers(), self.followed().buffers(), strict=True):
                    old.copy_(new)
        return report


class OffPolicyAlgorithm(Algorithm):
    _config_class: ClassVar[type[OffPolicyConfig]]

    def _set_up(self) -> None:
        replay = self.config._replay()
        alpha = replay["alpha"] if replay["type"] in _PRIORITIZED else 0
        self.local_replay_buffer = ReplayBuffer(int(replay["capacity"]), alpha, replay["beta"])
        self._rng = np.random.default_rng(self._stream(Purpose.REPLAY))
        self._updates_owed = 0.0
        self._learns_from = self.config.num_steps_sampled_before_learning_starts

    def training_step(self) -> None:
        config, buffer = self.config, self.local_replay_buffer
        length = config.n_step if config.rollout_fragment_length == "auto" else config.rollout_fragment_length
        buffer.add(side_by_side(self._sample(length)))
        if self._sampled.lifetime_steps < self._learns_from:
            return
        size, intensity = config.total_train_batch_size, config.training_intensity
        self._updates_owed += 1 if intensity is None else intensity * length * self._env_count / size
        while self._updates_owed >= 1:
            self._updates_owed -= 1
            places, batch = buffer.sample(size, config.n_step, config.gamma, self._rng)
            buffer.prioritize(places, self._learn(batch).td_errors)

    def _save_more(self, folder: Path) -> dict[str, Any]:
        if self._stores_buffer():
            self.local_replay_buffer.save(folder / REPLAY_FILE)
        return {"updates_owed": self._updates_owed}

    def _stores_buffer(self) -> bool:
        """Tune may pause a trial after every iteration. Without its buffer, it would only ever fill a new one."""
        if (chosen := self.config.store_buffer_in_checkpoints) is not None or not self._is_trial:
            return bool(chosen)
        if (size_bytes := self.local_replay_buffer.size_bytes) > _STORED_UNASKED_BYTES:
            logger.warning(
                f"The checkpoint lacks the replay buffer, which takes {size_bytes / 2**20:,.0f} MiB, so a trial that "
                "resumes from it must fill a new one. Set store_buffer_in_checkpoints to True, or to False to agree."
            )
        return size_bytes <= _STORED_UNASKED_BYTES

    def _load_more(self, folder: Path, counters: Mapping[str, Any]) -> None:
        """A buffer that is too empty is filled again first, or the networks would overfit its few transitions."""
        if (folder / REPLAY_FILE).exists():
            self.local_replay_buffer.load(folder / REPLAY_FILE)
        self._rng, self._updates_owed = np.random.default_rng(self._stream(Purpose.REPLAY)), counters["updates_owed"]
        wanted = min(self.config.num_steps_sampled_before_learning_starts, self.config._replay()["capacity"])
        self._learns_from = max(
            self._sampled.lifetime_steps + wanted - len(self.local_replay_buffer),
            self.config.num_steps_sampled_before_learning_starts,
        )
