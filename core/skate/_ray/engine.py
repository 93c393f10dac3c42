"""The engine that a driver on Ray, and Ray's workers, see."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import ray
from ray.exceptions import RayError as NativeError

from skate._definitions import Code, Interface, Routine, load_interface
from skate._engine import Args, Kwargs
from skate._options import Options
from skate._ray.cancelling import cancel_unfinished
from skate._ray.cluster import ClusterCalls
from skate._ray.definitions import Definitions
from skate._ray.errors import translate
from skate._ray.options import Work, actor_options, group_of, method_options, task_options
from skate._ray.sentry import Sentry
from skate._ray.shells import interface_of
from skate._ray.streams import RayStream
from skate._ray.tenants import Tenants
from skate._ray.values import Ref, Values, stale
from skate._ray.waiting import Waiting
from skate._refs import ObjectRefGenerator
from skate.actor import ActorHandle
from skate.exceptions import RaySystemError

if TYPE_CHECKING:
    from skate._engine import Results


class _Prepared(NamedTuple):
    work: bytes
    how: Any
    """For a task, Ray's function with its options. For a method, the options."""
    group: bytes | None = None
    definition: object = None
    """For a task, the pickle of its function that this was made from."""


class RayEngine(ClusterCalls):
    objects_die_with_their_makers = True

    def __init__(self, archive: str, owns_connection: bool) -> None:
        self.values = Values(self)
        self._definitions = Definitions(self.values, archive)
        self._prepared: WeakKeyDictionary[Routine, _Prepared] = WeakKeyDictionary()
        self._waiting = Waiting()
        self._tenants = Tenants()
        self._sentry: ActorHandle[Any] | None = None
        self._owns_connection = owns_connection
        self._is_open = True
        self._closing = threading.RLock()
        """Held while another thread cancels or kills, since Ray aborts a process that does so during its shutdown."""
        _engines.add(self)

    def check_open(self, ref: Ref) -> None:
        """Called without a connection, Ray would start a cluster."""
        if not self._is_open:
            if ref in self._waiting.abandoned:
                raise RaySystemError(f"skate.shutdown() was called before {ref} was ready.")
            raise stale(ref)

    def shutdown(self) -> None:
        with self._closing:
            self._is_open, self._sentry = False, None
        self._waiting.release_all()
        if self._owns_connection:
            ray.shutdown(_exiting_interpreter=True)  # which gives workers' last output time to arrive

    # Objects

    def put(self, value: object) -> Ref:
        packed = self.values.pack(value, "the value given to put()")
        try:
            return self.values.track(ray.put(packed))
        except NativeError as error:
            raise translate(error) from None

    def get(self, refs: list[Ref], timeout: float | None) -> list[Any]:
        if not refs:
            return []
        self.check_open(refs[0])
        try:
            if len(refs) == 1 and (fetched := self._waiting.take(refs[0])):
                found = [fetched.result()]
            else:
                found = ray.get(self.values.natives(refs), timeout=timeout)
        except NativeError as error:
            failure = self._tenants.explain(translate(error, self.values), error, refs)
        else:
            return list(map(self.values.unpack, found))
        try:
            raise failure  # out here, so that Ray's error does not become its context
        finally:
            del failure

    def wait(self, refs: list[Ref], count: int, timeout: float | None, fetch: bool = True) -> list[int]:
        self.check_open(refs[0])
        natives = self.values.natives(refs)
        while True:  # without a timeout, Ray gives up after some days
            ready, _ = ray.wait(natives, num_returns=count, timeout=timeout, fetch_local=fetch)
            if len(ready) == count or timeout is not None:
                break
        identities = set(map(id, ready))
        return [position for position, native in enumerate(natives) if id(native) in identities]

    def on_ready(self, ref: Ref, callback: Callable[[], object]) -> Callable[[], None]:
        if self._is_open:
            return self._waiting.call_when_ready(ref, callback)
        callback()
        return lambda: None

    def lend(self, refs: Collection[Ref], timeout: float | None) -> None:
        is_task = self._is_open and self.interface is None and ray.get_runtime_context().worker.mode == ray.WORKER_MODE
        if is_task and threading.current_thread() is threading.main_thread():
            self.wait(list(refs), 1, timeout)

    def adopt(self, id: bytes) -> Ref:
        return self.values.adopt(id)

    def export(self, ref: Ref) -> bytes:
        self.check_open(ref)
        pickled: bytes = ray.cloudpickle.dumps(ref._state)
        return pickled

    # Tasks

    def submit(self, routine: Routine, args: Args, kwargs: Kwargs) -> Results:
        code = routine.target
        assert isinstance(code, Code)
        code.refresh()
        if (prepared := self._prepared.get(routine)) is None or prepared.definition is not code.cache:
            options, streams = task_options(routine), routine.returns == "streaming"
            function = self._definitions.function(code, streams, routine.options.calls_per_process)
            prepared = _Prepared(Work.pack(routine), function.options(**options), group_of(routine.options), code.cache)
            self._prepared[routine] = prepared
        arguments = self.values.pack_arguments(routine.parameters, args, kwargs)
        try:
            results = self._results(routine, prepared.how.remote(prepared.work, *arguments))
        except NativeError as error:
            raise translate(error) from None
        if prepared.group and results is not None:
            refs = results.completed() if isinstance(results, ObjectRefGenerator) else results
            self._tenants.admit(prepared.group, refs if isinstance(refs, list) else [refs])
        return results

    def _results(self, routine: Routine, native: Any) -> Results:
        if routine.returns == 1:
            return self.values.track(native)
        if routine.returns == "streaming":
            return ObjectRefGenerator(RayStream(self, native, routine.options._generator_backpressure_num_objects > 0))
        return list(map(self.values.track, native)) if routine.returns else None

    def cancel(self, ref: Ref, force: bool, recursive: bool) -> None:
        with self._closing:
            if self._is_open:
                cancel_unfinished(ref._state, force=force, recursive=recursive)

    def remove_group(self, id: bytes) -> None:
        super().remove_group(id)
        self._tenants.evict(id)

    # Actors

    def create_actor(
        self, code: Code, options: Options, interface: Interface, args: Args, kwargs: Kwargs
    ) -> tuple[Ref, Interface]:
        code.refresh()
        cls = self._definitions.actor_class(code, options, interface).options(**actor_options(code.name, options))
        arguments = self.values.pack_arguments(interface.constructor, args, kwargs)
        try:
            handle = cls.remote(*arguments)
        except NativeError as error:
            raise translate(error) from None
        if options.get_if_exists:
            return self._found(handle, options.name)
        actor = self.values.intern(handle)
        if group := group_of(options):
            self._tenants.admit(group, [actor])
        return actor, interface

    def call(self, actor: Ref, routine: Routine, args: Args, kwargs: Kwargs) -> Results:
        self.check_open(actor)
        if (prepared := self._prepared.get(routine)) is None:
            prepared = self._prepared[routine] = _Prepared(Work.pack(routine), method_options(routine))
        method = actor._state.stream if routine.returns == "streaming" else actor._state.call
        arguments = self.values.pack_arguments(routine.parameters, args, kwargs)
        try:
            return self._results(routine, method._remote([prepared.work, *arguments], **prepared.how))
        except NativeError as error:
            raise translate(error) from None

    def kill(self, actor: Ref, no_restart: bool) -> None:
        with self._closing:
            if self._is_open:
                ray.kill(actor._state, no_restart=no_restart)

    def actor_death(self, actor: Ref) -> Ref:
        sentry = self._sentry = self._sentry or Sentry.remote()
        ref: Ref = sentry.watch.remote(actor.hex())
        return ref

    def find_actor(self, name: str, namespace: str) -> tuple[Ref, Interface] | None:
        try:
            handle = ray.get_actor(name, namespace)
        except ValueError:
            return None
        return self._found(handle, name)

    def _found(self, handle: Any, name: str | None) -> tuple[Ref, Interface]:
        if (pickled := interface_of(handle)) is None:
            raise ValueError(f"The actor named {name!r} was made with Ray, not Skate. Reach it with ray.get_actor().")
        return self.values.intern(handle), load_interface(pickled)

    def current_actor(self) -> tuple[Ref, Interface] | None:
        if self.interface is None:
            return None
        return self.values.intern(ray.get_runtime_context().current_actor), self.interface


_engines: WeakSet[RayEngine] = WeakSet()


def _after_fork_in_child() -> None:
    for engine in _engines:
        engine._is_open, engine._closing = False, threading.RLock()


os.register_at_fork(after_in_child=_after_fork_in_child)
