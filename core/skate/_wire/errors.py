"""Copies exceptions without running their constructors.

Plain pickle calls `cls(*error.args)`, which fails or garbles the message whenever a constructor takes anything
else. It also drops the chain of causes, and gives up altogether over one field that cannot be pickled.
"""

from __future__ import annotations

import builtins
import contextlib
import types
from collections.abc import Callable
from typing import Any, TypeVar

E = TypeVar("E", bound=BaseException)

_CHAIN_DEPTH = 20


def clone_as(cls: type[E], error: BaseException) -> E:
    """Copy `error` into an instance of `cls`, a subclass of its class."""
    args, fields = _parts(error)
    return _assemble(cls, args, fields | _links(error))


class Portable:
    """Pickles as a copy of `error`. Fields that do not pass `survives` are replaced by their repr."""

    def __init__(
        self, error: BaseException, survives: Callable[[object], bool] = lambda _: True, depth: int = _CHAIN_DEPTH
    ) -> None:
        self._error, self._survives, self._depth = error, survives, depth

    def __reduce__(self) -> tuple[Any, ...]:
        error = self._error
        links = {name: self._carry(value) for name, value in _links(error).items()}
        pickles_itself = any(
            isinstance(getattr(type(error), name), types.FunctionType) for name in ("__reduce__", "__reduce_ex__")
        )
        if pickles_itself and self._survives(error):
            return _with_fields, (error, links)
        args, fields = _parts(error)
        fields = {name: self._carry(value) for name, value in fields.items()}
        return _assemble, (type(error), self._carry(args), fields | links)

    def _carry(self, value: Any) -> Any:
        if isinstance(value, BaseException):
            if self._depth == 0:
                return None
            if not self._survives(type(value)):
                value = Exception(_describe(value))
            return Portable(value, self._survives, self._depth - 1)
        if type(value) in (list, tuple) and (any(isinstance(item, BaseException | list | tuple) for item in value)):
            return type(value)(map(self._carry, value))
        if self._survives(value):
            return value
        return tuple(map(self._carry, value)) if type(value) is tuple else _describe(value)


def _describe(value: object) -> str:
    try:
        return repr(value)
    except Exception:
        return object.__repr__(value)


def _builtin_base(cls: type[BaseException]) -> Any:
    """The built-in class that gives instances of `cls` their layout."""
    base: Any = cls
    while base.__module__ != "builtins" or base.__name__ not in vars(builtins):
        base = base.__base__
    return base


def _parts(error: BaseException) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Split an exception into the arguments of its built-in base, and the fields to set afterwards."""
    base = _builtin_base(type(error))
    _, args, *state = base.__reduce__(error)
    fields = {**(state[0] or {} if state else {}), "args": error.args}
    if hasattr(base, "exceptions"):
        args = (base.message.__get__(error), base.exceptions.__get__(error))
    for cls in type(error).__mro__:
        if "__slots__" in vars(cls):
            slots = [name for name, slot in vars(cls).items() if isinstance(slot, types.MemberDescriptorType)]
            fields.update({name: getattr(error, name) for name in slots if hasattr(error, name)})
    return args, fields


def _links(error: BaseException) -> dict[str, Any]:
    context = None if error.__context__ is error.__cause__ else error.__context__
    return {"__cause__": error.__cause__, "__context__": context, "__suppress_context__": error.__suppress_context__}


def _assemble(cls: type[E], args: tuple[Any, ...], fields: dict[str, Any]) -> E:
    base = _builtin_base(cls)
    error: E = base.__new__(cls, *args)
    with contextlib.suppress(TypeError):  # a subclass may have given its base other arguments than it takes
        base.__init__(error, *args)
    return _with_fields(error, fields)


def _with_fields(error: E, fields: dict[str, Any]) -> E:
    for name, value in fields.items():
        with contextlib.suppress(AttributeError):  # a read-only property
            object.__setattr__(error, name, value)
    return error
