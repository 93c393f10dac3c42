"""Calls a config's callbacks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from inspect import signature
from typing import Any

from skate._common.checks import listed
from skate.rl.callbacks import RLlibCallback

HOOKS = [name for name in vars(RLlibCallback) if name.startswith("on_")]


def check_hook_names(names: Iterable[str]) -> None:
    for name in names:
        if name not in HOOKS:
            raise ValueError(f"Skate does not support the callback {name}. It has {', '.join(HOOKS)}.")


class Hooks:
    def __init__(self, classes: Any, functions: Mapping[str, Any]) -> None:
        self._hooks: dict[str, list[tuple[Callable[..., Any], set[str] | None]]] = {}
        for callback in [make() for make in listed(classes)]:
            names = [name for name in dir(callback) if name.startswith("on_") and callable(getattr(callback, name))]
            check_hook_names(names)
            for name in names:
                if getattr(type(callback), name, None) is not getattr(RLlibCallback, name):
                    self._add(name, getattr(callback, name))
        for name, given in functions.items():
            for function in listed(given):
                self._add(name, function)

    @property
    def follow_episodes(self) -> bool:
        return any(name.startswith("on_episode_") for name in self._hooks)

    def call(self, name: str, **arguments: Any) -> None:
        for hook, wanted in self._hooks.get(name, ()):
            hook(**{key: value for key, value in arguments.items() if wanted is None or key in wanted})

    def _add(self, name: str, hook: Callable[..., Any]) -> None:
        parameters = signature(hook).parameters
        takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        self._hooks.setdefault(name, []).append((hook, None if takes_all else set(parameters)))
