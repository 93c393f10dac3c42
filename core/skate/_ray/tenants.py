"""Ray leaves work in a removed placement group waiting for ever. This ends what this process has put in one."""

from __future__ import annotations

import threading
from typing import Any
from weakref import WeakKeyDictionary

import ray

from skate._ray.cancelling import cancel_unfinished
from skate._ray.values import Ref
from skate.exceptions import (
    ActorPlacementGroupRemoved,
    RayActorError,
    TaskCancelledError,
    TaskPlacementGroupRemoved,
    WorkerCrashedError,
)


class Tenants:
    def __init__(self) -> None:
        self._groups: WeakKeyDictionary[Ref, bytes] = WeakKeyDictionary()
        """Of each actor, and of each task's results."""
        self._removed: set[bytes] = set()
        self._lock = threading.Lock()

    def admit(self, group: bytes, refs: list[Ref]) -> None:
        with self._lock:
            self._groups.update(dict.fromkeys(refs, group))
            is_removed = group in self._removed
        if is_removed:
            _end(refs)

    def evict(self, group: bytes) -> None:
        with self._lock:
            self._removed.add(group)
            refs = [ref for ref, home in self._groups.items() if home == group]
        _end(refs)

    def explain(self, failure: Exception, native: Any, refs: list[Ref]) -> Exception:
        """The error to raise when a `get` of these refs has failed, in Skate's terms and in Ray's."""
        if not self._removed:
            return failure
        with self._lock:
            evicted = {ref.hex() for ref, home in self._groups.items() if home in self._removed}
        if isinstance(failure, RayActorError) and getattr(native, "actor_id", None) in evicted:
            return ActorPlacementGroupRemoved("The actor died, because its placement group was removed.")
        if isinstance(failure, TaskCancelledError | WorkerCrashedError) and any(ref.hex() in evicted for ref in refs):
            return TaskPlacementGroupRemoved("The task cannot finish, because its placement group was removed.")
        return failure


def _end(refs: list[Ref]) -> None:
    for ref in refs:
        (ray.kill if isinstance(ref._state, ray.actor.ActorHandle) else cancel_unfinished)(ref._state)
