"""Adam, through torch's function and not its class.

The class imports torch's compiler, which takes about a second, and on a small network its `step` costs
several times the arithmetic.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

import torch
from torch import nn
from torch.optim.adam import adam

Moments = dict[int, dict[str, torch.Tensor]]
"""The `state` in the `state_dict` of `torch.optim.Adam`: by position, for each parameter that has had a gradient."""

_FIXED = {"beta1": 0.9, "beta2": 0.999, "weight_decay": 0.0, "amsgrad": False, "maximize": False}
_IS_FUSED = torch.__version__ >= "2.4"  # earlier ones have no fused Adam for CPUs


class Adam:
    def __init__(self, groups: Iterable[Iterable[nn.Parameter]], epsilon: float) -> None:
        self.groups = [[each for each in group if each.requires_grad] for group in groups]
        self.parameters = list(itertools.chain(*self.groups))
        self._epsilon = epsilon
        self._moments: Moments = {}

    def step(self, rates: Sequence[float]) -> None:
        """Each group has its own learning rate."""
        positions = itertools.count()
        for group, rate in zip(self.groups, rates, strict=True):
            moved = [(each, self._of(at)) for each, at in zip(group, positions, strict=False) if each.grad is not None]
            with torch.no_grad():
                adam(
                    params=[each for each, _ in moved],
                    grads=[each.grad for each, _ in moved],
                    exp_avgs=[moments["exp_avg"] for _, moments in moved],
                    exp_avg_sqs=[moments["exp_avg_sq"] for _, moments in moved],
                    max_exp_avg_sqs=[],
                    state_steps=[moments["step"] for _, moments in moved],
                    lr=rate,
                    eps=self._epsilon,
                    fused=_IS_FUSED,
                    **_FIXED,
                )

    def get_state(self) -> Moments:
        return {at: {name: value.cpu() for name, value in each.items()} for at, each in self._moments.items()}

    def set_state(self, state: Moments) -> None:
        self._moments = {}
        for at, each in state.items():
            for name, own in self._of(at).items():
                own.copy_(each[name])

    def _of(self, at: int) -> dict[str, torch.Tensor]:
        if at not in self._moments:
            weights = self.parameters[at]
            self._moments[at] = {
                "step": torch.zeros((), dtype=torch.float32, device=weights.device if _IS_FUSED else "cpu"),
                "exp_avg": torch.zeros_like(weights),
                "exp_avg_sq": torch.zeros_like(weights),
            }
        return self._moments[at]
