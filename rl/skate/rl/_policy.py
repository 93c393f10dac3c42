"""What `get_policy` gives older programs."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from skate.rl.core.rl_module import RLModule


class Policy:
    def __init__(self, module: RLModule, explores: bool) -> None:
        self.model, self._explores = module, explores
        self.observation_space, self.action_space = module.observation_space, module.action_space

    def compute_single_action(self, obs: Any, *, explore: bool | None = None) -> tuple[Any, list[Any], dict[str, Any]]:
        """The action, with no recurrent state and no extra outputs."""
        return self.model.compute_single_action(obs, self._explores if explore is None else explore), [], {}

    def compute_actions(self, obs_batch: Any, *, explore: bool | None = None) -> tuple[Any, list[Any], dict[str, Any]]:
        return self.model.compute_actions(obs_batch, self._explores if explore is None else explore), [], {}

    def get_weights(self) -> dict[str, np.ndarray]:
        return self.model.get_state()

    def set_weights(self, weights: Mapping[str, Any]) -> None:
        self.model.set_state(weights)

    def export_model(self, export_dir: str | os.PathLike[str]) -> str:
        (folder := Path(export_dir).expanduser()).mkdir(parents=True, exist_ok=True)
        return self.model.export(folder / "model.pt2")
