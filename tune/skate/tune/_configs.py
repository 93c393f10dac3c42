"""Configs as JSON for anyone to read, and as pickles that share the large values of `param_space`."""

from __future__ import annotations

import io
import numbers
import os
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import cloudpickle

from skate.train import Checkpoint
from skate.tune._edits import SIMPLE
from skate.tune.search._space import children
from skate.tune.search.sample import Categorical, Number

_LONGEST_REPR = 200


def described(value: Any) -> Any:
    """What JSON can hold of a config."""
    if type(value) in SIMPLE:
        return value
    if isinstance(value, Mapping):
        return {str(key): described(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(described, value))
    if isinstance(value, os.PathLike) and not isinstance(value, Checkpoint):
        return os.fsdecode(value)
    if getattr(value, "shape", None) == () and hasattr(value, "item") and isinstance(value.item(), numbers.Real | str):
        return value.item()
    return str(getattr(value, "__qualname__", None) or repr(value)[:_LONGEST_REPR])


def with_objects_of(similar: Any, stored: Any) -> Any:
    """A config as JSON has it, with the real values wherever a similar config has the same."""
    if type(stored) is dict and type(similar) is dict and described(similar) != stored:
        return {key: with_objects_of(similar.get(key), item) for key, item in stored.items()}
    return similar if described(similar) == stored else stored


def outline(space: Any) -> dict[str, Any]:
    """What must not change when an experiment is restored. Objects, such as data, go only by their types."""
    return {
        name: leaf if type(leaf) in SIMPLE else repr(leaf) if isinstance(leaf, Number | range) else type(leaf).__name__
        for name, leaf in _leaves(space, "")
    }


def objects_in(space: Any) -> dict[str, Any]:
    """The leaves of a space that may be large, or may live only as long as the cluster."""
    return {name: leaf for name, leaf in _leaves(space, "") if not isinstance(leaf, (*SIMPLE, Number, range))}


def _leaves(space: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(space, Categorical):
        yield from _leaves(space.categories, f"{name}/choice")
    elif isinstance(space, dict) or type(space) in (list, tuple):
        for key, child in children(space):
            yield from _leaves(child, f"{name}/{key}" if name else str(key))
    else:
        yield name, space


class Pickler:
    """Stores each of `objects` by its name, so that a restored experiment can be given new ones."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._objects = objects
        self._names = {id(value): name for name, value in objects.items()}

    def dumps(self, value: Any) -> bytes:
        if not self._names:
            return bytes(cloudpickle.dumps(value))
        _Writer(file := io.BytesIO(), self._names).dump(value)
        return file.getvalue()

    def loads(self, data: bytes) -> Any:
        return _Reader(io.BytesIO(data), self._objects).load()


class _Writer(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, names: Mapping[int, str]) -> None:
        super().__init__(file)
        self._names = names

    def persistent_id(self, value: Any) -> str | None:
        return self._names.get(id(value))


class _Reader(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, objects: Mapping[str, Any]) -> None:
        super().__init__(file)
        self._objects = objects

    def persistent_load(self, name: Any) -> Any:
        return self._objects[name]
