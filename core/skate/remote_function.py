"""What `@skate.remote` makes of a function."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, NoReturn, ParamSpec, TypeVar, overload

from skate import _engine
from skate._definitions import Code, Parameters, Routine
from skate._options import Options, check_options
from skate._refs import ObjectRef
from skate._session import running_engine

__all__ = ["RemoteFunction"]

P = ParamSpec("P")
R = TypeVar("R")


class RemoteFunction(Generic[P, R]):
    """Call it with `.remote(...)`, after `.options(...)` if need be."""

    def __init__(self, function: Callable[P, R], options: dict[str, Any]) -> None:
        check_options("task", options)
        self._function = function
        self._given = options
        self._code = code = Code(function)
        self._routine = Routine(code, Parameters(code.name, function), Options.of(options))
        self.__name__, self.__doc__ = code.name, function.__doc__

    def options(self, **options: Any) -> RemoteFunction[P, Any]:
        """Return this function with other options."""
        if "max_calls" in options:
            raise ValueError("max_calls cannot be set in .options(). Set it in @skate.remote(max_calls=...).")
        check_options("task", options)
        variant = copy.copy(self)
        variant._given = self._given | options
        variant._routine = Routine(self._code, self._routine.parameters, Options.of(variant._given))
        return variant

    if TYPE_CHECKING:
        # Python's types cannot say "each parameter, or a ref to it", so the common cases are spelled out.
        @overload
        def remote(self, *args: P.args, **kwargs: P.kwargs) -> ObjectRef[R]: ...
        @overload
        def remote(self, a: ObjectRef[Any], /, *args: Any, **kwargs: Any) -> ObjectRef[R]: ...
        @overload
        def remote(self, a: object, b: ObjectRef[Any], /, *args: Any, **kwargs: Any) -> ObjectRef[R]: ...
        @overload
        def remote(self, a: object, b: object, c: ObjectRef[Any], /, *args: Any, **kwargs: Any) -> ObjectRef[R]: ...

    def remote(self, /, *args: Any, **kwargs: Any) -> Any:  # type: ignore[misc]
        """Start a task, and return a ref to its result without waiting for it."""
        routine = self._routine
        routine.parameters.check(args, kwargs)
        return (_engine.current or running_engine()).submit(routine, args, kwargs)

    def bind(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("Skate does not support ray.dag graphs. Call .remote() and pass the refs on.")

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"{self.__name__} is a remote function. Call {self.__name__}.remote(...) instead.")

    def __repr__(self) -> str:
        return f"RemoteFunction({self.__name__})"
