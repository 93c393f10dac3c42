"""Answers the public API's requests with the other parts of local mode."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import logging
import math
import os
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from skate._definitions import Code, Interface, Routine
from skate._engine import Args, Context, GroupInfo, Kwargs, NodeInfo
from skate._head.tables import KeyValues
from skate._local import calls
from skate._local.actors import Actor
from skate._local.calls import Arguments, Call, in_background
from skate._local.machine import Machine
from skate._local.objects import Objects, failure, snapshot
from skate._options import Options
from skate._refs import ObjectRef, ObjectRefGenerator
from skate._wire import ids
from skate.exceptions import (
    ActorAlreadyExistsError,
    ActorPlacementGroupRemoved,
    ActorUnschedulableError,
    GetTimeoutError,
    RaySystemError,
    TaskPlacementGroupRemoved,
    TaskUnschedulableError,
)
from skate.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

if TYPE_CHECKING:
    from skate._engine import Results

logger = logging.getLogger("skate")

STALL_WARNING_S = 10.0
_REFUSED_INIT_OPTIONS = (
    "runtime_env",
    "memory_limit",
    "object_store_memory",
    "object_spilling_directory",
    "object_spilling_quota",
)
_REFUSED_CALL_OPTIONS = ("runtime_env", "timeout_s", "max_calls")


class LocalEngine:
    objects_die_with_their_makers = False

    def __init__(self, options: Mapping[str, Any]) -> None:
        _refuse([name for name in _REFUSED_INIT_OPTIONS if options.get(name) not in (None, {})])
        _refuse(["address"] if options.get("address", "local") != "local" else [])
        _refuse([] if options.get("log_to_driver", True) else ["log_to_driver=False"])
        self._objects = objects = Objects(self)
        namespace = options.get("namespace") or str(uuid.uuid4())
        self._machine = Machine(objects, options, namespace)
        self._driver = Context(
            job_id=os.urandom(4).hex(),
            node_id=objects.node.hex(),
            worker_id=ids.client_id(objects.node, 0).hex(),
            namespace=namespace,
            address=self._machine.address,
            session_dir=tempfile.mkdtemp(prefix="skate-local-", dir=options.get("_temp_dir")),
            node_address=self._machine.address,
        )
        self._unfinished: dict[bytes, Call] = {}
        self._actors: dict[bytes, Actor] = {}
        self._names: weakref.WeakValueDictionary[tuple[str, str], ObjectRef[Any]] = weakref.WeakValueDictionary()
        self._kept: set[ObjectRef[Any]] = set()
        self._portable: weakref.WeakSet[Code] = weakref.WeakSet()
        self._kv = KeyValues()
        # A finalizer can fire anywhere, even halfway through a change to these tables. So it only leaves a note.
        self._chores: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        in_background(_do_chores, self._chores)

    # Objects

    def put(self, value: object) -> ObjectRef[Any]:
        return self._objects.create(outcome=snapshot(value, "the value given to put()"))

    def get(self, refs: list[ObjectRef[Any]], timeout: float | None) -> list[Any]:
        values = {position: self._objects.value(refs[position]) for position in self._arrivals(refs, timeout)}
        if len(values) < len(refs):
            raise GetTimeoutError(f"get() timed out after {timeout} s, with {len(refs) - len(values):,} not ready.")
        return [values[position] for position in range(len(refs))]

    def wait(self, refs: list[ObjectRef[Any]], count: int, timeout: float | None, fetch: bool = True) -> list[int]:
        return sorted(itertools.islice(self._arrivals(refs, timeout), count))

    def on_ready(self, ref: ObjectRef[Any], callback: Callable[[], object]) -> Callable[[], None]:
        return self._objects.on_ready(ref, callback)

    def lend(self, refs: Collection[ObjectRef[Any]], timeout: float | None) -> None:
        """Nothing holds a CPU here."""

    def adopt(self, id: bytes) -> ObjectRef[Any]:
        return self._objects.find(id)

    def export(self, ref: ObjectRef[Any]) -> bytes:
        self._kept.add(ref)
        return ref._id

    def _arrivals(self, refs: list[ObjectRef[Any]], timeout: float | None) -> Iterator[int]:
        call = calls.current.get()
        if timeout is not None or call is None or not call.is_inline:
            yield from self._objects.arrivals(refs, timeout)
            return
        late = set(range(len(refs)))
        for position in self._objects.arrivals(refs, STALL_WARNING_S):
            late.remove(position)
            yield position
        if positions := sorted(late):
            logger.warning(
                f"{call.routine.name} has been waiting for {STALL_WARNING_S:g} s. In local mode it runs inside "
                ".remote(), so it will wait for ever if it needs something that its caller has yet to do."
            )
            yield from map(positions.__getitem__, self._objects.arrivals([refs[each] for each in positions], None))

    # Tasks

    def submit(self, routine: Routine, args: Args, kwargs: Kwargs) -> Results:
        code, options = routine.target, routine.options
        assert isinstance(code, Code)
        context = self._place(code, options, for_actor=False)
        arguments = Arguments(self._objects, routine.parameters, args, kwargs)
        with self._objects.lock:
            call = self._new_call(routine, arguments, context, options.max_retries, self._prerequisites(context))
            if obstacle := self._obstacle(routine.name, options, context):
                call.fail(failure(TaskUnschedulableError, obstacle))
            elif self._is_in_removed_group(context):
                call.fail(failure(TaskPlacementGroupRemoved, f"The placement group of {routine.name} was removed."))
            call.is_inline = call.is_ready and call.may_run_inline
        if call.is_inline:
            call.run(code.target)
        else:
            self._objects.on_ready(call.ready, functools.partial(in_background, call.run, code.target))
        return self._results(call)

    def cancel(self, ref: ObjectRef[Any], force: bool, recursive: bool) -> None:
        _refuse(["force=True"] if force else [])
        with self._objects.lock:
            family = {ids.task_of(ref._id)}
            for call in list(self._unfinished.values()):  # parents come before their children
                if call.id in family or (recursive and call.parent in family):
                    family.add(call.id)
                    call.cancel()

    def _new_call(
        self, routine: Routine, arguments: Arguments, context: Context, retries: int, waits_for: list[ObjectRef[Any]]
    ) -> Call:
        context = dataclasses.replace(context, task_id=self._objects.mint().hex(), task_name=routine.name)
        call = Call(self._objects, routine, arguments, context, retries, waits_for)
        self._unfinished[call.id] = call
        self._objects.on_ready(call.done, functools.partial(self._unfinished.pop, call.id))
        return call

    def _results(self, call: Call) -> Results:
        if call.stream is None:
            return call.refs[0] if len(call.refs) == 1 else list(call.refs) or None
        generator: ObjectRefGenerator[Any] = ObjectRefGenerator(call.stream)
        if call.routine.options._generator_backpressure_num_objects > 0:  # it would wait for ever for a consumer
            self._when_dropped(generator, call.cancel)
        return generator

    def _when_dropped(self, target: object, chore: Callable[[], None]) -> None:
        weakref.finalize(target, self._chores.put, chore).atexit = False

    # Actors

    def create_actor(
        self, code: Code, options: Options, interface: Interface, args: Args, kwargs: Kwargs
    ) -> tuple[ObjectRef[Any], Interface]:
        namespace = options.namespace or self._driver.namespace
        context = self._place(code, options, for_actor=True)
        arguments = Arguments(self._objects, interface.constructor, args, kwargs)
        with self._objects.lock:
            if options.name and (existing := self.find_actor(options.name, namespace)):
                if options.get_if_exists:
                    return existing
                raise ActorAlreadyExistsError(
                    f"An actor named {options.name!r} already exists in the namespace {namespace!r}. "
                    "Choose another name, or pass get_if_exists=True."
                )
            ref = self._objects.create()
            context = dataclasses.replace(context, actor_id=ref.hex(), actor_name=options.name)
            actor = Actor(self._objects, code, options, interface, arguments, context, self._prerequisites(context))
            ref._state.actor = self._actors[actor.id] = actor
            self._objects.on_ready(actor.death, functools.partial(self._actors.pop, actor.id))
            self._when_dropped(ref, functools.partial(actor.die, "its last handle was dropped."))
            if options.name:
                self._names[namespace, options.name] = ref
            if options.lifetime == "detached":
                self._objects.on_ready(actor.death, lambda: ref)
            if obstacle := self._obstacle(code.name, options, context):
                actor.die(obstacle, kind=ActorUnschedulableError)
            elif self._is_in_removed_group(context):
                actor.die("its placement group was removed.", kind=ActorPlacementGroupRemoved)
        actor.start(ref)
        return ref, interface

    def call(self, actor: ObjectRef[Any], routine: Routine, args: Args, kwargs: Kwargs) -> Results:
        target = self._actor(actor)
        arguments = Arguments(self._objects, routine.parameters, args, kwargs)
        with self._objects.lock:
            call = self._new_call(routine, arguments, target.context, routine.options.max_task_retries, [])
            self._objects.on_ready(call.done, lambda: actor)  # the callback keeps the actor alive until then
        target.submit(call)
        return self._results(call)

    def kill(self, actor: ObjectRef[Any], no_restart: bool) -> None:
        self._actor(actor).die("skate.kill() was called on it.", may_restart=not no_restart)

    def actor_death(self, actor: ObjectRef[Any]) -> ObjectRef[str]:
        return self._actor(actor).death

    def find_actor(self, name: str, namespace: str) -> tuple[ObjectRef[Any], Interface] | None:
        with self._objects.lock:
            ref = self._names.get((namespace, name))
            return (ref, self._actor(ref).interface) if ref and ref._id in self._actors else None

    def current_actor(self) -> tuple[ObjectRef[Any], Interface] | None:
        actor = self._actors.get(bytes.fromhex(self.context().actor_id or ""))
        return (self._objects.find(actor.id), actor.interface) if actor else None

    def preload(self, modules: list[str]) -> None:
        """There is no fork server to prepare."""

    def measure(self, series: Any, value: float) -> None:
        """Nothing could read it."""

    def actor_names(self) -> list[tuple[str, str]]:
        with self._objects.lock:
            return [key for key, ref in self._names.items() if ref._id in self._actors]

    def _actor(self, ref: ObjectRef[Any]) -> Actor:
        actor: Actor | None = ref._state.actor if ref._engine is self else None
        if actor is None:
            raise RaySystemError("This actor handle was made before the last skate.init(), and its actor has ended.")
        return actor

    # Placement

    def create_group(
        self,
        bundles: list[dict[str, float]],
        strategy: str,
        name: str,
        detached: bool,
        ready: Callable[[bytes], object],
    ) -> bytes:
        with self._objects.lock:
            return self._machine.create_group(bundles, strategy, name, ready)

    def group_ready(self, id: bytes) -> ObjectRef[Any]:
        return self._objects.find(id)

    def remove_group(self, id: bytes) -> None:
        with self._objects.lock:
            for actor in [actor for actor in self._actors.values() if actor.context.placement_group == id]:
                actor.die("its placement group was removed.", kind=ActorPlacementGroupRemoved)
            for call in [call for call in self._unfinished.values() if call.context.placement_group == id]:
                call.fail(
                    failure(TaskPlacementGroupRemoved, f"The placement group of {call.routine.name} was removed.")
                )
            self._machine.remove_group(id)

    def groups(self, id: bytes | None = None) -> list[GroupInfo]:
        with self._objects.lock:
            return [group.info for group in self._machine.groups.values() if id in (None, group.info.id)]

    def _place(self, code: Code, options: Options, for_actor: bool) -> Context:
        """Check that a cluster would accept this task or actor, and say what it will see of itself."""
        _refuse([name for name in _REFUSED_CALL_OPTIONS if getattr(options, name)])
        if code not in self._portable:
            snapshot(code.target, code.name, lambda: {code.name: code.target})
            self._portable.add(code)
        demand, strategy, parent = options.demand(for_actor), options.scheduling_strategy, self.context()
        group, captures = None, False
        if strategy is None and parent.captures_children:
            group, captures = parent.placement_group, True
            self._machine.check_bundles(code.name, demand, self.groups(group)[0].bundles, -1)
        elif isinstance(strategy, PlacementGroupSchedulingStrategy) and (handle := strategy.placement_group):
            group, asked = handle.id.binary(), strategy.placement_group_capture_child_tasks
            captures = parent.captures_children if asked is None else asked
            self._machine.check_bundles(code.name, demand, handle.bundle_specs, strategy.placement_group_bundle_index)
        gpus = self._machine.gpus[: math.ceil(demand.get("GPU", 0))]
        return dataclasses.replace(
            self._driver, resources=demand, gpus=gpus, placement_group=group, captures_children=captures
        )

    def _prerequisites(self, context: Context) -> list[ObjectRef[Any]]:
        return [self.group_ready(context.placement_group)] if context.placement_group else []

    def _obstacle(self, name: str, options: Options, context: Context) -> str | None:
        strategy, node = options.scheduling_strategy, self._machine.describe()
        if isinstance(strategy, NodeAffinitySchedulingStrategy) and strategy.node_id != node.id and not strategy.soft:
            return f"{name} must run on the node {strategy.node_id}, but the only node is {node.id}."
        if not self._machine.fits(context.resources):
            return f"{name} asks for {context.resources}, but the only node has {node.total}. See init()'s options."
        return None

    def _is_in_removed_group(self, context: Context) -> bool:
        group = self._machine.groups.get(context.placement_group or b"")
        return group is not None and group.info.state == "REMOVED"

    # The key-value store

    def kv_put(self, key: str, value: bytes, overwrite: bool) -> bool:
        with self._objects.lock:
            stored = self._kv.put(key, value, overwrite)
        if not isinstance(stored, bool):
            raise stored.as_error()
        return stored

    def kv_get(self, key: str) -> bytes | None:
        return self._kv.get(key)

    def kv_delete(self, key: str) -> bool:
        with self._objects.lock:
            return self._kv.delete(key)

    def kv_keys(self, prefix: str) -> list[str]:
        with self._objects.lock:
            return self._kv.keys(prefix)

    # The session

    def nodes(self) -> list[NodeInfo]:
        with self._objects.lock:
            return [self._machine.describe()]

    def context(self) -> Context:
        call = calls.current.get()
        return self._driver if call is None else dataclasses.replace(call.context, cancelled=call.cancelled)

    def shutdown(self) -> None:
        ended = failure(RaySystemError, "Skate was shut down before this result was ready.")
        with self._objects.lock:
            for call in list(self._unfinished.values()):
                call.fail(ended)
            for actor in list(self._actors.values()):
                actor.die("Skate was shut down.")
            self._objects.resolve_all(ended)
        self._kept.clear()
        self._chores.put(None)
        shutil.rmtree(self._driver.session_dir, ignore_errors=True)


def _refuse(options: list[str]) -> None:
    if options:
        raise ValueError(
            f"local_mode cannot honour {options[0]}, because everything runs in this one process. "
            "Remove that option, or run without local_mode."
        )


def _do_chores(chores: SimpleQueue[Callable[[], None] | None]) -> None:
    while chore := chores.get():
        chore()
        del chore  # or the last dead actor would stay in memory
