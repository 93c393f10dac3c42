"""The items of a generator, between the thread that yields them and the one that takes them."""

from __future__ import annotations

from collections import deque
from typing import Any

from skate._local.objects import Objects, Outcome
from skate._refs import ObjectRef
from skate._wire import ids
from skate._wire.pickling import Pickled

_NONE = Pickled(None)


class Stream:
    def __init__(self, objects: Objects, task: bytes, backpressure: int) -> None:
        self.completed: ObjectRef[None] = objects.create(task)
        self.produced = 0
        self._objects = objects
        self._backpressure = backpressure
        self._items: deque[ObjectRef[Any]] = deque()
        self._ended = False
        self._arrival = objects.create()
        self._departure = objects.create()

    def add(self, outcome: Outcome) -> None:
        with self._objects.lock:
            if not self._ended:
                self.produced += 1
                self._items.append(self._objects.create(ids.item_id(self.completed._id, self.produced), outcome))
                self._objects.resolve(self._arrival, _NONE)

    def end(self) -> None:
        with self._objects.lock:
            self._ended = True
            for signal in (self._arrival, self._departure, self.completed):
                self._objects.resolve(signal, _NONE)

    def room(self) -> ObjectRef[Any] | None:
        """If the consumer is too far behind, a ref that resolves once it has taken an item."""
        with self._objects.lock:
            if self._ended or not 0 < self._backpressure <= len(self._items):
                return None
            self._departure = self._objects.create()
            return self._departure

    def peek(self) -> ObjectRef[Any]:
        return self._arrival

    def take(self) -> ObjectRef[Any] | None:
        while True:
            with self._objects.lock:
                if self._items:
                    item = self._items.popleft()
                    if not self._items and not self._ended:
                        self._arrival = self._objects.create()
                    self._objects.resolve(self._departure, _NONE)
                    return item
                if self._ended:
                    return None
                arrival = self._arrival
            self._objects.block_on(arrival)

    def is_finished(self) -> bool:
        return self._ended and not self._items
