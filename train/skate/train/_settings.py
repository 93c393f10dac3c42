"""Describes a run's settings in JSON that is the same each time the program runs, which a pickle is not."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import hashlib
import json
import os
import re
from collections.abc import Mapping, Set
from types import SimpleNamespace
from typing import Any

import skate
from skate._common.packages import require
from skate.train._checkpoint import Checkpoint
from skate.train._metrics import flatten

_LONGEST_TEXT = 500
_DEEPEST = 12
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def describe(value: Any, depth: int = 0) -> Any:
    inner = functools.partial(describe, depth=depth + 1)
    if isinstance(value, os.PathLike) and not isinstance(value, Checkpoint):
        value = os.fspath(value)
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, str):
        return _shorten(str(value))
    if depth > _DEEPEST or isinstance(value, skate.ObjectRef | skate.actor.ActorHandle):
        return f"<{type(value).__name__}>"
    if isinstance(value, Mapping):
        return {str(key): inner(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [inner(item) for item in value]
        return items if len(items) <= 100 else _shorten(json.dumps(items))
    if isinstance(value, Set):
        return inner(sorted(json.dumps(inner(item)) for item in value))
    if isinstance(value, functools.partial):
        return inner([value.func, value.args, value.keywords])
    if hasattr(value, "__qualname__"):
        return f"<{value.__qualname__}>"
    if hasattr(value, "shape") and hasattr(value, "dtype") and hasattr(value, "tolist"):
        return inner(value.item()) if value.ndim == 0 else _describe_array(value)
    if hasattr(value, "columns") and hasattr(value, "to_numpy"):
        return inner([list(value.columns), value.to_numpy()])
    if (fields := _fields(value)) is not None:
        return {f"<{type(value).__name__}>": inner(fields)}
    return _shorten(_ADDRESS.sub("", repr(value)))


def _fields(value: Any) -> dict[str, Any] | None:
    """A record's `repr` would cut its arrays short, and list its sets in an order that differs between processes."""
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    has_own_repr = any("__repr__" in vars(kind) for kind in type(value).__mro__[:-1])
    if isinstance(value, argparse.Namespace | SimpleNamespace) or (hasattr(value, "__dict__") and not has_own_repr):
        return {name: item for name, item in vars(value).items() if not name.startswith("_")}
    return None


def is_verbatim(value: Any) -> bool:
    """Whether the value's description is the value itself."""
    if type(value) is dict:
        return all(type(key) is str and is_verbatim(item) for key, item in value.items())
    if type(value) is list:
        return isinstance(describe(value), list) and all(map(is_verbatim, value))
    return type(value) in (type(None), bool, int, float) or (type(value) is str and len(value) <= _LONGEST_TEXT)


def _describe_array(array: Any) -> str:
    """An array's `repr` leaves out most of it."""
    if hasattr(array, "is_floating_point"):
        contents = tensor_bytes(array).data
    elif (values := require("numpy", "train").asarray(array)).dtype.hasobject:
        contents = _ADDRESS.sub("", repr(values.tolist())).encode(errors="replace")
    else:
        contents = values.tobytes()
    return f"<{array.dtype} array {tuple(array.shape)} {_digest(contents)}>"


def tensor_bytes(tensor: Any) -> Any:
    """Its contents as a NumPy array of bytes, since NumPy lacks some of torch's types."""
    flat = tensor.detach().cpu().to_dense().contiguous().reshape(-1)
    return flat.view(require("torch", "train").uint8).numpy()


def _shorten(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else f"{text[:60]}... <{_digest(text.encode(errors='replace'))}>"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """A phrase for each setting that changed."""
    before, now = ({key: json.dumps(value, sort_keys=True) for key, value in flatten(s).items()} for s in (old, new))
    return [
        f"{key} was {before.get(key, 'absent')} and is now {now.get(key, 'absent')}"
        for key in sorted({*before, *now})
        if before.get(key) != now.get(key)
    ]
