"""Reported metrics as plain values, as flat tables and as JSON."""

from __future__ import annotations

import json
import math
import numbers
from collections.abc import Mapping
from typing import Any


def plain(value: Any) -> Any:
    """Turn NumPy scalars, and tensors of no dimensions, into Python's numbers, and move other tensors to the CPU."""
    if type(value) in (float, int, str, bool):
        return value
    if type(value) is dict:
        return {key: plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    if getattr(value, "ndim", None) == 0 and hasattr(value, "item"):
        return value.item()
    return value.detach().cpu() if hasattr(value, "detach") and hasattr(value, "cpu") else value


def flatten(metrics: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Address nested metrics as `a/b`."""
    flat: dict[str, Any] = {}
    for key, value in metrics.items():
        if isinstance(value, Mapping) and value:
            flat.update(flatten(value, f"{prefix}{key}/"))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def score(metrics: Mapping[str, Any], name: str) -> float | None:
    """The metric `name`, or None if it is missing, NaN or not a number."""
    value = metrics[name] if name in metrics else flatten(metrics).get(name)
    return float(value) if isinstance(value, numbers.Real) and not math.isnan(value) else None


def to_json(value: Any, indent: int | None = None) -> str:
    """JSON for any value. Arrays become lists, and what JSON cannot hold becomes its `repr`."""
    try:
        return json.dumps(value, default=_encode, indent=indent)
    except TypeError:
        return json.dumps(_with_text_keys(value), default=_encode, indent=indent)


def _encode(value: Any) -> Any:
    if isinstance(value, Mapping):
        return _with_text_keys(value)
    return value.tolist() if hasattr(value, "tolist") and not isinstance(value, type) else repr(value)


def _with_text_keys(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _with_text_keys(item) for key, item in value.items()}
    return [_with_text_keys(item) for item in value] if isinstance(value, list | tuple) else value


def parse_lines(data: bytes) -> list[dict[str, Any]]:
    """Read JSON Lines, without a last line that a crash cut short."""
    lines, rows = data.split(b"\n"), []
    for number, line in enumerate(lines, 1):
        try:
            rows += [json.loads(line)] if line.strip() else []
        except ValueError:
            if number < len(lines):
                raise ValueError(f"Line {number} is not JSON in UTF-8.") from None
    return rows
