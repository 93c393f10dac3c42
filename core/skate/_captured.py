"""Notices when a variable has changed that a function or class of the main script took with it to the workers."""

from __future__ import annotations

import builtins
import contextlib
import dis
import functools
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from operator import is_
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

_MOST_ITEMS = 100
"""In all the containers that are watched, since each call looks at every one."""

Reader = Callable[[], Iterable[Any]]


class Captured:
    """The globals and closure of some code, and what is in the small containers and objects among them."""

    def __init__(self, target: object) -> None:
        self._watched: list[tuple[Reader, list[Any]]] = []
        self._room = _MOST_ITEMS
        seen, found = set(), deque([target])
        while found:
            if id(value := found.popleft()) not in seen:
                seen.add(id(value))
                found += self._visit(value)

    def __bool__(self) -> bool:
        return bool(self._watched)

    def has_changed(self) -> bool:
        for read, before in self._watched:
            now = list(read())
            if len(now) != len(before) or not all(map(is_, now, before)):
                return True
        return False

    def _watch(self, read: Reader) -> list[Any]:
        if values := list(read()):
            self._watched.append((read, values))
        return values

    def _visit(self, value: Any) -> list[Any]:
        """Watch what `value` holds, and return that."""
        kind = type(value)
        if kind is FunctionType:
            return self._visit_function(value) if _is_sent_by_value(value) else []
        if issubclass(kind, type):
            return self._visit_class(value) if _is_sent_by_value(value) else []
        if kind in (staticmethod, classmethod):
            return [value.__func__]
        if kind is functools.partial:
            return [value.func, *value.args, *value.keywords.values()]
        if kind.__module__ in ("skate.remote_function", "skate.actor"):
            return [code.target] if (code := vars(value).get("_code")) else []
        if kind.__module__ in ("argparse", "types") or (kind.__module__ != "builtins" and _is_sent_by_value(kind)):
            return [kind, getattr(value, "__dict__", None)]
        if kind in (dict, list, set, tuple) and len(value) <= self._room:
            self._room -= len(value)
            if kind is tuple:
                return list(value)
            read = (lambda: (*value, *value.values())) if kind is dict else value.__iter__
            self._watched.append((read, items := list(read())))  # even if empty, since it may fill
            return items
        return []

    def _visit_function(self, function: FunctionType) -> list[Any]:
        namespace = function.__globals__
        names = [
            name
            for name in set(_globals_read(function.__code__))
            if not isinstance(namespace.get(name), ModuleType) and (name in namespace or not hasattr(builtins, name))
        ]
        cells = function.__closure__ or ()
        return self._watch(lambda: map(namespace.get, names)) + self._watch(lambda: map(_content, cells))

    def _visit_class(self, cls: type) -> list[Any]:
        # Pickling and `abc` write attributes of their own.
        names = [name for name, value in vars(cls).items() if callable(value) or not name.startswith(("__", "_abc_"))]
        return [*self._watch(lambda: map(vars(cls).get, names)), *cls.__bases__]


def _is_sent_by_value(code: type | FunctionType) -> bool:
    name = code.__module__ or ""
    if name.partition(".")[0] == "skate":
        return False
    if name == "__main__" or name not in sys.modules or "<" in code.__qualname__:
        return True
    return any(f"{name}.".startswith(f"{package}.") for package in cloudpickle.list_registry_pickle_by_value())


def _globals_read(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_read(constant)


def _content(cell: CellType) -> object:
    with contextlib.suppress(ValueError):  # it is not assigned yet
        return cell.cell_contents
    return None
