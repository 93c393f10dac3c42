"""Describes a model and the code that it runs as plain data, which is the same in every process.

The user's own code counts by its instructions and by all that they read: closures, globals and other functions. A
library's code counts by its name.
"""

from __future__ import annotations

import contextlib
import datetime
import dis
import enum
import functools
import hashlib
import importlib.util
import inspect
import json
import os
import sys
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import cloudpickle
import msgspec
import numpy as np

_CHANGING = {"add", "append", "clear", "extend", "pop", "setdefault", "update"}


class Imported(msgspec.Struct, frozen=True):
    """Something in a module of the user's, which a stored model imports and so does not hold."""

    module: str
    name: str
    digest: str
    source: str
    """The digest of the module's file."""


def digest(description: object) -> str:
    return hashlib.blake2b(json.dumps(description).encode(), digest_size=16).hexdigest()


def parameters(value: Any) -> Any:
    """An object's settings. It raises TypeError for what cannot be compared."""
    return _Describer().describe(value)


def code_of(model: object) -> tuple[str, list[Imported]]:
    """A digest of all the code that a model can reach, and what of that a pickle of it would import."""
    describer = _CodeDescriber(type(model).__module__)
    describer.describe(model)
    found: dict[tuple[str, str], str] = {}
    while unread := describer.read.keys() - found.keys():
        found |= {place: describer.define(describer.read[place]) for place in sorted(unread)}
    # What the code itself changes, such as a cache, is its state.
    places = sorted(found.keys() - describer.written)
    imported = [Imported(*place, found[place], _source(place[0])) for place in places if _is_importable(place[0])]
    return digest([sorted(describer.unnamed), [(name, found[module, name]) for module, name in places]]), imported


def changed(imported: list[Imported], model: object) -> dict[str, bool]:
    """The names of those that are not what they were, and for each whether its file has been edited."""
    describer, found = _CodeDescriber(type(model).__module__), {}
    for one in imported:
        if describer.define(getattr(importlib.import_module(one.module), one.name, None)) != one.digest:
            found[f"{one.module}.{one.name}"] = _source(one.module) != one.source
    return found


def _source(module: str) -> str:
    with contextlib.suppress(AttributeError, KeyError, OSError, TypeError):
        return hashlib.blake2b(Path(inspect.getfile(sys.modules[module])).read_bytes(), digest_size=16).hexdigest()
    return ""


def _is_importable(module: str) -> bool:
    sent = cloudpickle.list_registry_pickle_by_value()
    return (
        module != "__main__" and module in sys.modules and not any(f"{module}.".startswith(f"{one}.") for one in sent)
    )


@functools.cache
def _is_library(package: str) -> bool:
    if package == "skate" or package in sys.stdlib_module_names:
        return True
    with contextlib.suppress(ValueError):  # as for a module that was made without a spec
        if package != "__main__" and (spec := importlib.util.find_spec(package)):
            place = Path(spec.origin or next(iter(spec.submodule_search_locations or ()), ""))
            return not {"site-packages", "dist-packages"}.isdisjoint(place.parts)
    return False


@functools.lru_cache(1000)
def _instructions(code: types.CodeType) -> list[tuple[str, Any]]:
    """With those of the functions inside it, and without line numbers or docstrings."""
    steps: list[tuple[str, Any]] = []
    for step in dis.get_instructions(code):
        is_code = isinstance(step.argval, types.CodeType)
        steps += _instructions(step.argval) if is_code else [(step.opname, step.argval)]
    return [*steps, ("ARGUMENTS", code.co_varnames)]


class _Describer:
    def describe(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, str):
            return value
        if isinstance(value, np.ndarray | np.generic):
            is_large = value.size > 100 and value.dtype.kind in "biufM"
            return hashlib.blake2b(value.tobytes()).hexdigest() if is_large else self.describe(value.tolist())
        if isinstance(
            value, float | bytes | range | slice | enum.Enum | os.PathLike | datetime.date | datetime.timedelta
        ):
            return repr(value)
        if isinstance(value, Mapping):
            return {str(key): self.describe(value[key]) for key in sorted(value, key=str)}
        if isinstance(value, list | tuple):
            return list(map(self.describe, value))
        if isinstance(value, set | frozenset):
            return sorted(map(self.describe, value), key=json.dumps)
        if isinstance(value, functools.partial):
            return self.describe([value.func, value.args, value.keywords])
        return self._describe_object(value)

    def _describe_object(self, value: Any) -> Any:
        if inspect.isclass(value) or inspect.isroutine(value) or isinstance(value, np.ufunc):
            return value.__name__
        if hasattr(value, "get_params"):
            return [type(value).__name__, self.describe(value.get_params())]
        if hasattr(value, "__array__"):
            return self.describe(np.asarray(value))
        if not hasattr(value, "__dict__"):
            raise TypeError(f"it holds a {type(value).__name__}")
        return [type(value).__name__, self.describe(vars(value))]


class _CodeDescriber(_Describer):
    """It also follows code. What has a name in a module is described as that name, and noted in `read`."""

    def __init__(self, home: str) -> None:
        self.read: dict[tuple[str, str], Any] = {}
        self.written: set[tuple[str, str]] = set()
        self.unnamed: set[str] = set()
        """The digests of lambdas, closures and local classes."""
        self._home, self._open = home.partition(".")[0], set[int]()

    def define(self, value: Any) -> str:
        """The digest of a global's own content."""
        return digest(self._body(value) if self._is_own_code(value) else self.describe(value))

    def describe(self, value: Any) -> Any:
        if id(value) in self._open:
            return "itself"
        self._open.add(id(value))
        try:
            return super().describe(value)
        finally:
            self._open.remove(id(value))

    def _is_own(self, module: object) -> bool:
        """The model's own package is, even if it is installed."""
        package = str(module).partition(".")[0]
        return package == self._home != "skate" or not _is_library(package)

    def _is_own_code(self, value: Any) -> bool:
        if isinstance(value, types.FunctionType):
            return self._is_own(value.__globals__.get("__name__"))
        return inspect.isclass(value) and self._is_own(value.__module__)

    def _describe_object(self, value: Any) -> Any:
        if self._is_own_code(value):
            module, name = value.__module__, value.__qualname__
            if getattr(sys.modules.get(module), name, None) is value:
                self.read[module, name] = value
                return name
            self.unnamed.add(found := digest(self._body(value)))
            return found
        if inspect.ismodule(value) or inspect.isclass(value):
            return value.__name__
        if inspect.ismethod(value):
            return self.describe([value.__func__, value.__self__])
        if isinstance(value, property | functools.cached_property):
            return self.describe(value.fget if isinstance(value, property) else value.func)
        if wrapped := getattr(value, "__wrapped__", None):  # by a decorator, such as staticmethod or a cache
            return self.describe(wrapped)
        kind, package = self.describe(type(value)), type(value).__module__.partition(".")[0]
        holds_data = self._is_own(package) or package in ("argparse", "skate", "sklearn", "statsforecast", "types")
        with contextlib.suppress(TypeError, RuntimeError):  # as for slots, or a tensor that is on a GPU
            if holds_data or hasattr(value, "state_dict"):
                return [kind, self.describe(vars(value) if holds_data else value.state_dict())]
            if inspect.isroutine(value) or isinstance(value, np.ufunc) or hasattr(value, "__array__"):
                return super()._describe_object(value)
        return kind

    def _body(self, code: Any) -> Any:
        if inspect.isclass(code):
            # Pickling and `abc` write attributes of their own.
            names = [
                name for name, value in vars(code).items() if callable(value) or not name.startswith(("__", "_abc_"))
            ]
            return self.describe([code.__bases__, {name: vars(code)[name] for name in names}])
        steps, cells = _instructions(code.__code__), []
        self._note_globals(code.__globals__, steps)
        for cell in code.__closure__ or ():
            with contextlib.suppress(ValueError):  # it is not assigned yet
                cells.append(cell.cell_contents)
        return self.describe([steps, code.__defaults__, code.__kwdefaults__, cells])

    def _note_globals(self, namespace: dict[str, Any], steps: list[tuple[str, Any]]) -> None:
        modules: list[Any] = []
        for at, (operation, name) in enumerate(steps):
            if operation == "IMPORT_NAME":
                with contextlib.suppress(ImportError):  # one that only workers have
                    target = importlib.util.resolve_name("." * steps[at - 2][1] + name, namespace.get("__package__"))
                    modules += [importlib.import_module(target)] if self._is_own(target) else []
            elif operation in ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL") and name in namespace:
                self.read[place := (namespace["__name__"], name)] = namespace[name]
                if not inspect.ismodule(namespace[name]) and _changes(steps[at : at + 3]):
                    self.written.add(place)
                modules.append(namespace[name])
        attributes = {name for operation, name in steps if operation in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")}
        for module in self._own_modules(modules, attributes):
            self.read |= {(module.__name__, name): vars(module)[name] for name in attributes & vars(module).keys()}

    def _own_modules(self, values: list[Any], attributes: set[str]) -> Iterator[types.ModuleType]:
        """Those among the values, and those that the attributes lead on to."""
        seen = set()
        for value in values:
            if inspect.ismodule(value) and value not in seen and self._is_own(value.__name__):
                seen.add(value)
                values += [vars(value)[name] for name in attributes & vars(value).keys()]
                yield value


def _changes(steps: list[tuple[str, Any]]) -> bool:
    """Whether the instructions assign to the global that the first one names, or change it in place."""
    is_called_on = steps[1][0] in ("LOAD_ATTR", "LOAD_METHOD") and steps[1][1] in _CHANGING
    return is_called_on or steps[0][0] == "STORE_GLOBAL" or steps[-1][0] == "STORE_SUBSCR"
