"""Pieces of the messages and files that users read."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Iterable

_FORMULA = re.compile(r"(?![+-]\d*\.?\d+(e[+-]?\d+)?\Z)(\s*[=+@-]|[\t\r])")


def spreadsheet_text(text: str) -> str:
    """Text for a cell of a CSV file. An apostrophe goes before what a spreadsheet would run as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def printable(text: str) -> str:
    """One line that cannot steer a terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def hint(name: str, valid: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence to append, with its leading space, if `name` looks like a misspelling."""
    return "".join(f" Did you mean {near!r}?" for near in difflib.get_close_matches(name, valid, 1, cutoff))


def suggest(name: str, valid: Collection[str]) -> str:
    """A sentence that names the valid word nearest to `name`, or else all of them."""
    return hint(name, valid).lstrip() or f"The choices are: {', '.join(sorted(valid)) or 'none'}."
