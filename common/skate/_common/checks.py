"""Checks of arguments, with errors that name the argument and what it may be."""

from __future__ import annotations

import math
import numbers
from collections.abc import Collection
from typing import Any


def check_type(name: str, value: object, kinds: type | tuple[type, ...], wanted: str) -> None:
    if not isinstance(value, kinds):
        raise TypeError(f"{name} must be {wanted}, not {value!r}.")


def check_count(name: str, value: object, least: int = 1, most: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if int(value) < least or (most is not None and int(value) > most):
        bounds = f"at least {least}" if most is None else f"from {least} to {most:,}"
        raise ValueError(f"{name} must be {bounds}, not {value}.")
    return int(value)


def check_optional_count(name: str, value: object, least: int = 1) -> None:
    if value is not None:
        check_count(name, value, least)


def check_amount(name: str, value: object) -> float:
    if not 0 <= (amount := _number(name, value)) < math.inf:
        raise ValueError(f"{name} must be finite and at least 0, not {value!r}.")
    return amount


def check_above(name: str, value: object, bound: float) -> float:
    if not bound < (amount := _number(name, value)) < math.inf:
        raise ValueError(f"{name} must be {'finite and ' * (amount > bound)}above {bound}, not {value!r}.")
    return amount


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if not any(value == choice for choice in choices):  # the value need not be hashable
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def check_folder_name(name: str, value: object) -> None:
    """Refuse a name that would lead out of its parent folder."""
    check_type(name, value, str, "a string")
    parts = str(value).split("/")
    if "\0" in str(value) or any(part in ("", ".", "..") for part in parts):
        raise ValueError(f"{name} must be the name of a folder, without '..' or a leading '/', not {value!r}.")


def unsupported(name: str, remedy: str) -> ValueError:
    return ValueError(f"Skate does not support {name}. {remedy}")


def listed(given: Any) -> list[Any]:
    """For an argument that may be one thing, several, or None."""
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


def _number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    return float(value)
