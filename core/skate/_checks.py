"""Small checks for keyword arguments, with errors that name the argument and the remedy."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

Check = Callable[[str, Any], None]

_LARGEST_AMOUNT = 9e14  # in ten-thousandths, it still fits the 64 bits of a message
_LARGEST_COUNT = 2**63 - 1


def suggest(name: str, valid: Iterable[str]) -> str:
    """A sentence that names the valid word nearest to `name`, or else all of them."""
    import difflib

    choices = sorted(valid)
    if nearest := difflib.get_close_matches(name, choices, n=1, cutoff=0.5):
        return f"Did you mean {nearest[0]!r}?"
    return f"The choices are: {', '.join(choice for choice in choices if not choice.startswith('_'))}."


def check_keywords(
    what: str, given: Mapping[str, Any], checks: Mapping[str, Check], unsupported: Collection[str] = ()
) -> None:
    """Run each keyword's check. None always means the default."""
    for name, value in given.items():
        if name in checks:
            if value is not None:
                checks[name](name, value)
        elif name not in unsupported:
            raise ValueError(f"Unknown {what} {name!r}. {suggest(name, checks)}")
        elif value:
            raise ValueError(f"Skate does not support the {what} {name!r}. See docs/differences.md.")


def is_amount(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    amount = float(value)
    if not 0 <= amount <= _LARGEST_AMOUNT:
        raise ValueError(f"{name} must be between 0 and {_LARGEST_AMOUNT:g}, not {value!r}.")
    if 0 < amount < 0.0001:
        raise ValueError(f"{name} must be 0 or at least 0.0001, not {value!r}.")


def is_count(least: int, most: int = _LARGEST_COUNT) -> Check:
    def check(name: str, value: Any) -> None:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise TypeError(f"{name} must be an integer, not {value!r}.")
        if not least <= int(value) <= most:
            bound = f"at least {least}" if int(value) < least else f"at most {most:,}"
            raise ValueError(f"{name} must be {bound}, not {value}.")

    return check


is_limit = is_count(-1)
"""A count, or -1 for no limit."""


def is_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}.")


def is_text(name: str, value: Any) -> None:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {value!r}.")
    if not value:
        raise ValueError(f"{name} cannot be empty.")
    if value.encode(errors="replace").decode() != value:
        raise ValueError(f"{name} must be valid Unicode, not {value!r}.")


def check_timeout(timeout: float | None) -> float | None:
    """Return a timeout that a lock accepts, where None is for ever."""
    if timeout is None:
        return None
    if not isinstance(timeout, numbers.Real):
        raise TypeError(f"timeout must be a number of seconds or None, not {timeout!r}.")
    if not timeout >= 0:
        raise ValueError(f"timeout must be at least 0, not {timeout}. Use None to wait for ever.")
    return None if timeout > 1e9 else float(timeout)
