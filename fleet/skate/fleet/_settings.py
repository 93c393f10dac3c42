"""What a version of a fleet records about how its table was read and its models were fitted."""

from __future__ import annotations

import unicodedata
from typing import Any

import msgspec

from skate._common.checks import check_amount
from skate.fleet._code import Imported
from skate.fleet._grid import DAY, Grid

MAX_HORIZON = 10_000
OUTPUT_COLUMNS = ("forecast", "lower", "upper", "model")
SEPARATOR = "\x1f"
"""It joins the values of several id columns into a series' key."""


class Layout(msgspec.Struct, frozen=True):
    """A long table's columns, and how its text is read."""

    ids: tuple[str, ...]
    time: str
    target: str | None
    """None in a table of future regressors."""
    regressors: tuple[str, ...] = ()
    date_format: str | None = None
    decimal: str | None = None
    normalises_ids: bool = False
    """Whether ids lose their surrounding spaces and take Unicode's composed form. In format 1 they do not."""

    @property
    def numbers(self) -> tuple[str, ...]:
        return self.regressors if self.target is None else (self.target, *self.regressors)

    def split(self, key: str) -> list[str]:
        return key.split(SEPARATOR, len(self.ids) - 1)

    def name(self, key: str) -> str:
        """A series, as a message calls it."""
        return ", ".join(f"{column}={value!r}" for column, value in zip(self.ids, self.split(key), strict=True))

    @property
    def columns(self) -> tuple[str, ...]:
        return *self.ids, self.time, *self.numbers


class Method(msgspec.Struct, frozen=True):
    """With a series' own data, this is all that its model depends on."""

    models: list[dict[str, Any]]
    grid: Grid
    regressors: tuple[str, ...]
    season: int
    horizon: int
    level: float
    windows: int
    min_length: int
    missing: str
    duplicates: str
    ends: str = "own"
    """Whether forecasts start where the "table" ends, or at each series' "own" end."""

    @property
    def patience(self) -> int:
        """The most steps that any series may be idle for without counting as inactive."""
        return 4 if self.grid.length > DAY else max(4, 2 * self.season)

    @property
    def baseline(self) -> str:
        return "seasonal_naive" if self.season > 1 else "naive"


class Settings(msgspec.Struct, frozen=True):
    layout: Layout
    id_types: tuple[str, ...]
    """The names of the id columns' Arrow types."""
    method: Method
    options: dict[str, Any] | None = None
    """Those that the user gave, for the next fit. Format 1 has none."""
    imported: dict[str, list[Imported]] | None = None
    """For each candidate, the user's code that its pickles refer to. Format 1 has none."""
    filled: dict[str, int] = {}
    """As in `Status`."""

    @property
    def asks_about_gaps(self) -> bool:
        return self.options is not None and "missing" not in self.options


def normal_id(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip())


def check_level(level: object) -> float:
    if not 1 <= (percent := check_amount("level", level)) < 100:
        raise ValueError(f"level is a percentage, such as 80, from 1 to below 100. It is {level!r}.")
    return percent
