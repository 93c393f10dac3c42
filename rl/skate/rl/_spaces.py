"""Gymnasium's spaces as JSON, and back."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces


def describe(space: Any) -> dict[str, Any]:
    """It goes by the names of classes, so it reads the spaces of the older `gym` package too."""
    kinds = {cls.__name__ for cls in type(space).__mro__}
    if "Box" in kinds:
        bounds = {"low": _bound(space.low), "high": _bound(space.high)}
        return {"kind": "Box", "shape": list(map(int, space.shape)), "dtype": str(space.dtype), **bounds}
    if "Discrete" in kinds:
        return {"kind": "Discrete", "n": int(space.n), "start": int(getattr(space, "start", 0))}
    if "MultiDiscrete" in kinds:
        start = getattr(space, "start", np.zeros_like(space.nvec))
        return {"kind": "MultiDiscrete", "nvec": space.nvec.tolist(), "start": start.tolist()}
    if "MultiBinary" in kinds:
        return {"kind": "MultiBinary", "n": np.asarray(space.n).tolist()}
    if "Dict" in kinds:
        return {"kind": "Dict", "items": [[key, describe(each)] for key, each in space.spaces.items()]}
    if "Tuple" in kinds:
        return {"kind": "Tuple", "items": list(map(describe, space.spaces))}
    raise ValueError(
        f"Skate does not support the space {space!r}. Use Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple."
    )


def rebuild(description: dict[str, Any]) -> spaces.Space:
    fields = dict(description)
    match fields.pop("kind"):
        case "Box":
            low, high = (np.full(fields["shape"], fields[side], fields["dtype"]) for side in ("low", "high"))
            return spaces.Box(low, high, tuple(fields["shape"]), np.dtype(fields["dtype"]))
        case "Discrete":
            return spaces.Discrete(**fields)
        case "MultiDiscrete":
            return spaces.MultiDiscrete(**fields)
        case "MultiBinary":
            return spaces.MultiBinary(**fields)
        case "Dict":
            return spaces.Dict([(key, rebuild(each)) for key, each in fields["items"]])
        case _:
            return spaces.Tuple(list(map(rebuild, fields["items"])))


def is_alike(first: Any, second: Any) -> bool:
    """Whether one policy fits both of these descriptions, or lists of them. A Box's bounds may differ."""
    if isinstance(first, dict) and isinstance(second, dict):
        return all(is_alike(first[key], second.get(key)) for key in first.keys() - {"low", "high"})
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(is_alike, first, second))
    return bool(first == second)


def refuse_action_mask(observations: dict[str, Any], actions: dict[str, Any]) -> None:
    """It would pass for one more feature, and the policy would take the actions that it forbids."""
    if observations["kind"] == "Dict" and actions["kind"] != "Box" and "action_mask" in dict(observations["items"]):
        raise NotImplementedError(
            'Skate does not support action masks, so the policy would not obey the observation\'s "action_mask". If '
            "the environment copes with forbidden actions, give that key another name, and it is an ordinary feature."
        )


def choices(space: spaces.Space) -> tuple[list[int], list[int]]:
    """For each entry of a space that is not a Box: its lowest value, and how many values it has."""
    if isinstance(space, spaces.MultiBinary):
        count = int(np.prod(space.shape))
        return [0] * count, [2] * count
    counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return np.ravel(space.start).tolist(), np.ravel(counts).tolist()


def _bound(values: np.ndarray) -> Any:
    """One number where all are equal, as they are for an image."""
    distinct = np.unique(values)
    return (distinct[0] if len(distinct) == 1 else values).tolist()
