"""Teaches Skate to send values that pickle cannot, and finds out which those are."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TextIO, TypeVar

from skate._checks import is_count
from skate._wire.culprits import find_culprits
from skate._wire.pickling import custom_reducers, picklable
from skate.actor import ActorClass
from skate.remote_function import RemoteFunction

T = TypeVar("T")


def register_serializer(cls: type[T], *, serializer: Callable[[T], Any], deserializer: Callable[[Any], T]) -> None:
    """From this process, send each instance of exactly `cls` as `serializer(instance)` and `deserializer`."""
    if not isinstance(cls, type):
        raise TypeError(f"cls must be a class, not {cls!r}.")
    if cls in (type(None), bool, int, float, str, bytes, bytearray, tuple, list, dict, set, frozenset):
        raise ValueError(f"Pickle never asks how to send a {cls.__name__}. Register a class of your own.")
    for name, function in (("serializer", serializer), ("deserializer", deserializer)):
        if not callable(function):
            raise TypeError(f"{name} must be a function, not {function!r}.")
    custom_reducers[cls] = lambda value: (deserializer, (serializer(value),))


def deregister_serializer(cls: type) -> None:
    """Go back to pickling `cls`. It need not have been registered."""
    custom_reducers.pop(cls, None)


@dataclass(frozen=True)
class FailureTuple:
    """A value that cannot be sent, the variable that holds it, and the way there."""

    obj: object = field(compare=False)
    name: str
    parent: object = field(compare=False)
    path: str


def inspect_serializability(
    base_obj: Any, name: str | None = None, depth: int = 3, print_file: TextIO | None = None
) -> tuple[bool, set[FailureTuple]]:
    """Print and return whether `base_obj` can be sent, and which parts cannot, looking up to `depth` levels down."""
    is_count(0)("depth", depth)
    if isinstance(base_obj, RemoteFunction | ActorClass):
        base_obj = base_obj._code.target
    name = name or getattr(base_obj, "__name__", None) or type(base_obj).__name__
    if picklable(base_obj):
        print(f"{name} can be serialized.", file=print_file)
        return True, set()
    failures = [FailureTuple(*culprit) for culprit in find_culprits(base_obj, name, depth)]
    failures = failures or [FailureTuple(base_obj, name, None, name)]
    print(f"{name} cannot be serialized:", file=print_file)
    for failure in failures:
        kind = type(failure.obj)
        print(f"  {failure.path} is a {kind.__module__}.{kind.__qualname__}", file=print_file)
    return False, set(failures)
