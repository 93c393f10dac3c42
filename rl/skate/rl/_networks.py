"""The layers that algorithms build their networks from."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from skate.rl._observations import Layout, Part

_ACTIVATIONS = {"elu": nn.ELU, "relu": nn.ReLU, "silu": nn.SiLU, "swish": nn.SiLU, "tanh": nn.Tanh}
_LARGE_FILTERS = (32, 8, 4), (64, 4, 2), (64, 3, 1)
"""Those of Mnih et al. (2015), as channels, kernel and stride."""
_SMALL_FILTERS = (16, 3, 1), (32, 3, 2)
_LARGE_SIDE = 32


class Builder:
    """Makes fresh layers, with their own weights, on every call."""

    def __init__(self, layout: Layout, model: Mapping[str, Any], network: Any) -> None:
        self._layout, self._model, self._network = layout, model, network

    def encoder(self) -> tuple[nn.Sequential, int]:
        """All that lies between the features and a head, and its number of outputs."""
        layers, width = self.trunk()
        if self._network is None:
            hidden, width = self.hidden_layers("fcnet", width)
            layers += hidden
        return nn.Sequential(*layers), width

    def trunk(self) -> tuple[list[nn.Module], int]:
        """The user's network, or convolutions over any images."""
        if self._network is not None:
            trunk = _UsersNetwork(self._layout, self._model, self._network)
        elif any(part.is_image for part in self._layout.parts):
            trunk = _Convolutions(self._layout, self._model)
        else:
            return [], self._layout.feature_count
        with torch.no_grad():
            output = trunk.eval()(torch.zeros(2, self._layout.feature_count))
        if not (isinstance(output, torch.Tensor) and output.ndim == 2 and len(output) == 2):
            found = f"the shape {tuple(output.shape)}" if isinstance(output, torch.Tensor) else repr(output)
            raise ValueError(
                f"The network must return a row of features for each observation. Given 2, it gave {found}."
            )
        return [trunk], output.shape[1]

    def hidden_layers(self, kind: str, width: int) -> tuple[list[nn.Module], int]:
        layers: list[nn.Module] = []
        for size in self._model[f"{kind}_hiddens"]:
            layers += [nn.Linear(width, size), *_activation(self._model[f"{kind}_activation"])]
            width = size
        return layers, width

    def head(self, width: int, outputs: int) -> nn.Sequential:
        layers, width = self.hidden_layers("head_fcnet", width)
        return nn.Sequential(*layers, nn.Linear(width, outputs))


def initialize_orthogonally(layers: nn.Module, gain: float = math.sqrt(2)) -> None:
    """It leaves a user's network as the user made it."""
    if isinstance(layers, nn.Linear | nn.Conv2d):
        nn.init.orthogonal_(layers.weight, gain)
        nn.init.zeros_(layers.bias)
    elif not isinstance(layers, _UsersNetwork):
        for child in layers.children():
            initialize_orthogonally(child, gain)


def _activation(name: str | None) -> list[nn.Module]:
    return [] if name in (None, "linear") else [_ACTIVATIONS[str(name)]()]


def _shaped(part: Part, features: torch.Tensor) -> torch.Tensor:
    own = features[:, part.features]
    return own.reshape(own.shape[0], *part.space.shape) if part.is_box else own


class _UsersNetwork(nn.Module):  # type: ignore[misc]
    def __init__(self, layout: Layout, model: Mapping[str, Any], network: Any) -> None:
        super().__init__()
        self._layout = layout
        self.network = copy.deepcopy(network) if isinstance(network, nn.Module) else network(layout.space, dict(model))
        if not isinstance(self.network, nn.Module):
            raise TypeError(f"The network {network!r} must make a torch.nn.Module, not {self.network!r}.")

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return self.network(self._layout.nest(lambda part: _shaped(part, features)))


class _Convolutions(nn.Module):  # type: ignore[misc]
    """Gives each image a network of its own, and passes the other features on."""

    def __init__(self, layout: Layout, model: Mapping[str, Any]) -> None:
        super().__init__()
        self._images = [part for part in layout.parts if part.is_image]
        self._others = [part.features for part in layout.parts if not part.is_image]
        self.networks = nn.ModuleList(_convolutions(part.space.shape, model) for part in self._images)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        pairs = zip(self._images, self.networks, strict=True)
        seen = [network(_channels_first(_shaped(part, features))) for part, network in pairs]
        return torch.cat([*seen, *(features[:, columns] for columns in self._others)], 1)


def _convolutions(shape: Sequence[int], model: Mapping[str, Any]) -> nn.Sequential:
    channels, *sides = _channels_first(torch.empty(1, *shape)).shape[1:]
    layers: list[nn.Module] = []
    for count, kernel, stride in model["conv_filters"] or (
        _LARGE_FILTERS if min(sides) >= _LARGE_SIDE else _SMALL_FILTERS
    ):
        sizes = tuple(kernel) if isinstance(kernel, Sequence) else (kernel, kernel)
        padding = tuple((size - 1) // 2 for size in sizes)
        layers += [nn.Conv2d(channels, count, sizes, stride, padding), *_activation(model["conv_activation"])]
        channels = count
    return nn.Sequential(*layers, nn.Flatten())


def _channels_first(images: torch.Tensor) -> torch.Tensor:
    if images.ndim == 3:
        return images.unsqueeze(1)
    if images.ndim == 5:  # a stack of frames in colour
        return images.movedim(-1, 2).flatten(1, 2)
    return images.movedim(-1, 1) if images.shape[-1] <= images.shape[1] else images
