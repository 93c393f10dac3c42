"""What `@skate.remote` makes of a class, and the handles to its instances."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable
from typing import Any, Generic, NoReturn, TypeVar, overload

from skate import _engine
from skate._checks import suggest
from skate._definitions import METHOD_OPTIONS, Code, Interface, Routine
from skate._options import Options, check_options
from skate._refs import ObjectRef
from skate._session import running_engine

__all__ = ["ActorClass", "ActorHandle", "ActorMethod", "exit_actor", "method"]

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


class ActorClass(Generic[T]):
    """Start an instance with `.remote(...)`, after `.options(...)` if need be."""

    def __init__(self, cls: type[T], options: dict[str, Any]) -> None:
        check_options("actor", options)
        self.__ray_actor_class__ = cls
        self.__name__, self.__doc__ = cls.__name__, cls.__doc__
        self._code = Code(cls)
        self._interface = Interface.of(cls)
        self._configure(options)

    def _configure(self, given: dict[str, Any]) -> None:
        self._given = given
        self._options = options = Options.of(given)
        # The interface is replaced only when it must be, because it caches what calls need.
        fields: dict[str, Any] = {
            "max_task_retries": options.max_task_retries,
            "concurrency_groups": tuple(options.concurrency_groups),
            "enable_task_events": options.enable_task_events,
        }
        if any(getattr(self._interface, name) != value for name, value in fields.items()):
            self._interface = dataclasses.replace(self._interface, **fields)

    def options(self, **options: Any) -> ActorClass[T]:
        """Return this class with other options."""
        check_options("actor", options)
        variant = copy.copy(self)
        variant._configure(self._given | options)
        return variant

    def remote(self, /, *args: Any, **kwargs: Any) -> ActorHandle[T]:
        """Start an actor, and return its handle without waiting for it."""
        options, interface = self._options, self._interface
        if options.get_if_exists and options.name is None:
            raise ValueError("get_if_exists needs a name to look for. Pass name=... too.")
        for parameters, declared in interface.methods.values():
            _check_group(interface, parameters.name, declared)
        interface.constructor.check(args, kwargs)
        return ActorHandle(*running_engine().create_actor(self._code, options, interface, args, kwargs))

    def bind(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("Skate does not support ray.dag graphs. Call .remote() and pass the refs on.")

    def __getattr__(self, name: str) -> Any:
        """Class attributes and static methods stay within reach."""
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__ray_actor_class__, name)

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"{self.__name__} is an actor class. Call {self.__name__}.remote(...) instead.")

    def __mro_entries__(self, bases: object) -> NoReturn:
        raise TypeError(
            f"Cannot inherit from the actor class {self.__name__}. "
            "Inherit from the plain class, and put @skate.remote on the subclass."
        )

    def __repr__(self) -> str:
        return f"ActorClass({self.__name__})"


class ActorHandle(Generic[T]):
    """Its attributes are the actor's methods. The actor ends once no handle to it is left and its calls are done."""

    def __init__(self, actor: ObjectRef[Any], interface: Interface) -> None:
        self._skate_actor = actor
        self._skate_interface = interface

    @property
    def _actor_id(self) -> bytes:
        return self._skate_actor._id

    def __getattr__(self, name: str) -> ActorMethod:
        if name.startswith("_skate_"):
            raise AttributeError(name)
        interface = self._skate_interface
        if name not in interface.methods or name in _OWN_PROTOCOLS:
            raise AttributeError(
                f"The actor {interface.class_name} has no method {name!r}. {suggest(name, interface.methods)}"
            )
        if name not in interface.routines:
            interface.routines[name] = _routine(interface, name, {})
        found = vars(self)[name] = ActorMethod(self._skate_actor, interface, interface.routines[name], {})
        return found

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *self._skate_interface.methods})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ActorHandle) and other._actor_id == self._actor_id

    def __hash__(self) -> int:
        return hash(self._actor_id)

    def __reduce__(self) -> tuple[Any, ...]:
        return ActorHandle, (self._skate_actor, self._skate_interface)

    def __repr__(self) -> str:
        return f"Actor({self._skate_interface.class_name}, {self._actor_id.hex()})"


_OWN_PROTOCOLS = frozenset({"__deepcopy__", "__getstate__", "__setstate__"})
"""`copy` and `pickle` look these up on the handle, and must not find the actor's."""


class ActorMethod:
    """One method of one actor."""

    def __init__(self, actor: ObjectRef[Any], interface: Interface, routine: Routine, given: dict[str, Any]) -> None:
        self._actor, self._interface, self._routine, self._given = actor, interface, routine, given

    def options(self, **options: Any) -> ActorMethod:
        """Return this method with other options."""
        check_options("method", options)
        _check_group(self._interface, self._routine.name, options)
        given = self._given | options
        routine = _routine(self._interface, str(self._routine.target), given)
        return ActorMethod(self._actor, self._interface, routine, given)

    def remote(self, /, *args: Any, **kwargs: Any) -> Any:
        """Send a call, and return a ref to its result without waiting for it."""
        routine = self._routine
        routine.parameters.check(args, kwargs)
        return self._actor._engine.call(self._actor, routine, args, kwargs)

    def bind(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("Skate does not support ray.dag graphs. Call .remote() and pass the refs on.")

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        name = self._routine.target
        raise TypeError(f"{name} is an actor's method. Call handle.{name}.remote(...) instead.")


def _routine(interface: Interface, name: str, given: dict[str, Any]) -> Routine:
    parameters, declared = interface.methods[name]
    inherited = {"max_task_retries": interface.max_task_retries, "enable_task_events": interface.enable_task_events}
    return Routine(name, parameters, Options.of(inherited | declared | given))


def _check_group(interface: Interface, method_name: str, options: dict[str, Any]) -> None:
    group = options.get("concurrency_group")
    if group is not None and group not in interface.concurrency_groups:
        raise ValueError(
            f"{method_name} uses the concurrency group {group!r}, which its actor lacks. "
            f"Declare it with concurrency_groups={{{group!r}: size}}."
        )


@overload
def method(function: F, /) -> F: ...
@overload
def method(**options: Any) -> Callable[[F], F]: ...
def method(function: F | None = None, /, **options: Any) -> F | Callable[[F], F]:
    """Give an actor's method its default options."""
    check_options("method", options)

    def decorate(function: F) -> F:
        setattr(getattr(function, "__func__", function), METHOD_OPTIONS, options)
        return function

    return decorate if function is None else decorate(function)


def exit_actor() -> NoReturn:
    """End the current actor for good. This call, and those still queued, fail with `ActorDiedError`."""
    if _engine.current is None or _engine.current.context().actor_id is None:
        raise TypeError("exit_actor() can only be called inside an actor. To end one from outside, use skate.kill().")
    raise _engine.ActorExit(0)
