"""The global scheduler: says which nodes have room, from what they last reported. It never sees a task."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from itertools import chain

from skate._node.cluster.targets import could_hold
from skate._node.resources import Pool
from skate._wire.messages import UNITS, Amounts
from skate._wire.peers import Load, Member, Want

_PROMISE_S = 0.2
"""For how long room that was offered counts as taken, unless its node reports sooner."""

_SHAPES_KEPT = 1024


class View:
    def __init__(self, member: Member) -> None:
        self.member = member
        self.pool = Pool(member.total, dict.fromkeys(member.gpus, UNITS))
        self.load = Load(dict(member.total), dict(self.pool.free_gpus), dict(member.total), 0)
        self.promised_until = 0.0


class GlobalScheduler:
    def __init__(self) -> None:
        self.views: dict[bytes, View] = {}
        self.decisions = 0
        self._with_free: dict[str, dict[bytes, View]] = {}
        """By resource, so that a search passes over no full node."""
        self._promises: deque[tuple[float, View]] = deque()
        self._able: dict[tuple[Amounts, bool], deque[bytes]] = {}

    def add(self, member: Member) -> None:
        self._refresh(self.views.setdefault(member.id, View(member)))
        self._able.clear()

    def remove(self, node: bytes) -> None:
        if (view := self.views.pop(node, None)) is not None:
            for name in view.member.total:
                self._with_free[name].pop(node, None)
            self._able.clear()

    def on_load(self, node: bytes, load: Load) -> None:
        if (view := self.views.get(node)) is not None:
            view.load = load
            self._refresh(view)

    def _refresh(self, view: View) -> None:
        view.pool.free, view.pool.free_gpus = dict(view.load.free), dict(view.load.free_gpus)
        self._index(view, view.member.total)

    def _index(self, view: View, names: Iterable[str]) -> None:
        for name in names:
            nodes = self._with_free.setdefault(name, {})
            if view.pool.free[name] > 0:
                nodes[view.member.id] = view
            else:
                nodes.pop(view.member.id, None)

    def offer(self, asker: bytes, want: Want, now: float) -> list[tuple[bytes, int]]:
        """The asker's own node comes first, and then those that have had room the longest."""
        self.decisions += 1
        scarcest = min((self._with_free.get(name, {}) for name, _ in want.resources), key=len, default=self.views)
        own = [] if want.elsewhere or asker not in scarcest else [scarcest[asker]]
        places: list[tuple[bytes, int]] = []
        wanted = want.count
        for view in chain(own, (view for node, view in scarcest.items() if node != asker)):
            is_suited = "CPU" in view.member.total or not want.needs_cpus
            if is_suited and (slots := min(wanted, view.pool.room_for(want.resources))):
                places.append((view.member.id, slots))
                if not (wanted := wanted - slots):
                    break
        for node, slots in places:
            self.promise(self.views[node], [want.resources] * slots if want.resources else [], now)
        return self._queue_somewhere(asker, want) if want.insists and not places else places

    def promise(self, view: View, requests: Iterable[Amounts], now: float) -> None:
        for amounts in requests:
            view.pool.acquire(amounts)
        self._index(view, view.member.total)
        view.promised_until = now + _PROMISE_S
        self._promises.append((view.promised_until, view))

    def _queue_somewhere(self, asker: bytes, want: Want) -> list[tuple[bytes, int]]:
        shape = want.resources, want.needs_cpus
        if (able := self._able.get(shape)) is None:
            if len(self._able) > _SHAPES_KEPT:
                self._able.clear()
            able = self._able[shape] = deque(id for id, view in self.views.items() if could_hold(view.member, *shape))
        for _ in range(min(2, len(able))):
            able.rotate()
            if not (want.elsewhere and able[0] == asker):
                return [(able[0], 1)]
        return []

    def tick(self, now: float) -> None:
        while self._promises and self._promises[0][0] <= now:
            view = self._promises.popleft()[1]
            if view.promised_until <= now and view.member.id in self.views:
                self._refresh(view)
