"""Reinforcement learning, with RLlib's interface. Importing this package loads no torch until a name is used."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

__all__ = [
    "DQN",
    "IMPALA",
    "PPO",
    "SAC",
    "Algorithm",
    "AlgorithmConfig",
    "DQNConfig",
    "DefaultModelConfig",
    "EnvContext",
    "EnvError",
    "IMPALAConfig",
    "MultiAgentEnv",
    "PPOConfig",
    "RLModule",
    "RLlibCallback",
    "SACConfig",
]

_HOMES = dict.fromkeys(__all__, "algorithms") | {
    "DefaultModelConfig": "core.rl_module",
    "EnvContext": "env",
    "EnvError": "env",
    "MultiAgentEnv": "env",
    "RLModule": "core.rl_module",
    "RLlibCallback": "callbacks",
}

if TYPE_CHECKING:
    from skate.rl.algorithms import (
        DQN,
        IMPALA,
        PPO,
        SAC,
        Algorithm,
        AlgorithmConfig,
        DQNConfig,
        IMPALAConfig,
        PPOConfig,
        SACConfig,
    )
    from skate.rl.callbacks import RLlibCallback
    from skate.rl.core.rl_module import DefaultModelConfig, RLModule
    from skate.rl.env import EnvContext, EnvError, MultiAgentEnv
else:

    def __getattr__(name: str) -> Any:
        if name in _HOMES:
            return getattr(importlib.import_module(f"skate.rl.{_HOMES[name]}"), name)
        if name in _HOMES.values():
            return importlib.import_module(f"skate.rl.{name}")
        raise AttributeError(f"module 'skate.rl' has no attribute {name!r}")
