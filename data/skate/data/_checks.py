"""Checks for arguments, with errors that name the argument and the remedy."""

from __future__ import annotations

import difflib
import importlib
import numbers
from collections.abc import Collection, Iterable, Mapping
from typing import Any


def check_count(name: str, value: Any, least: int = 1, *, optional: bool = False) -> None:
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def names(what: str, given: Any, *, may_be_empty: bool = False) -> tuple[str, ...]:
    """One column's name, or several."""
    listed = (given,) if isinstance(given, str) or not isinstance(given, Iterable) else tuple(given)
    if not all(isinstance(name, str) for name in listed):
        raise TypeError(f"{what} must be a column's name or a list of names, not {given!r}.")
    if len(set(listed)) < len(listed):
        raise ValueError(f"{what} names a column twice: {list(listed)}.")
    if not (listed or may_be_empty):
        raise ValueError(f"{what} must name at least one column.")
    return listed


def check_columns(wanted: Iterable[str], present: Collection[str]) -> None:
    for name in wanted:
        if name not in present:
            nearest = difflib.get_close_matches(name, present, n=1)
            hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
            raise MissingColumnError(f"There is no column {name!r}. The columns are {list(present)}.{hint}")


class MissingColumnError(KeyError, ValueError):
    """Programs catch either."""

    def __str__(self) -> str:
        return str(self.args[0])


def refuse(function: str, options: Mapping[str, Any]) -> None:
    if given := [name for name, value in options.items() if value is not None]:
        raise TypeError(f"{function}() does not support the option {given[0]!r}. See docs/data.md for those it has.")


def optional_module(name: str, package: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ImportError(f"This needs the package {package}. Run `pip install {package}`.") from error
