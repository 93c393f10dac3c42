"""Checks of options, and the import of packages that come with an extra."""

from __future__ import annotations

import importlib
import numbers
from collections.abc import Collection
from types import ModuleType


def require(module: str, extra: str | None = "train") -> ModuleType:
    """Import a module that an extra installs or, with `extra=None`, one that the user installs by name."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        if error.name != package:
            raise
        remedy = f"`pip install {package}`" + (f', or `pip install ".[{extra}]"` in a clone of Skate' if extra else "")
        raise ModuleNotFoundError(
            f"This needs {package}, which is not installed. Run {remedy}.", name=package
        ) from None


def check_type(name: str, value: object, kinds: type | tuple[type, ...], wanted: str) -> None:
    if not isinstance(value, kinds):
        raise TypeError(f"{name} must be {wanted}, not {value!r}.")


def check_count(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value!r}.")


def check_amount(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if not 0 <= float(value) < float("inf"):
        raise ValueError(f"{name} must be finite and at least 0, not {value!r}.")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if not any(value == choice for choice in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def check_folder_name(name: str, value: object) -> None:
    """Refuse a name that would lead out of its parent folder."""
    check_type(name, value, str, "a string")
    parts = str(value).split("/")
    if "\0" in str(value) or any(part in ("", ".", "..") for part in parts):
        raise ValueError(f"{name} must be the name of a folder, without '..' or a leading '/', not {value!r}.")


def refuse(name: str, remedy: str) -> ValueError:
    return ValueError(f"Skate does not support {name}. {remedy}")
