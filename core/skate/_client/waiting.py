"""Hands values that arrive from the node to the threads and callbacks that wait for them."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from skate._refs import ObjectRef
from skate._wire.messages import Failure

Ref = ObjectRef[Any]


class _Waiter:
    __slots__ = ("gate", "missing", "spare", "stops_at_failure")

    def __init__(self, missing: set[Ref], spare: int, stops_at_failure: bool) -> None:
        self.missing, self.spare, self.stops_at_failure = missing, spare, stops_at_failure
        self.gate = threading.Lock()
        self.gate.acquire()


class Waiting:
    """A ref's `_state` is its payload, once that has arrived."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._waiters: set[_Waiter] = set()
        self._callbacks: dict[Ref, dict[object, Callable[[], object]]] = {}

    def announce(self, refs: list[Ref]) -> None:
        """These refs have been given their payloads."""
        with self._lock:
            for waiter in list(self._waiters):
                arrived = waiter.missing.intersection(refs)
                waiter.missing -= arrived
                if len(waiter.missing) <= waiter.spare or (waiter.stops_at_failure and _any_failed(arrived)):
                    self._waiters.discard(waiter)
                    waiter.gate.release()
            due = [self._callbacks.pop(ref) for ref in refs if ref in self._callbacks] if self._callbacks else ()
        for callbacks in due:
            for callback in list(callbacks.values()):
                callback()

    def wait(self, refs: list[Ref], spare: int, timeout: float | None, stops_at_failure: bool) -> None:
        """Return once all but `spare` of the refs are ready, or the time is up."""
        waiter = None
        try:
            with self._lock:
                missing = {ref for ref in refs if ref._state is None}
                if len(missing) <= spare or (stops_at_failure and len(missing) < len(refs) and _any_failed(refs)):
                    return
                waiter = _Waiter(missing, spare, stops_at_failure)
                self._waiters.add(waiter)
            waiter.gate.acquire(timeout=-1 if timeout is None else timeout)
        finally:
            self._waiters.discard(waiter)

    def call_when_ready(self, ref: Ref, callback: Callable[[], object]) -> Callable[[], bool]:
        """The function that is returned withdraws the callback, and says whether it was in time."""
        key = object()

        def withdraw() -> bool:
            with self._lock:
                callbacks = self._callbacks.get(ref, {})
                was_waiting = callbacks.pop(key, None) is not None
                if not callbacks:
                    self._callbacks.pop(ref, None)
                return was_waiting

        with self._lock:
            if ref._state is None:
                self._callbacks.setdefault(ref, {})[key] = callback
                return withdraw
        callback()
        return withdraw


def _any_failed(refs: set[Ref] | list[Ref]) -> bool:
    return Failure in {type(ref._state) for ref in refs}
