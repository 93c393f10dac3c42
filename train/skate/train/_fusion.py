"""Merges models that were trained apart."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import skate
from skate._common.checks import check_amount, check_type
from skate._common.packages import require
from skate.train._rank import rank_session

HAS_FUSED = "has fused"
"""In the state of a rank that has merged models, which shows that the ranks' weights are meant to differ."""


def average_weights(models: Iterable[Any], weights: Sequence[float] | None = None) -> dict[str, Any]:
    """Return the mean of several models' parameters and buffers, as a state dict.

    Each model is a torch module, a dict of tensors or NumPy arrays, or a ref to either. `weights` says how much each
    counts, such as the number of its samples. A counter, like batch norm's, is the first model's. Any other tensor of
    whole numbers must be the same in all, or `ValueError` is raised.
    """
    if session := rank_session():
        session.state[HAS_FUSED] = True
    if isinstance(models, Mapping) or not (models := list(models)):
        raise ValueError("average_weights() needs a list of at least one model or state dict.")
    shares = _shares([1.0] * len(models) if weights is None else list(weights), len(models))
    first = _state(models[0])
    totals: dict[str, Any] = {name: 0 for name, value in first.items() if _is_inexact(value)}
    for position, (model, share) in enumerate(zip(models, shares, strict=True)):
        state = _state(model) if position else first  # one at a time, so that they need not all fit in memory
        _check_alike(first, state, position)
        for name in totals if share else ():
            totals[name] += _widen(state[name]) * share
    return {name: _like(value, totals.get(name, value)) for name, value in first.items()}


def _shares(weights: list[float], count: int) -> list[float]:
    if len(weights) != count:
        raise ValueError(f"There are {count} models but {len(weights)} weights.")
    for weight in weights:
        check_amount("A model's weight", weight)
    if not (total := sum(weights)):
        raise ValueError("At least one weight must be above 0.")
    return [float(weight / total) for weight in weights]


def _state(model: Any) -> Mapping[str, Any]:
    model = skate.get(model) if isinstance(model, skate.ObjectRef) else model
    state: Mapping[str, Any] = model.state_dict() if hasattr(model, "state_dict") else model
    check_type("A model", state, Mapping, "a torch module or a state dict")
    if nested := [name for name, value in state.items() if isinstance(value, Mapping) and "_extra_state" not in name]:
        raise ValueError(f"{nested[0]!r} holds a dict, not a tensor. Pass the model's own state dict.")
    return state


def _check_alike(first: Mapping[str, Any], state: Mapping[str, Any], position: int) -> None:
    if odd := sorted(set(first) ^ set(state)):
        raise ValueError(f"Models 0 and {position} differ in structure: only one of them has {odd[:5]}.")
    for name, value in first.items():
        expected, found = (tuple(getattr(each, "shape", ())) for each in (value, state[name]))
        if found != expected:
            raise ValueError(f"{name!r} has the shape {expected} in model 0, but {found} in model {position}.")
        if math.prod(found) > 1 and not _is_inexact(value) and value.tolist() != state[name].tolist():
            raise ValueError(
                f"{name!r} holds {value.dtype}, which cannot be averaged, and differs between models 0 and {position}. "
                "Convert it to floats, or leave it out of the state dicts."
            )


def _is_tensor(value: Any) -> bool:
    return hasattr(value, "is_floating_point")


def _is_inexact(value: Any) -> bool:
    if _is_tensor(value):
        return bool(value.is_floating_point() or value.is_complex())
    return isinstance(value, float) or getattr(getattr(value, "dtype", None), "kind", "") in ("f", "c")


def _widen(value: Any) -> Any:
    """Sums of half-precision values would overflow, or lose the small ones."""
    if _is_tensor(value):
        torch = require("torch", "train")
        return value.detach().to("cpu", torch.promote_types(value.dtype, torch.float64))
    return value.astype(complex if value.dtype.kind == "c" else float) if hasattr(value, "astype") else value


def _like(original: Any, value: Any) -> Any:
    if _is_tensor(original):
        return value.detach().to(original.device, original.dtype, copy=True)
    return value.astype(original.dtype) if hasattr(original, "astype") else value
