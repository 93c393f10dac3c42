"""APPO is not supported. Its names can be imported, and fail when they are used."""

from __future__ import annotations

from typing import Any

from skate.rl.algorithms.algorithm import Algorithm
from skate.rl.algorithms.algorithm_config import AlgorithmConfig

__all__ = ["APPO", "APPOConfig"]


class APPOConfig(AlgorithmConfig):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError("Skate does not support APPO. Use IMPALA, which samples asynchronously too, or PPO.")


class APPO(Algorithm):
    _config_class = APPOConfig
