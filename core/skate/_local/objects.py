"""Refs and what they resolve to. Any thread may use them, under the one lock that all of local mode shares."""

from __future__ import annotations

import functools
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from queue import Empty, Queue
from typing import Any

from skate._engine import Engine
from skate._refs import ObjectRef
from skate._wire import ids
from skate._wire.culprits import unpicklable
from skate._wire.pickling import Pickled
from skate.exceptions import ObjectLostError

Failure = Callable[[], BaseException]
"""Makes the error afresh for each `get`, so that tracebacks do not pile up on one instance."""

Outcome = Pickled | Failure


def failure(kind: type[BaseException], text: str, **fields: object) -> Failure:
    def make() -> BaseException:
        error = kind(text)
        vars(error).update(fields)
        return error

    return make


def snapshot(value: object, what: str, parts: Callable[[], dict[str, object]] | None = None) -> Pickled:
    """Copy `value` as a cluster would. An error blames one of its named `parts`."""
    try:
        pickled = Pickled(value)
    except Exception as error:
        raise unpicklable(what, parts() if parts else {"value": value}, error) from None
    # Both are still views of the caller's own memory.
    pickled.chunks[:] = map(bytes, pickled.chunks)
    pickled.buffers = [memoryview(bytes(buffer)) for buffer in pickled.buffers]
    return pickled


class _Slot:
    def __init__(self) -> None:
        self.outcome: Outcome | None = None
        self.actor: Any = None
        """Set on the ref that names an actor."""
        self.callbacks: dict[object, Callable[[], object]] = {}


class Objects:
    """A ref owns its value, so Python's own reference counts free it."""

    def __init__(self, engine: Engine) -> None:
        self.lock = threading.RLock()
        self.node = os.urandom(ids.NODE_BYTES)
        self.mint = ids.minter(ids.client_id(self.node, 0))
        self._engine = engine
        self._refs: weakref.WeakValueDictionary[bytes, ObjectRef[Any]] = weakref.WeakValueDictionary()

    def create(self, id: bytes | None = None, outcome: Outcome | None = None) -> ObjectRef[Any]:
        ref: ObjectRef[Any] = ObjectRef(id or self.mint(), self._engine)
        ref._state = _Slot()
        ref._state.outcome = outcome
        with self.lock:
            self._refs[ref._id] = ref
        return ref

    def find(self, id: bytes) -> ObjectRef[Any]:
        with self.lock:
            lost = failure(ObjectLostError, f"The object {id.hex()} was made before the last skate.init().")
            return self._refs.get(id) or self.create(id, lost)

    def resolve(self, ref: ObjectRef[Any], outcome: Outcome) -> None:
        """The first outcome stands."""
        with self.lock:
            slot: _Slot = ref._state
            if slot.outcome is None:
                slot.outcome = outcome
                callbacks, slot.callbacks = slot.callbacks, {}
                for callback in callbacks.values():
                    callback()

    def resolve_all(self, outcome: Outcome) -> None:
        with self.lock:
            for ref in list(self._refs.values()):
                self.resolve(ref, outcome)

    def outcome(self, ref: ObjectRef[Any]) -> Outcome | None:
        return self._slot(ref).outcome

    def value(self, ref: ObjectRef[Any]) -> Any:
        outcome = self.outcome(ref)
        assert outcome is not None
        if isinstance(outcome, Pickled):
            return outcome.load()
        raise outcome()

    def on_ready(self, ref: ObjectRef[Any], callback: Callable[[], object]) -> Callable[[], None]:
        slot, key = self._slot(ref), object()
        with self.lock:
            if slot.outcome is None:
                slot.callbacks[key] = callback
            else:
                callback()

        def withdraw() -> None:
            with self.lock:
                slot.callbacks.pop(key, None)

        return withdraw

    def arrivals(self, refs: Sequence[ObjectRef[Any]], timeout: float | None) -> Iterator[int]:
        """Yield the position of each ref once it is ready, until the time is up."""
        deadline = None if timeout is None else time.monotonic() + timeout
        waiting = []
        for position, ref in enumerate(refs):
            if self.outcome(ref) is None:
                waiting.append(position)
            else:
                yield position
        ready: Queue[int] = Queue()  # a `SimpleQueue` can miss a short timeout, and wait for ever
        with ExitStack() as callbacks:
            for position in waiting:
                callbacks.callback(self.on_ready(refs[position], functools.partial(ready.put, position)))
            for _ in waiting:
                try:
                    yield ready.get(timeout=None if deadline is None else max(0, deadline - time.monotonic()))
                except Empty:
                    return

    def block_on(self, ref: ObjectRef[Any]) -> None:
        list(self.arrivals([ref], None))

    def _slot(self, ref: ObjectRef[Any]) -> _Slot:
        slot: _Slot = (ref if ref._engine is self._engine else self.find(ref._id))._state
        return slot
