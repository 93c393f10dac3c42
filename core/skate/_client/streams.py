"""The caller's end of a generator task."""

from __future__ import annotations

import pickle
import threading
import weakref
from collections import deque
from typing import TYPE_CHECKING, Any

from skate._refs import ObjectRef
from skate._wire.ids import item_id
from skate._wire.messages import Cancel, Consumed, Item

if TYPE_CHECKING:
    from skate._client.engine import ClientEngine

_END = pickle.dumps(None)


class ClientStream:
    def __init__(self, engine: ClientEngine, completed: ObjectRef[None], has_backpressure: bool) -> None:
        self.completed = completed
        self._engine, self._has_backpressure = engine, has_backpressure
        self._lock = threading.RLock()
        self._items: deque[ObjectRef[Any]] = deque()
        self._upcoming = engine.ledger.track(item_id(completed._id, 0), watched=True)
        """The ref that the next item to arrive will have. The end of the stream makes it ready too."""
        self._taken = 0
        self._has_ended = False
        if has_backpressure:  # with nobody to read it, it would wait for ever
            weakref.finalize(self, engine.ledger.inbox.put, Cancel(completed._id, False, True)).atexit = False

    def on_item(self, item: Item) -> ObjectRef[Any]:
        """On the reader thread. Returns the ref that has become ready."""
        with self._lock:
            ref = self._upcoming
            if item.payload is None:
                self._has_ended = True
            else:
                self._items.append(ref if item.payload else self._engine.ledger.track(ref._id, watched=False))
                self._upcoming = self._engine.ledger.track(item_id(item.task, item.index + 1), watched=True)
            ref._state = item.payload or _END
            return ref

    def peek(self) -> ObjectRef[Any]:
        with self._lock:
            return self._items[0] if self._items else self._upcoming

    def take(self) -> ObjectRef[Any] | None:
        while True:
            with self._lock:
                if self._items:
                    self._taken += 1
                    ref, taken = self._items.popleft(), self._taken
                    break
                if self._has_ended:
                    return None
                upcoming = self._upcoming
                if upcoming._state is not None:  # the link has ended
                    self._engine.get([upcoming], None)
            self._engine.wait([upcoming], 1, None)
        if self._has_backpressure and not self._has_ended:
            self._engine.link.send(Consumed(self.completed._id, taken))
        return ref

    def is_finished(self) -> bool:
        return self._has_ended and not self._items
