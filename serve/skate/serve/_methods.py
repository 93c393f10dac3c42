"""Tells a method from a plain function, where a decorator saw it before its class existed."""

from __future__ import annotations

from collections.abc import Callable


def class_name(function: Callable[..., object]) -> str:
    """Of the class in whose body the function was defined, or "" if there is none."""
    scope = function.__qualname__.rpartition(".")[0].rpartition(".")[2]
    return "" if scope == "<locals>" else scope


def base_named(cls: type, name: str) -> type | None:
    """By name, since a class that has been pickled loses the rest of its qualified name."""
    return next((base for base in cls.__mro__ if base.__name__ == name), None)
