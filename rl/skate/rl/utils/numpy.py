"""For turning a policy's outputs into actions."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

__all__ = ["convert_to_numpy", "softmax"]


def convert_to_numpy(x: Any) -> Any:
    """Turn each tensor in dicts, lists and tuples into an array."""
    if isinstance(x, Mapping):
        return {key: convert_to_numpy(value) for key, value in x.items()}
    if type(x) in (list, tuple):
        return type(x)(map(convert_to_numpy, x))
    return x.detach().cpu().numpy() if hasattr(x, "detach") else x


def softmax(x: Any, axis: int = -1) -> np.ndarray:
    weights = np.exp(np.asarray(x, float) - np.max(x, axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)
