"""The verbs of the public API. They check their arguments, and leave the rest to the engine."""

from __future__ import annotations

import functools
import inspect
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from queue import Empty, Queue
from typing import Any, ParamSpec, Protocol, TypeVar, overload

from skate import _engine
from skate._checks import check_timeout, is_count, is_text, suggest
from skate._refs import ObjectRef, ObjectRefGenerator
from skate._session import connected_engine, running_engine
from skate.actor import ActorClass, ActorHandle
from skate.exceptions import GetTimeoutError, RayError
from skate.remote_function import RemoteFunction

P = ParamSpec("P")
T = TypeVar("T")
W = TypeVar("W", bound="ObjectRef[Any] | ObjectRefGenerator[Any]")

_GET_HOOK = "__skate_get__"
"""A method, taking a timeout, by which a library's own kind of pending result lets `get` wait for it."""


class _Decorator(Protocol):
    @overload
    def __call__(self, target: type[T], /) -> ActorClass[T]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, target: Callable[P, T], /) -> RemoteFunction[P, T]: ...


@overload
def remote(target: type[T], /, **options: Any) -> ActorClass[T]: ...
@overload
def remote(target: Callable[P, T], /, **options: Any) -> RemoteFunction[P, T]: ...
@overload
def remote(**options: Any) -> _Decorator: ...
def remote(target: Any = None, /, **options: Any) -> Any:
    """Make a function into tasks, or a class into actors. Use it bare, or with options."""
    if target is None:
        return lambda target: remote(target, **options)
    if isinstance(target, RemoteFunction | ActorClass):
        raise TypeError(f"{target.__name__} is already remote. To change its options, use .options(...).")
    if inspect.isclass(target):
        return ActorClass(target, options)
    if not callable(target):
        raise TypeError(f"skate.remote takes a function or a class, and options by keyword, not {target!r}.")
    return RemoteFunction(target, options)


def put(value: T, *, _owner: object = None, _tensor_transport: None = None) -> ObjectRef[T]:
    """Store a copy of `value` once, for any number of tasks to read. It outlives its maker without an `_owner`."""
    if type(value) is ObjectRef:
        raise TypeError("put() was given an ObjectRef. Use that ref as it is, or put it inside a list.")
    if _tensor_transport is not None:
        raise ValueError("Skate does not support put()'s _tensor_transport. Leave it out, and tensors are copied.")
    engine = _engine.current or running_engine()
    if _owner is not None and engine.objects_die_with_their_makers:
        raise ValueError("The Ray engine cannot honour put()'s _owner. Have the owner call put() itself.")
    return engine.put(value)


@overload
def get(object_refs: ObjectRef[T], *, timeout: float | None = None) -> T: ...
@overload
def get(object_refs: Sequence[ObjectRef[T]], *, timeout: float | None = None) -> list[T]: ...
def get(object_refs: Any, *, timeout: float | None = None) -> Any:
    """Wait for the value of a ref, or for those of a list of refs. The first failure is raised as soon as it occurs."""
    engine = _engine.current or running_engine()
    if timeout is not None:
        timeout = check_timeout(timeout)
    try:
        if type(object_refs) is ObjectRef:
            return engine.get([object_refs], timeout)[0]
        if isinstance(object_refs, list):
            if object_refs and hasattr(type(object_refs[0]), _GET_HOOK):
                return _get_each(object_refs, timeout)
            _check_items("get", object_refs, {ObjectRef})
            return engine.get(object_refs, timeout)
    except RayError as error:
        error.__traceback__ = None  # the frames between here and the reader thread would tell the user nothing
        raise error  # on Python 3.10, a bare raise would bring them back
    if isinstance(object_refs, ObjectRefGenerator):
        return object_refs
    if hasattr(type(object_refs), _GET_HOOK):
        return getattr(object_refs, _GET_HOOK)(timeout)
    raise ValueError(f"get() takes an ObjectRef or a list of them, not {_describe(object_refs)}.")


def _get_each(items: list[Any], timeout: float | None) -> list[Any]:
    deadline = None if timeout is None else time.monotonic() + timeout
    return [get(item, timeout=_left_s(deadline)) for item in items]


def _left_s(deadline: float | None) -> float | None:
    return None if deadline is None else max(0, deadline - time.monotonic())


def wait(
    ray_waitables: list[W], *, num_returns: int = 1, timeout: float | None = None, fetch_local: bool = True
) -> tuple[list[W], list[W]]:
    """Wait until `num_returns` of the refs are ready. Return those and the rest, both in their order."""
    waitables: Any = ray_waitables
    if not isinstance(waitables, list):
        raise TypeError(f"wait() takes a list of ObjectRefs, not {_describe(waitables)}.")
    engine = _engine.current or running_engine()
    timeout = check_timeout(timeout)
    if not waitables:
        return [], []
    kinds = _check_items("wait", waitables, {ObjectRef, ObjectRefGenerator})
    if len(set(waitables)) < len(waitables):
        raise ValueError("wait() was given the same ref more than once. Remove the repeats.")
    is_count(1, len(waitables))("num_returns", num_returns)
    refs = waitables
    if ObjectRefGenerator in kinds:
        refs = [item if type(item) is ObjectRef else item._stream.peek() for item in waitables]
    ready, rest, start = [], [], 0
    for position in engine.wait(refs, num_returns, timeout, bool(fetch_local)):
        ready.append(waitables[position])
        rest += waitables[start:position]
        start = position + 1
    rest += waitables[start:]
    return ready, rest


def as_completed(refs: Iterable[ObjectRef[T]], *, timeout: float | None = None) -> Iterator[ObjectRef[T]]:
    """Yield each distinct ref once it is ready, at a constant cost each. `timeout` is for all of them together."""
    listed = list(refs)
    _check_items("as_completed", listed, {ObjectRef})
    timeout = check_timeout(timeout)
    return _as_completed(dict.fromkeys(listed), None if timeout is None else time.monotonic() + timeout)


def _as_completed(pending: dict[ObjectRef[T], Any], deadline: float | None) -> Iterator[ObjectRef[T]]:
    ready: Queue[ObjectRef[T]] = Queue()  # a `SimpleQueue` can miss a short timeout, and wait for ever
    try:
        for ref in pending:
            pending[ref] = ref._engine.on_ready(ref, functools.partial(ready.put, ref))
        while pending:
            if ready.empty():
                ref._engine.lend(pending, _left_s(deadline))
            try:
                ref = ready.get(timeout=_left_s(deadline))
            except Empty:
                raise GetTimeoutError(f"as_completed() timed out with {len(pending):,} refs not ready.") from None
            del pending[ref]
            yield ref
    finally:
        for withdraw in filter(None, pending.values()):
            withdraw()


def cancel(
    ray_waitable: ObjectRef[Any] | ObjectRefGenerator[Any], *, force: bool = False, recursive: bool = True
) -> None:
    """Stop a task or call, and those that it started if `recursive`. `force` kills a task's process."""
    ref = ray_waitable.completed() if isinstance(ray_waitable, ObjectRefGenerator) else ray_waitable
    if not isinstance(ref, ObjectRef):
        raise TypeError(f"cancel() takes an ObjectRef, not {_describe(ref)}. To end an actor, use skate.kill().")
    ref._engine.cancel(ref, bool(force), bool(recursive))


def kill(actor: ActorHandle[Any], *, no_restart: bool = True) -> None:
    """End an actor's process at once. Its calls fail, unless it may restart and they may be retried."""
    if not isinstance(actor, ActorHandle):
        raise ValueError(f"kill() takes an actor handle, not {_describe(actor)}. To stop a task, use skate.cancel().")
    actor._skate_actor._engine.kill(actor._skate_actor, bool(no_restart))


def get_actor(name: str, namespace: str | None = None) -> ActorHandle[Any]:
    """Return a handle to the living actor with this name."""
    is_text("name", name)
    engine = running_engine()
    if namespace is None:
        namespace = engine.context().namespace
    is_text("namespace", namespace)
    if found := engine.find_actor(name, namespace):
        return ActorHandle(*found)
    names = [other for space, other in engine.actor_names() if space == namespace]
    raise ValueError(
        f"No living actor is named {name!r} in the namespace {namespace!r}. "
        'An actor ends when its last handle is dropped, unless it has lifetime="detached".'
        + (f" {suggest(name, names[:100])}" if names else "")
    )


def nodes() -> list[dict[str, Any]]:
    """Describe each node of the cluster."""
    return [
        {
            "NodeID": node.id,
            "Alive": node.alive,
            "alive": node.alive,
            "NodeManagerAddress": node.address,
            "NodeManagerHostname": node.hostname,
            "NodeName": node.address,
            "Resources": node.total,
        }
        for node in connected_engine().nodes()
    ]


def cluster_resources() -> dict[str, float]:
    """The resources of all living nodes together."""
    return _add_up(node.total for node in connected_engine().nodes() if node.alive)


def available_resources() -> dict[str, float]:
    """The resources that nothing holds now. Those that are used up are left out."""
    return _add_up(node.available for node in connected_engine().nodes() if node.alive)


def get_gpu_ids() -> list[int] | list[str]:
    """The GPUs assigned to the current task or actor: numbers, unless the node knows them by UUID."""
    gpus = list(running_engine().context().gpus)
    return [int(gpu) for gpu in gpus] if all(gpu.isdigit() for gpu in gpus) else gpus


def _add_up(tables: Iterable[dict[str, float]]) -> dict[str, float]:
    total: dict[str, float] = {}
    for table in tables:
        for name, amount in table.items():
            total[name] = total.get(name, 0.0) + amount
    return total


def _check_items(verb: str, items: list[Any], allowed: set[type]) -> set[type]:
    kinds = set(map(type, items))
    if not kinds <= allowed:
        position = next(position for position, item in enumerate(items) if type(item) not in allowed)
        raise TypeError(f"{verb}() takes ObjectRefs, but item {position} is {_describe(items[position])}.")
    return kinds


def _describe(value: object) -> str:
    return f"a value of type {type(value).__name__}"
