"""Moves the tensors of a batch to a device, whatever holds them."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

import torch


def to_device(item: Any, device: Any, non_blocking: bool) -> Any:
    """Containers are copied, since a dataset may give the same one again."""

    def move(part: Any) -> Any:
        return to_device(part, device, non_blocking)

    if torch.is_tensor(item):
        return item.to(device, non_blocking=non_blocking)
    # It knows best: a PackedSequence must keep its batch sizes on the CPU.
    if callable(getattr(type(item), "to", None)):
        moved = item.to(device)
        return item if moved is None else moved
    if isinstance(item, Mapping):
        return _like(item, {key: move(value) for key, value in item.items()})
    if isinstance(item, tuple) and hasattr(item, "_fields"):
        return type(item)(*map(move, item))
    if isinstance(item, list | tuple):
        return type(item)([move(part) for part in item])
    if isinstance(item, SimpleNamespace) or (dataclasses.is_dataclass(item) and not isinstance(item, type)):
        names = vars(item) if hasattr(item, "__dict__") else [field.name for field in dataclasses.fields(item)]  # type: ignore[arg-type]
        moved = copy.copy(item)
        for name in names:
            object.__setattr__(moved, name, move(getattr(item, name)))  # it may be frozen
        return moved
    return item


def _like(original: Mapping[Any, Any], values: dict[Any, Any]) -> Mapping[Any, Any]:
    if isinstance(original, MutableMapping):
        moved = copy.copy(original)
        for key, value in values.items():
            moved[key] = value
        return moved
    try:
        return type(original)(values)  # type: ignore[call-arg]
    except TypeError:  # it is not made from a dict
        return values
