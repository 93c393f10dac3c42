"""Reported metrics as plain values, as flat tables and as JSON."""

from __future__ import annotations

import json
import math
import numbers
import re
import reprlib
from collections.abc import Mapping
from decimal import Decimal
from typing import Any


class ScoreError(ValueError):
    """A report holds something other than a number under a name that is compared."""


def plain(value: Any, *, in_list: bool = False) -> Any:
    """Turn mappings into dicts, and tensors or arrays of one number into that number. Other tensors go to the CPU.

    An array in a list keeps its shape, because its neighbours may be longer.
    """
    if type(value) in (float, int, str, bool):
        return value
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(plain(item, in_list=True) for item in value)
    if _has_one_element(value):
        item = value.item()
        if not value.shape or (isinstance(item, numbers.Real) and not in_list):
            return item
    return value.detach().cpu() if hasattr(value, "detach") and hasattr(value, "cpu") else value


def _has_one_element(value: Any) -> bool:
    return hasattr(value, "item") and isinstance(shape := getattr(value, "shape", None), tuple) and set(shape) <= {1}


def number(value: Any) -> float | None:
    """The value as a float, which may be NaN, or None if it is not one number."""
    if type(value) is float:
        return value
    if isinstance(value, numbers.Real | Decimal):
        try:
            return float(value)
        except OverflowError:
            return -math.inf if value < 0 else math.inf
    if isinstance(value, list | tuple) and len(value) == 1:  # which is how JSON holds an array of one element
        return number(value[0])
    return number(item) if _has_one_element(value) and isinstance(item := value.item(), numbers.Real) else None


def flatten(metrics: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Address nested metrics as `a/b`."""
    flat: dict[str, Any] = {}
    for key, value in metrics.items():
        if isinstance(value, Mapping) and value:
            flat.update(flatten(value, f"{prefix}{key}/"))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def lookup(metrics: Mapping[str, Any], name: str) -> Any:
    """The metric `name`, which is `a/b` for a nested one, or None if it is missing."""
    return metrics[name] if name in metrics else flatten(metrics).get(name)


def score(metrics: Mapping[str, Any], name: str) -> float | None:
    """The metric `name`, or None if it is missing, NaN or not a number."""
    value = number(lookup(metrics, name))
    return None if value is None or math.isnan(value) else value


def check_score(metrics: Mapping[str, Any], name: str, option: str) -> None:
    """Raise `ScoreError` unless the metric that `option` names is one number, or has not been measured this time."""
    if (value := lookup(metrics, name)) is not None and number(value) is None:
        remedy = "Report one number, such as float(value) or value.mean()."
        if isinstance(value, Mapping) and value:
            remedy = f"Name one number in it, such as {next(iter(flatten(value, f'{name}/')))!r}."
        raise ScoreError(f"{option} names {name!r}, but report() gave {reprlib.repr(value)} for it. {remedy}")


def variant(metrics: Mapping[str, Any], name: str) -> str | None:
    """A metric that may have been meant by `name`, if that is missing. It may also be another, as `train/loss` is."""
    if name in (reported := flatten(metrics)):
        return None
    for other in reported:
        if _letters(other) == _letters(name) or other.startswith(f"{name}/") or other.endswith(f"/{name}"):
            return other
    return None


def _letters(name: str) -> str:
    return re.sub(r"[\s_./-]", "", name).casefold()


def to_json(value: Any, indent: int | None = None) -> str:
    """JSON for any value. Arrays become lists, and what JSON cannot hold becomes its `repr`."""
    try:
        return json.dumps(value, default=_encode, indent=indent)
    except TypeError:
        return json.dumps(_with_text_keys(value), default=_encode, indent=indent)


def _encode(value: Any) -> Any:
    if isinstance(value, Mapping):
        return _with_text_keys(value)
    if isinstance(value, numbers.Real | Decimal) and not isinstance(value, numbers.Integral):
        return float(value)
    return value.tolist() if hasattr(value, "tolist") and not isinstance(value, type) else repr(value)


def _with_text_keys(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _with_text_keys(item) for key, item in value.items()}
    return [_with_text_keys(item) for item in value] if isinstance(value, list | tuple) else value


def parse_lines(data: bytes) -> list[dict[str, Any]]:
    """Read JSON Lines, without a last line that a crash cut short."""
    lines, rows = data.split(b"\n"), []
    for position, line in enumerate(lines, 1):
        try:
            rows += [json.loads(line)] if line.strip() else []
        except ValueError:
            if position < len(lines):
                raise ValueError(f"Line {position} is not JSON in UTF-8.") from None
    return rows
