"""The algorithms, by the names that checkpoints and the command line use."""

from __future__ import annotations

import importlib
from typing import Any

NAMES = ("PPO", "DQN", "SAC", "IMPALA")


def algorithm_class(name: str) -> Any:
    if name not in (*NAMES, "APPO"):
        raise ValueError(f"Skate has no algorithm {name!r}. It has {', '.join(NAMES)}.")
    return getattr(importlib.import_module(f"skate.rl.algorithms.{name.lower()}"), name)
