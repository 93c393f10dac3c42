"""Finds the part of a value that cannot be pickled, and the variables that lead to it."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import NamedTuple

from skate._wire.pickling import picklable

_CHILDREN_EXAMINED = 10_000


class Culprit(NamedTuple):
    value: object
    name: str
    """The innermost variable, attribute or key."""
    parent: object
    path: str


def find_culprits(value: object, name: str, depth: int = 12) -> Iterator[Culprit]:
    """Yield the innermost unpicklable parts of `value`, which is known to be unpicklable."""
    seen: dict[int, object] = {}

    def search(suspect: Culprit, depth: int) -> Iterator[Culprit]:
        seen[id(suspect.value)] = suspect.value
        found = False
        for child_name, step, child in islice(_children(suspect.value), _CHILDREN_EXAMINED if depth else 0):
            if id(child) not in seen and not picklable(child):
                for culprit in search(Culprit(child, child_name, suspect.value, suspect.path + step), depth - 1):
                    found = True
                    yield culprit
        # A function or class only fails through what it refers to. If that was all seen, it merely closes a cycle.
        if not found and (depth == 0 or not isinstance(suspect.value, types.FunctionType | types.MethodType | type)):
            yield suspect

    return search(Culprit(value, name, None, name), depth)


def unpicklable(what: str, parts: Mapping[str, object], error: Exception) -> TypeError:
    """Explain why `what`, made of the named `parts`, failed to pickle."""
    suspects = (find_culprits(part, name) for name, part in parts.items() if not picklable(part))
    culprit = next((culprit for found in suspects for culprit in found), None)
    if culprit is None:
        return TypeError(f"Cannot serialize {what}: {error}")
    kind = type(culprit.value)
    return TypeError(
        f"Cannot serialize {what}: {culprit.path} is a {kind.__module__}.{kind.__qualname__} ({error}). "
        "Create it inside the task or actor, or teach Skate to send it with skate.util.register_serializer()."
    )


def _children(value: object) -> Iterator[tuple[str, str, object]]:
    """Yield each part of `value` as its name, the step that reaches it, and the part."""
    if isinstance(value, types.FunctionType):
        used = {name for code in _nested_code(value.__code__) for name in code.co_names}
        scope = {name: value.__globals__[name] for name in sorted(used) if name in value.__globals__}
        scope.update(inspect.getclosurevars(value).nonlocals)
        parameters = inspect.signature(value, follow_wrapped=False).parameters.values()
        scope.update({parameter.name: parameter.default for parameter in parameters})
        yield from ((name, f" -> variable {name}", child) for name, child in scope.items())
    elif isinstance(value, types.MethodType):
        yield from (("self", ".__self__", value.__self__), (value.__name__, "", value.__func__))
    elif isinstance(value, functools.partial):
        yield from ((name, f".{name}", getattr(value, name)) for name in ("func", "args", "keywords"))
    elif isinstance(value, dict):
        yield from ((str(key), f"[{key!r}]", child) for key, child in value.items())
    elif isinstance(value, list | tuple | set | frozenset):
        yield from ((str(index), f"[{index}]", child) for index, child in enumerate(value))
    else:
        for name, child in getattr(value, "__dict__", {}).items():
            if name not in ("__dict__", "__weakref__", "_abc_impl"):
                yield name, f".{name}", getattr(child, "__func__", child) if isinstance(value, type) else child
        for base in value.__bases__ if isinstance(value, type) else [type(value)]:
            yield base.__name__, f" -> class {base.__name__}", base


def _nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested_code(constant)
