"""Runs linear layers with tanh between them, the default network, as a single step of autograd on the CPU.

On a minibatch, torch spends more on recording each layer than on its arithmetic. And its tanh can take ten times as
long as NumPy's, which is longer than the layer's matrix product.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional


def through(encoder: nn.Sequential, head: nn.Sequential, rows: torch.Tensor) -> torch.Tensor:
    """`head(encoder(rows))`, for rows that need no gradient."""
    layers = [*encoder, *head]
    if rows.is_cpu and list(map(type, layers)) == [nn.Linear, nn.Tanh] * (len(layers) // 2) + [nn.Linear]:
        return _Layers.apply(rows, *(each for layer in layers[::2] for each in (layer.weight, layer.bias)))
    return head(encoder(rows))


class _Layers(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, rows: torch.Tensor, *parameters: torch.Tensor) -> torch.Tensor:
        weights, biases, inputs = parameters[::2], parameters[1::2], [rows]
        for weight, bias in zip(weights[:-1], biases[:-1], strict=True):
            inputs.append(functional.linear(inputs[-1], weight, bias))
            np.tanh(sums := inputs[-1].numpy(), out=sums)
        context.layers = list(zip(inputs, weights, strict=True))
        return functional.linear(inputs[-1], weights[-1], biases[-1])

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients: list[torch.Tensor] = []
        for depth, (inputs, weight) in reversed(list(enumerate(context.layers))):
            gradients[:0] = gradient.T @ inputs, gradient.sum(0)
            if depth:
                gradient = torch.ops.aten.tanh_backward(gradient @ weight, inputs)
        return None, *gradients
