"""The errors and the warning that users may catch."""

from __future__ import annotations

import json


class FleetError(Exception):
    """A fleet's folder cannot be used, or one of its models cannot be loaded or run."""


class DataError(FleetError, ValueError):
    """A table cannot be read without guessing, or lacks what a forecast needs."""


class UnknownSeriesError(FleetError, LookupError):
    """The fleet has no series with this id."""


class LibraryVersionWarning(UserWarning):
    """A model was fitted with other versions of its libraries than are installed."""


def option(name: str, value: str | int = "...") -> str:
    """An option as both Python and the command line spell it."""
    return f"{name}={json.dumps(value)} (--{name.replace('_', '-')} {value})"
