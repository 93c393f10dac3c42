"""Acts in NumPy, where the policy is a small stack of plain layers that chooses one of several actions.

On a few rows, torch's calls cost several times their arithmetic, and would take nearly half of a runner's time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import nn

Act = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray, list[Any]]]
"""From packed observations to the policy's outputs, its actions, and those as the environment takes them."""

_MOST_WEIGHTS = 200_000
_ACTIVATIONS: dict[type, Callable[[np.ndarray], np.ndarray]] = {nn.Tanh: np.tanh, nn.ReLU: lambda x: np.maximum(x, 0)}


def quick_policy(layers: Iterable[nn.Module], first_action: int, noise: torch.Tensor) -> Act | None:
    """None unless the layers are simple enough. `noise` is exponential, with a row of logits' shape for each step."""
    functions, weights = [], 0
    for layer in layers:
        if type(layer) is nn.Linear:
            functions.append(_linear(layer.weight.detach().numpy().T.copy(), layer.bias.detach().numpy()))
            weights += layer.weight.numel()
        elif type(layer) in _ACTIVATIONS:
            functions.append(_ACTIVATIONS[type(layer)])
        else:
            return None
    gumbels = iter(noise.log().neg_().numpy())

    def act(obs: np.ndarray) -> tuple[np.ndarray, np.ndarray, list[Any]]:
        logits = obs
        for function in functions:
            logits = function(logits)
        actions = (logits + next(gumbels)).argmax(1)
        return logits, actions, (actions + first_action).tolist()

    return act if weights <= _MOST_WEIGHTS else None


def _linear(weights: np.ndarray, bias: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    return lambda rows: rows.dot(weights) + bias
