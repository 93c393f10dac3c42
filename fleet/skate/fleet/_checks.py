"""Checks of options, and the import of packages that come with the extra."""

from __future__ import annotations

import importlib
import math
import numbers
from collections.abc import Collection
from types import ModuleType


def require(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        if error.name != package:
            raise
        raise ModuleNotFoundError(
            f'skate.fleet needs {package}, which is not installed. Run `pip install ".[fleet]"` in a clone of Skate.',
            name=package,
        ) from None


def check_count(name: str, value: object, least: int, most: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if int(value) < least or (most is not None and int(value) > most):
        bounds = f"at least {least}" if most is None else f"from {least} to {most:,}"
        raise ValueError(f"{name} must be {bounds}, not {value!r}.")
    return int(value)


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if not any(value == choice for choice in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def check_amount(name: str, value: object, may_be_zero: bool = False) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if not 0 <= float(value) < math.inf or not (value or may_be_zero):
        raise ValueError(f"{name} must be {'at least' if may_be_zero else 'above'} 0, not {value!r}.")
    return float(value)


def check_level(level: object) -> float:
    if not 1 <= (percent := check_amount("level", level)) < 100:
        raise ValueError(f"level is a percentage, such as 80, from 1 to below 100. It is {level!r}.")
    return percent
