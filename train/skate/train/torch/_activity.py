"""Tells whether a rank has trained, or met the others, between two moments."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from skate.train._rank import RankSession

_optimizer_steps = 0


class Activity(NamedTuple):
    steps: int
    """Of optimizers and of prepared models. A rank may take some alone."""
    exchanges: int
    """Collectives and averagings. At one place in the program, every rank has had equally many."""

    @classmethod
    def of(cls, session: RankSession | None) -> Activity:
        if session is None:
            return cls(_optimizer_steps, 0)
        progress = session.backend.progress()
        return cls(_optimizer_steps + progress.steps, progress.collectives + progress.averagings)


def _count_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    global _optimizer_steps
    if not torch.compiler.is_compiling():
        _optimizer_steps += 1


register_optimizer_step_pre_hook(_count_step)
