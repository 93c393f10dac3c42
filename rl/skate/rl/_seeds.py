"""Random streams. Each is named by its purpose and place, so none is shared and one seed fixes them all."""

from __future__ import annotations

import enum
import random

import numpy as np
import torch


class Purpose(enum.IntEnum):
    DRIVER = 0
    SAMPLING = 1
    EVALUATION = 2
    LEARNING = 3
    REPLAY = 4


def branch(seeds: np.random.SeedSequence, *key: int) -> np.random.SeedSequence:
    return np.random.SeedSequence(seeds.entropy, spawn_key=(*seeds.spawn_key, *key))


def number(seeds: np.random.SeedSequence) -> int:
    return int(seeds.generate_state(1)[0])


def generator(seeds: np.random.SeedSequence) -> torch.Generator:
    return torch.Generator().manual_seed(number(seeds))


def seed_globals(seeds: np.random.SeedSequence) -> None:
    """For new weights, and for environments and networks that draw from the global generators."""
    for seed, value in zip((random.seed, np.random.seed, torch.manual_seed), seeds.generate_state(3), strict=True):
        seed(int(value))
