"""A replay buffer, with n-step returns and the proportional priorities of Schaul et al. (2016)."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from skate.rl._files import reading
from skate.rl._runner import Batch

_STORED = ("obs", "actions", "rewards", "next_obs", "terminated", "truncated")
_FAN_OUT = 32
_LEAST_PRIORITY = 1e-6


class SumTree:
    """Draws indices in proportion to their weights. It is wide and shallow, since each level costs calls of NumPy."""

    def __init__(self, size: int) -> None:
        self._levels: list[np.ndarray] = []
        while size > 1 or not self._levels:
            size = -(-size // _FAN_OUT)
            self._levels.append(np.zeros((size, _FAN_OUT)))
        self.weights = self._levels[0].reshape(-1)

    def set(self, indices: np.ndarray, weights: np.ndarray | float) -> None:
        self.weights[indices] = weights
        for children, parents in zip(self._levels, self._levels[1:], strict=False):
            indices = indices // _FAN_OUT
            parents.reshape(-1)[indices] = children[indices].sum(1)

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        indices = np.zeros(count, int)
        for level in reversed(self._levels):
            edges = level[indices].cumsum(1)
            indices = indices * _FAN_OUT + (edges <= rng.random((count, 1)) * edges[:, -1:]).sum(1)
        return indices


class ReplayBuffer:
    """A ring of transitions. Each knows its successor in its episode, which is newer and so is overwritten later."""

    def __init__(self, capacity: int, alpha: float = 0.0, beta: float = 0.0) -> None:
        """With an `alpha` of 0, all transitions are equally likely."""
        self._capacity, self._alpha, self._beta = capacity, alpha, beta
        self.clear()

    def __len__(self) -> int:
        return min(self._added, self._capacity)

    @property
    def size_bytes(self) -> int:
        return sum(values[: len(self)].nbytes for values in self._columns.values())

    def clear(self) -> None:
        self._added = 0
        self._columns: Batch = {}
        self._successors = np.full(self._capacity, -1)
        self._tails = np.empty(0, int)
        """Where each environment's newest transition is."""
        self._tree = SumTree(self._capacity) if self._alpha else None
        self._top_priority = 1.0

    def add(self, batch: Batch) -> None:
        steps, envs = batch["rewards"].shape
        if steps * envs > self._capacity:
            raise ValueError(
                f"The replay buffer's capacity of {self._capacity} is less than one round of {steps * envs} steps. "
                "Raise it in replay_buffer_config, or lower rollout_fragment_length."
            )
        places = (self._added + np.arange(steps * envs).reshape(steps, envs)) % self._capacity
        if len(self._tails) == envs:
            # A replaced runner starts elsewhere than its forerunner stopped, and its steps must not be joined on.
            goes_on = (self._columns["next_obs"][self._tails] == batch["obs"][0]).all(1)
            goes_on &= ~(self._columns["terminated"][self._tails] | self._columns["truncated"][self._tails])
            self._successors[self._tails[goes_on]] = places[0, goes_on]
        self._store(places, batch)
        self._successors[places[:-1]] = np.where((batch["terminated"] | batch["truncated"])[:-1], -1, places[1:])
        self._successors[places[-1]], self._tails = -1, places[-1]
        if self._tree is not None:
            self._tree.set(places.ravel(), self._top_priority**self._alpha)

    def sample(self, count: int, n_step: int, gamma: float, rng: np.random.Generator) -> tuple[np.ndarray, Batch]:
        """Places and their transitions. A target is `rewards + discounts * value(next_obs)`.

        A return is cut short where its episode ends, or where the next step has yet to be taken.
        """
        columns = self._columns
        first = last = rng.integers(len(self), size=count) if self._tree is None else self._tree.draw(count, rng)
        rewards, discounts = columns["rewards"][first], np.full(count, gamma, np.float32)
        for _ in range(n_step - 1):
            goes_on = self._successors[last] >= 0
            last = np.where(goes_on, self._successors[last], last)
            rewards += goes_on * discounts * columns["rewards"][last]
            discounts[goes_on] *= gamma
        weights = np.ones(count) if self._tree is None else self._tree.weights[first] ** -self._beta
        return first, {
            "obs": columns["obs"][first],
            "actions": columns["actions"][first],
            "rewards": rewards,
            "next_obs": columns["next_obs"][last],
            "discounts": discounts * ~columns["terminated"][last],
            "weights": (weights / weights.max()).astype(np.float32),
        }

    def prioritize(self, places: np.ndarray, td_errors: np.ndarray) -> None:
        if self._tree is not None:
            priorities = np.abs(td_errors).astype(float) + _LEAST_PRIORITY
            self._top_priority = max(self._top_priority, priorities.max())
            self._tree.set(places, priorities**self._alpha)

    def save(self, path: Path) -> None:
        """Oldest first, so that a buffer of any capacity can load it."""
        oldest = self._added - len(self)
        order = np.arange(oldest, self._added) % self._capacity
        successors = self._successors[order]
        np.savez(
            path,
            successors=np.where(successors < 0, -1, (successors - oldest) % self._capacity),
            priorities=np.ones(len(self)) if self._tree is None else self._tree.weights[order] ** (1 / self._alpha),
            **{name: values[order] for name, values in self._columns.items()},
        )

    def load(self, path: Path) -> None:
        with reading(path), np.load(path, allow_pickle=False) as file:
            dropped = max(len(file["successors"]) - self._capacity, 0)
            stored = {name: values[dropped:] for name, values in file.items()}
        self.clear()
        if len(places := np.arange(len(stored["successors"]))):
            self._store(places, stored)
            self._successors[places] = np.maximum(stored["successors"] - dropped, -1)
            self.prioritize(places, stored["priorities"] - _LEAST_PRIORITY)

    def _store(self, places: np.ndarray, batch: Batch) -> None:
        for name in _STORED:
            if name not in self._columns:  # its pages are not touched until they are used
                self._columns[name] = np.empty((self._capacity, *batch[name].shape[places.ndim :]), batch[name].dtype)
            self._columns[name][places] = batch[name]
        self._added += places.size
