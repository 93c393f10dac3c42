"""Trainables and environments by name."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle

from skate._common.checks import check_type
from skate.tune.error import TuneError

__all__ = ["get_env_creator", "get_trainable_cls", "register_env", "register_trainable"]

_ENTRY_POINTS = "skate.trainables"

_trainables: dict[str, Any] = {}
_environments: dict[str, bytes] = {}
"""Every trial is given these. They stay pickled, so that it imports only what it uses."""


def register_trainable(name: str, trainable: Any) -> None:
    """Let `name` stand for a function or a `Trainable` class. Packages do so in the entry points `skate.trainables`."""
    _check(name, trainable)
    _trainables[name] = trainable


def get_trainable_cls(trainable_name: str) -> Any:
    from importlib.metadata import entry_points

    if trainable_name in _trainables:
        return _trainables[trainable_name]
    installed = entry_points(group=_ENTRY_POINTS)
    if trainable_name not in installed.names:
        raise TuneError(
            f"No trainable is named {trainable_name!r}. The known ones are {sorted({*_trainables, *installed.names})}. "
            "Pass the function or class itself, or call register_trainable() first."
        )
    return installed[trainable_name].load()


def register_env(name: str, env_creator: Callable[[Any], Any]) -> None:
    """Let `name` stand for a function that makes an environment from its config, here and in later trials."""
    _check(name, env_creator)
    _environments[name] = cloudpickle.dumps(env_creator)


def get_env_creator(name: str) -> Callable[[Any], Any] | None:
    creator: Callable[[Any], Any] | None = pickle.loads(_environments[name]) if name in _environments else None
    return creator


def _check(name: str, value: Any) -> None:
    check_type("name", name, str, "a string")
    if not callable(value):
        raise TypeError(f"Only a function or a class can be registered as {name!r}, not {value!r}.")
