"""Gives Ray each of the user's functions and classes once. Ray keeps what it is given until the program ends."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import ray

from skate._definitions import Code, Interface
from skate._options import Options
from skate._ray import shells, shipping
from skate._ray.values import Packed, Values


class _Definition:
    """One pickled function or class, and Ray's version of it for each set of options that Ray fixes at definition."""

    def __init__(self, owner: Definitions, name: str, packed: Packed) -> None:
        self.owner, self.name, self.packed = owner, name, packed
        self.variants: dict[object, Any] = {}

    def variant(self, key: object, make: Callable[[], Any]) -> Any:
        if key not in self.variants:
            self.variants[key] = make()
        return self.variants[key]


class Definitions:
    def __init__(self, values: Values, archive: str) -> None:
        self._values, self._load = values, shipping.loader(archive)
        self._is_driver = ray.get_runtime_context().worker.mode != ray.WORKER_MODE
        # A remote function that arrives in each call's arguments is a new object every time, with the same pickle.
        self._shared = functools.lru_cache(maxsize=256)(functools.partial(_Definition, self))

    def function(self, code: Code, streams: bool, max_calls: int) -> Any:
        found = self._define(code)
        return found.variant(
            (streams, max_calls),
            lambda: ray.remote(max_calls=max_calls)(shells.task_shell(self._load, found.name, found.packed, streams)),
        )

    def actor_class(self, code: Code, options: Options, interface: Interface) -> Any:
        found, pickled = self._define(code), interface.dumps()
        groups = {name: int(size) for name, size in options.concurrency_groups.items()}

        def make() -> Any:
            shell = shells.actor_shell(self._load, found.name, found.packed, pickled, interface.is_async)
            return ray.remote(concurrency_groups=groups)(shell) if groups else ray.remote(shell)

        return found.variant((pickled, *groups.items()), make)

    def _define(self, code: Code) -> _Definition:
        found = code.cache
        if not isinstance(found, _Definition) or found.owner is not self:
            packed = self._values.pack(code.target, code.name, code.name)
            found = self._shared(code.name, packed) if type(packed) is bytes else _Definition(self, code.name, packed)
            code.remember(found, is_watched=self._is_driver)
        return found
