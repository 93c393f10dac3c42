"""Which objects this process holds, and what the node has yet to be told about them."""

from __future__ import annotations

import contextlib
import weakref
from queue import Empty, SimpleQueue
from typing import Any

from skate._engine import Engine
from skate._refs import ObjectRef
from skate._wire.messages import Holds, Message, Put


class _Tracker(weakref.ref):  # type: ignore[type-arg]
    __slots__ = ("id",)
    id: bytes


class Ledger:
    """Apart from `track`, `find` and `inbox`, it is used under the link's lock."""

    def __init__(self, engine: Engine, is_pushed_all: bool) -> None:
        self._engine = engine
        self._is_pushed_all = is_pushed_all
        """Whether every result comes unasked. One that is stored on another node stays there until it is watched."""
        self._trackers: dict[bytes, _Tracker] = {}
        self.inbox: SimpleQueue[_Tracker | Message | None] = SimpleQueue()
        """Dropped refs, and messages from finalizers, which can run in the middle of anything and so may do no more."""
        self._on_drop = self.inbox.put
        self.unsent_puts: dict[bytes, Put] = {}
        """No other process can know of these until the next frame. Those dropped by then are never sent."""
        self.notes: list[Message] = []
        self.changes: dict[bytes, bool] = {}

    def track(self, id: bytes, watched: bool | None = None) -> ObjectRef[Any]:
        """Make the ref to an object that the node counts, or will count, as held here."""
        ref: ObjectRef[Any] = ObjectRef(id, self._engine, self._is_pushed_all if watched is None else watched)
        tracker = _Tracker(ref, self._on_drop)
        tracker.id = id
        self._trackers[id] = tracker
        return ref

    def find(self, id: bytes) -> ObjectRef[Any] | None:
        tracker = self._trackers.get(id)
        return None if tracker is None else tracker()

    def adopt(self, id: bytes) -> ObjectRef[Any]:
        if (ref := self.find(id)) is None:
            ref = self.track(id, watched=False)
            self.changes[id] = True
        return ref

    def ids(self) -> list[bytes]:
        return list(self._trackers)

    def news(self) -> list[Message]:
        """What must go before the next message. Sending it twice does no harm, so `clear` can follow the send."""
        trackers = self._trackers
        with contextlib.suppress(Empty):
            for _ in range(self.inbox.qsize()):
                item = self.inbox.get_nowait()
                if type(item) is _Tracker:
                    if trackers.get(item.id) is item:  # otherwise it has been adopted again
                        del trackers[item.id]
                        if self.unsent_puts.pop(item.id, None) is None:
                            self.changes[item.id] = False
                elif isinstance(item, Message):
                    self.notes.append(item)
        news = [*self.unsent_puts.values(), *self.notes]
        if self.changes:
            news.append(Holds(self.changes))
        return news

    def clear(self) -> None:
        self.unsent_puts, self.notes, self.changes = {}, [], {}
