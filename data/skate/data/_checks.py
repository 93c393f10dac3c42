"""Checks of columns' names, and of the options that datasets lack."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from skate._common.text import hint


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
            raise MissingColumnError(
                f"There is no column {name!r}. The columns are {list(present)}.{hint(name, present)}"
            )


class MissingColumnError(KeyError, ValueError):
    """Programs catch either."""

    def __str__(self) -> str:
        return str(self.args[0])


def refuse(function: str, options: Mapping[str, Any]) -> None:
    if given := [name for name, value in options.items() if value is not None]:
        raise TypeError(f"{function}() does not support the option {given[0]!r}. See docs/data.md for those it has.")
