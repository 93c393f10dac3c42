"""Callbacks for when a ref is ready. Ray's own cannot be withdrawn, so each ref gets one, which these share."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from skate._ray.values import Ref


class _Watch:
    def __init__(self, future: Future[Any]) -> None:
        self.future = future
        self.callbacks: dict[Callable[[], object], Ref] = {}
        """Whoever takes a callback out has it. Until then it keeps its ref."""

    def fire(self, _: object = None) -> None:
        for callback in self.callbacks.copy():
            if self.callbacks.pop(callback, None):
                callback()


class Waiting:
    def __init__(self) -> None:
        self._watches: WeakKeyDictionary[Ref, _Watch] = WeakKeyDictionary()
        self.abandoned: WeakSet[Ref] = WeakSet()
        """What was still awaited at shutdown."""

    def call_when_ready(self, ref: Ref, callback: Callable[[], object]) -> Callable[[], None]:
        if (watch := self._watches.get(ref)) is None:
            watch = self._watches[ref] = _Watch(ref._state.future())
            watch.future.add_done_callback(watch.fire)
        callbacks = watch.callbacks
        callbacks[callback] = ref
        if watch.future.done():
            watch.fire()

        def withdraw() -> None:
            callbacks.pop(callback, None)

        return withdraw

    def take(self, ref: Ref) -> Future[Any] | None:
        """What Ray has fetched for a callback. An event loop must not ask Ray for it again, since that may block."""
        if self._watches and (watch := self._watches.get(ref)) and watch.future.done():
            return watch.future
        return None

    def release_all(self) -> None:
        for ref, watch in list(self._watches.items()):
            if not watch.future.done():
                self.abandoned.add(ref)
            watch.fire()
        self._watches.clear()
