"""The three forms of an observation.

An environment gives a value of its space. It is *packed* into one row of numbers to be sent and stored: an image
stays bytes, and a discrete value stays one number. Networks take *features*: a row of floats in which discrete values
are one-hot, and pixels run from 0 to 1.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from skate.rl._spaces import choices


@dataclass(frozen=True)
class Part:
    """A space that holds no others."""

    path: tuple[Any, ...]
    space: spaces.Space
    packed: slice
    features: slice

    @property
    def is_box(self) -> bool:
        return isinstance(self.space, spaces.Box)

    @property
    def is_pixels(self) -> bool:
        return self.is_box and bool(self.space.dtype == np.uint8 and self.space.high.max(initial=0) == 255)

    @property
    def is_image(self) -> bool:
        dimensions = len(self.space.shape)
        return self.is_box and (dimensions == 3 or (self.is_pixels and dimensions in (2, 4)))

    @property
    def name(self) -> str:
        return "observation" + "".join(f"[{key!r}]" for key in self.path)

    def within(self, observation: Any) -> Any:
        try:
            for key in self.path:
                observation = observation[key]
        except (LookupError, TypeError):
            raise ValueError(f"{self.name} is missing") from None
        return observation


class Layout:
    """Where each part of an observation lies in a packed row, and in a row of features."""

    def __init__(self, space: spaces.Space) -> None:
        self.space = space
        self.parts: list[Part] = []
        self.width = self.feature_count = 0
        for path, leaf in _leaves(space, ()):
            size = math.prod(leaf.shape)
            count = size if isinstance(leaf, spaces.Box) else sum(choices(leaf)[1])
            packed, features = (
                slice(self.width, self.width + size),
                slice(self.feature_count, self.feature_count + count),
            )
            self.parts.append(Part(path, leaf, packed, features))
            self.width, self.feature_count = packed.stop, features.stop
        if not self.width:
            raise ValueError(f"The observation space {space} is empty, so there is nothing to learn from.")
        self.dtype = np.dtype(np.uint8 if all(part.is_pixels for part in self.parts) else np.float32)
        self._discrete = [(part, *map(np.array, choices(part.space))) for part in self.parts if not part.is_box]
        is_plain = isinstance(space, spaces.Box) and len(space.shape) == 1 and self.dtype.kind == "f"
        self._plain_shape = space.shape if is_plain else None

    def pack(self, observation: Any, row: np.ndarray) -> None:
        """Write into `row`, or raise a ValueError about the observation's form. `check` looks at the numbers."""
        if type(observation) is np.ndarray and observation.shape == self._plain_shape:
            row[:] = observation
            return
        for part in self.parts:
            value = np.asarray(part.within(observation))
            if value.dtype.kind not in "biuf":
                raise ValueError(f"{part.name} must hold numbers")
            if value.shape != part.space.shape:
                raise ValueError(f"{part.name} has the shape {value.shape}, but its space has {part.space.shape}")
            if (
                row.itemsize == 1
                and value.dtype != np.uint8
                and not ((value >= 0) & (value <= 255) & (value % 1 == 0)).all()
            ):
                raise ValueError(
                    f"{part.name} holds {value.dtype} values that its space of uint8 cannot. Declare a Box of that type"
                )
            row[part.packed] = value.ravel()

    def check(self, rows: np.ndarray) -> tuple[int, str] | None:
        """The first packed row that no network could take, and why."""
        if self.dtype.kind == "f" and not np.isfinite(rows).all():
            row, column = np.argwhere(~np.isfinite(rows))[0]
            part = next(part for part in self.parts if column < part.packed.stop)
            return int(row), f"{part.name} holds {rows[row, column]}"
        for part, starts, counts in self._discrete:
            values = rows[:, part.packed] - starts
            if (outside := (values < 0) | (values >= counts) | (values % 1 != 0)).any():
                return int(np.argwhere(outside)[0, 0]), f"{part.name} is not in its space, {part.space}"
        return None

    def pack_batch(self, batch: Any) -> torch.Tensor:
        """Pack a batch that has the space's own form, or is flat and one-hot already."""
        is_array = isinstance(batch, torch.Tensor | np.ndarray)
        if is_array and tuple(batch.shape[1:]) == (self.feature_count,) != self.space.shape:
            flat = torch.as_tensor(batch)
            return torch.cat([_from_flat(part, flat[:, part.features]).float() for part in self.parts], 1)
        pieces = []
        for part in self.parts:
            piece = torch.as_tensor(part.within(batch))
            if piece.ndim == 0 or tuple(piece.shape[1:]) != part.space.shape:
                raise ValueError(
                    f"A batch of {part.name} must have the shape (N, *{part.space.shape}), not {tuple(piece.shape)}. "
                    "For a single observation, use compute_single_action()."
                )
            pieces.append(piece.reshape(piece.shape[0], part.packed.stop - part.packed.start).float())
        return torch.cat(pieces, 1)

    def nest(self, value_of: Callable[[Part], Any]) -> Any:
        """A value for each part, in dicts and tuples as the space has them."""
        parts = iter(self.parts)

        def build(space: spaces.Space) -> Any:
            if isinstance(space, spaces.Dict):
                return {key: build(each) for key, each in space.spaces.items()}
            return tuple(map(build, space.spaces)) if isinstance(space, spaces.Tuple) else value_of(next(parts))

        return build(self.space)


def _leaves(space: spaces.Space, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], spaces.Space]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, each in space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces):
            yield from _leaves(each, (*path, key))
    else:
        yield path, space


def _from_flat(part: Part, flat: torch.Tensor) -> torch.Tensor:
    if part.is_box:
        return flat
    starts, counts = choices(part.space)
    return torch.stack([start + hot.argmax(1) for start, hot in zip(starts, flat.split(counts, 1), strict=True)], 1)


class Normalizer(nn.Module):  # type: ignore[misc]
    """Standardises some columns by the mean and variance of all the rows that it has been shown."""

    _LIMIT = 10.0

    def __init__(self, columns: list[int]) -> None:
        super().__init__()
        self.register_buffer("columns", torch.tensor(columns), persistent=False)
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(len(columns), dtype=torch.float64))
        self.register_buffer("variance", torch.ones(len(columns), dtype=torch.float64))

    def observe(self, rows: torch.Tensor) -> None:
        """Merge in these rows' moments, by the pairwise formula of Chan, Golub and LeVeque."""
        values = rows.to(self.mean.device)[:, self.columns].double()
        self.count += len(values)
        share, shift = len(values) / self.count, values.mean(0) - self.mean
        self.mean += share * shift
        self.variance.lerp_(values.var(0, correction=0), share).add_(share * (1 - share) * shift**2)

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        scores = (rows.index_select(1, self.columns) - self.mean) * (self.variance + 1e-8).rsqrt()
        return rows.index_copy(1, self.columns, scores.clamp(-self._LIMIT, self._LIMIT).float())


class Features(nn.Module):  # type: ignore[misc]
    """Turns packed rows into features. It has nothing that gradients change."""

    def __init__(self, layout: Layout, normalizes: bool) -> None:
        super().__init__()
        measured = [part for part in layout.parts if normalizes and part.is_box and not part.is_pixels]
        columns = [column for part in measured for column in range(part.packed.start, part.packed.stop)]
        self.normalizer = Normalizer(columns) if columns else None
        self._parts = [
            (part.packed, part.is_pixels, None if part.is_box else choices(part.space)) for part in layout.parts
        ]
        self._is_plain = all(part.is_box and not part.is_pixels for part in layout.parts)

    @property
    def changes_nothing(self) -> bool:
        return bool(self._is_plain) and self.normalizer is None

    def forward(self, packed: torch.Tensor) -> torch.Tensor:
        rows = packed.float()
        if self.normalizer is not None:
            rows = self.normalizer(rows)
        if self._is_plain:
            return rows
        pieces = []
        for columns, is_pixels, discrete in self._parts:
            piece = rows[:, columns]
            if discrete is None:
                pieces.append(piece / 255 if is_pixels else piece)
                continue
            for column, (start, count) in enumerate(zip(*discrete, strict=True)):
                pieces.append(nn.functional.one_hot(piece[:, column].long() - start, count).float())
        return torch.cat(pieces, 1)
