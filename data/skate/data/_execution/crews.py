"""The two kinds of workforce that a stage can have: plain tasks, and a pool of actors."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping
from typing import Any, Protocol

import skate
from skate.data._execution.blocks import Call
from skate.data._execution.demands import Demand, Grant
from skate.data._execution.worker import MapWorker, perform
from skate.exceptions import RayActorError, RayError

Ref = skate.ObjectRef[Any]
Stream = skate.ObjectRefGenerator[Any]


class Crew(Protocol):
    def has_room(self, running: int) -> bool:
        """Asked only when a call is waiting, so a crew that has none may grow."""

    def launch(self, call: Call) -> Stream: ...

    def note_end(self, stream: Stream, error: Exception | None) -> None: ...

    def awaited(self) -> list[Ref]:
        """Refs whose readiness may make room."""

    def dismiss(self) -> None:
        """Give back what it holds. It may still be used afterwards."""


def _arguments(call: Call) -> list[Any]:
    return [call.opener, [block.span for block in call.inputs], *(block.payload.ref for block in call.inputs)]


@functools.cache
def _remote(definition: Any) -> Any:
    return skate.remote(definition)


class Tasks:
    def __init__(self, work: Ref, grant: Grant, options: Mapping[str, Any]) -> None:
        self._work = work
        self._most = grant.width if grant.is_self_limited else 2 * grant.width
        # The core would splice a retry's blocks onto those of the first run, which need not match.
        self._task = _remote(perform).options(**options, max_retries=0)

    def has_room(self, running: int) -> bool:
        return running < self._most

    def launch(self, call: Call) -> Stream:
        stream: Stream = self._task.remote(self._work, *_arguments(call))
        return stream

    def note_end(self, stream: Stream, error: Exception | None) -> None:
        pass

    def awaited(self) -> list[Ref]:
        return []

    def dismiss(self) -> None:
        pass


class Pool:
    """Only actors that have started are given work, so one that never finds room holds nothing up."""

    def __init__(self, work: Ref, grant: Grant, options: Mapping[str, Any], demand: Demand) -> None:
        self._work, self._class = work, _remote(MapWorker).options(**options)
        self._least, self._most = min(demand.least, grant.width), grant.width
        self._starting: dict[Ref, Any] = {}
        self._loads: dict[Any, int] = {}
        self._actors: dict[Stream, Any] = {}
        self._lives = float("inf") if demand.max_retries < 0 else (demand.max_retries + 1) * self._least

    def has_room(self, running: int) -> bool:
        self._admit()
        if 0 in self._loads.values():
            return True
        if not self._starting:
            self._grow(min(self._most, max(self._least, 2 * len(self._loads))))
        return not self._starting and min(self._loads.values()) < 2

    def launch(self, call: Call) -> Stream:
        actor = min(self._loads, key=self._loads.__getitem__)
        stream: Stream = actor.perform.remote(*_arguments(call))
        self._loads[actor] += 1
        self._actors[stream] = actor
        return stream

    def note_end(self, stream: Stream, error: Exception | None) -> None:
        if (actor := self._actors.pop(stream, None)) in self._loads:
            self._loads[actor] -= 1
            if isinstance(error, RayActorError):
                del self._loads[actor]
                skate.kill(actor)

    def awaited(self) -> list[Ref]:
        return list(self._starting)

    def dismiss(self) -> None:
        for actor in [*self._loads, *self._starting.values()]:
            skate.kill(actor)
        self._loads.clear()
        self._starting.clear()

    def _grow(self, size: int) -> None:
        for _ in range(size - len(self._loads)):
            actor = self._class.remote()
            self._starting[actor.start.remote(self._work)] = actor

    def _admit(self) -> None:
        refs = self.awaited()
        for ref in skate.wait(refs, num_returns=len(refs), timeout=0)[0] if refs else ():
            try:
                skate.get(ref)
            except RayActorError:
                del self._starting[ref]
                self._lives -= 1
                if self._lives <= 0:
                    raise
            except RayError:
                with contextlib.suppress(RayError):  # the others will fail alike, and would each be logged
                    for other in self.awaited():
                        skate.cancel(other)
                raise
            else:
                self._loads[self._starting.pop(ref)] = 0
