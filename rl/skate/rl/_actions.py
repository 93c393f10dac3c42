"""Actions as a policy has them, and as the environment wants them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from skate.rl._distributions import Categorical, Gaussian, MultiCategorical
from skate.rl._spaces import choices


class Actions(nn.Module):  # type: ignore[misc]
    """A policy's choices count from 0. If it `normalizes`, its continuous actions run from -1 to 1."""

    def __init__(self, space: spaces.Space, normalizes: bool, clips: bool) -> None:
        super().__init__()
        self.space, self.is_continuous = space, isinstance(space, spaces.Box)
        if isinstance(space, spaces.Dict | spaces.Tuple) or (self.is_continuous and space.dtype.kind != "f"):
            raise ValueError(
                f"Skate does not support the action space {space}. Use Discrete, MultiDiscrete, MultiBinary or a Box "
                "of floats, through a gymnasium.ActionWrapper if need be."
            )
        self._dtype = torch.from_numpy(np.empty(0, space.dtype)).dtype
        self._is_clipped = normalizes or clips
        if self.is_continuous:
            self.output_count = 2 * math.prod(space.shape)
            low, high = (np.ravel(bound).astype(float) for bound in (space.low, space.high))
            is_scaled = normalizes & np.isfinite(low) & np.isfinite(high)
            start, end = np.where(is_scaled, low, -1), np.where(is_scaled, high, 1)
            constants = {"low": low, "high": high, "center": start / 2 + end / 2, "scale": end / 2 - start / 2}
        else:
            starts, self._counts = choices(space)
            self.output_count = sum(self._counts)
            constants = {"starts": starts}
        for name, values in constants.items():
            self.register_buffer(name, torch.tensor(values, dtype=self._dtype), persistent=False)

    def distribution(self, outputs: torch.Tensor) -> Any:
        if self.is_continuous:
            return Gaussian(outputs)
        return MultiCategorical(outputs, self._counts) if self.space.shape else Categorical(outputs)

    def forward(self, actions: torch.Tensor) -> torch.Tensor:
        """A batch of the policy's actions, as values of the space."""
        if not self.is_continuous:
            actions = actions + self.starts
        elif self._is_clipped:
            actions = (self.center + self.scale * actions).clamp(self.low, self.high)
        return actions.to(self._dtype, copy=True).reshape(actions.shape[0], *self.space.shape)

    def each(self, actions: torch.Tensor) -> list[Any]:
        """Likewise, one by one as `step` takes them: ints for a Discrete space, and otherwise arrays."""
        values = self.forward(actions).cpu().numpy()
        return list(values) if self.space.shape or self.is_continuous else list(values.tolist())
