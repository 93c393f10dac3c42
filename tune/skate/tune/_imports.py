"""Guesses which packages a trainable will import, so that the node can import them once for all trials."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any


def packages_of(trainable: Any) -> set[str]:
    """Those that its code mentions or its module has imported, among other names. A wrong guess costs only time."""
    return {name.partition(".")[0] for name in _names(trainable, set())}


def _names(value: Any, seen: set[int]) -> Iterator[str]:
    if id(value) in seen:
        return
    seen.add(id(value))
    parts: list[Any] = []
    if isinstance(value, functools.partial):
        parts = [value.func]
    elif isinstance(value, type):
        parts = [member for cls in value.__mro__ for member in vars(cls).values() if isinstance(member, FunctionType)]
    elif isinstance(value, CodeType):
        yield from value.co_names
        parts = list(value.co_consts)
    elif isinstance(value, FunctionType):
        parts = [value.__code__]
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # it is empty
                parts.append(cell.cell_contents)
        for each in list(value.__globals__.values()):
            if isinstance(each, ModuleType | type | FunctionType):
                yield each.__name__ if isinstance(each, ModuleType) else str(each.__module__)
    elif isinstance(value, ModuleType):
        yield value.__name__
    for part in parts:
        yield from _names(part, seen)
