"""Hands values that arrive from the node to the threads and callbacks that wait for them.

There is no lock here, because a `__del__` can run at any point and may itself wait. Instead a waiter registers first
and looks at its refs second, while the reader sets their state first and looks for waiters second.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Collection
from threading import Lock
from typing import Any
from weakref import WeakKeyDictionary

from skate._refs import ObjectRef
from skate._wire.messages import Failure, Wait

Ref = ObjectRef[Any]

_NAMED = 8


class _Waiter:
    __slots__ = ("gate", "missing", "spare", "stops_at_failure", "task", "timeout")

    def __init__(
        self, refs: list[Ref], spare: int, timeout: float | None, stops_at_failure: bool, task: bytes | None
    ) -> None:
        self.timeout, self.task = timeout, task
        self.missing, self.spare, self.stops_at_failure = set(refs), spare, stops_at_failure
        self.gate = Lock()  # before Python 3.13, a `SimpleQueue` waits for ever if its timeout ends inside `get`
        self.gate.acquire()

    def note(self, arrived: Collection[Ref]) -> None:
        self.missing.difference_update(arrived)
        has_failed = self.stops_at_failure and Failure in {type(ref._state) for ref in arrived}
        if has_failed or len(self.missing) <= self.spare:
            try:  # noqa: SIM105 (`suppress` would add to every round trip)
                self.gate.release()
            except RuntimeError:  # it is open already
                pass


class Waiting:
    """A ref's `_state` is its payload, once that has arrived."""

    def __init__(self) -> None:
        self._waiters: set[_Waiter] = set()
        self._callbacks: WeakKeyDictionary[Ref, dict[Callable[[], object], tuple[Ref, bytes | None]]] = (
            WeakKeyDictionary()
        )
        """Whoever takes a callback out has it. Until then it keeps its ref."""

    def announce(self, refs: list[Ref]) -> None:
        """These refs have been given their payloads."""
        for waiter in self._waiters.copy():
            if arrived := waiter.missing.intersection(refs):
                waiter.note(arrived)
        for ref in refs if self._callbacks else ():
            if callbacks := self._callbacks.pop(ref, None):
                for callback in callbacks.copy():
                    if callbacks.pop(callback, None):
                        callback()

    def wait(
        self, refs: list[Ref], spare: int, timeout: float | None, stops_at_failure: bool, task: bytes | None
    ) -> None:
        """Return once all but `spare` of the refs are ready, or the time is up."""
        waiter = _Waiter(refs, spare, timeout, stops_at_failure, task)
        try:
            self._waiters.add(waiter)
            if arrived := [ref for ref in refs if ref._state is not None]:
                waiter.note(arrived)
            waiter.gate.acquire(timeout=-1 if timeout is None else timeout)
        finally:
            self._waiters.discard(waiter)

    def call_when_ready(self, ref: Ref, callback: Callable[[], object], task: bytes | None) -> Callable[[], bool]:
        """The function that is returned withdraws the callback, and says whether it was in time."""
        callbacks = self._callbacks.setdefault(ref, {}) if ref._state is None else {}
        callbacks[callback] = ref, task

        def withdraw() -> bool:
            return callbacks.pop(callback, None) is not None

        if ref._state is not None and withdraw():
            callback()
        return withdraw

    def waits(self) -> list[Wait]:
        """Other threads change all this meanwhile, so each part is copied in one step."""
        waits = []
        for waiter in self._waiters.copy():
            if ids := [ref._id for ref in waiter.missing.copy() if ref._state is None]:
                is_patient = waiter.timeout is None
                waits.append(Wait(waiter.task, heapq.nsmallest(_NAMED, ids), len(ids), not waiter.spare, is_patient))
        awaited: dict[bytes | None, list[bytes]] = {}
        for weak in self._callbacks.keyrefs():
            if (ref := weak()) is not None:
                for _, task in self._callbacks.get(ref, {}).copy().values():
                    awaited.setdefault(task, []).append(ref._id)
        return waits + [Wait(task, ids[:_NAMED], len(ids), False, False) for task, ids in awaited.items()]
