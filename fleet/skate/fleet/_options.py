"""The options of a fit that a fleet remembers, with their defaults and their checks."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from skate._common.checks import check_choice, check_count
from skate.fleet._candidates import listed
from skate.fleet._dates import ISO, STEPS
from skate.fleet._grid import Grid, parse_freq
from skate.fleet._registry import INDEX, opened
from skate.fleet._settings import MAX_HORIZON, Layout, Settings, check_level
from skate.fleet._sources import FileOptions

_OWN_MODELS = "your own"
"""What is remembered of models that are objects. A stored copy would keep fitting with the code of long ago."""


@dataclasses.dataclass
class Options:
    id: str | Sequence[str] = "unique_id"
    time: str = "ds"
    target: str = "y"
    regressors: str | Sequence[str] = ()
    models: Any = None
    season: int | None = None
    horizon: int | None = None
    level: float = 80
    windows: int = 2
    min_length: int = 8
    freq: str | int | None = None
    missing: str | None = None
    duplicates: str = "error"
    ends: str | None = None
    date_format: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    skip_rows: int = 0
    sheet: str | int | None = None

    def __post_init__(self) -> None:
        self.id, self.regressors = _names(self.id), _names(self.regressors)
        if not self.id or not all(isinstance(name, str) and name for name in (self.target, *self.layout.columns)):
            raise TypeError(f"id, time, target and regressors must be names of columns, not {[*self.layout.columns]}.")
        if isinstance(self.models, str) and self.models == _OWN_MODELS:
            raise ValueError(
                "This fleet was fitted with models of your own. Pass them again as models=, or name others."
            )
        self.season = None if self.season is None else check_count("season", self.season, 1)
        self.horizon = None if self.horizon is None else check_count("horizon", self.horizon, 1, MAX_HORIZON)
        self.level, self.windows = check_level(self.level), check_count("windows", self.windows, 0, 1000)
        self.min_length = check_count("min_length", self.min_length, 1)
        self.skip_rows = check_count("skip_rows", self.skip_rows, 0)
        if not self.windows and len(listed(self.models)) > 1:
            raise ValueError("Choosing among several models takes a backtest, so windows must be at least 1.")
        check_choice("missing", self.missing, (None, "interpolate", "zero", "error"))
        check_choice("duplicates", self.duplicates, ("error", "sum", "mean"))
        check_choice("ends", self.ends, (None, "table", "own"))
        check_choice("decimal", self.decimal, (None, ".", ","))
        if self.freq is not None:
            parse_freq(self.freq)
            self.freq = str(self.freq)

    @property
    def layout(self) -> Layout:
        names = _names(self.id), self.time, self.target, _names(self.regressors)
        return Layout(*names, self.date_format, self.decimal, normalises_ids=True)

    @property
    def file(self) -> FileOptions:
        return FileOptions(self.encoding, self.delimiter, self.skip_rows, self.sheet)

    def season_on(self, grid: Grid) -> int:
        """Where some days are closed, a season that is evidently in calendar days still means its weeks or its year."""
        if self.season and self.season in (7, 14, 28, 364, 365) and grid.unit == "weekday" and grid.size == 1:
            return self.season // 7 * len(grid.open_days)
        return self.season or grid.season

    def to_remember(self, names: Iterable[str]) -> dict[str, Any]:
        """These options, as JSON gives them back."""
        are_named = all(isinstance(model, str) for model in listed(self.models))
        plain = {
            "id": [*self.id],
            "regressors": [*self.regressors],
            "models": listed(self.models) if are_named else _OWN_MODELS,
        }
        # A sheet's place, unlike its name, may be another sheet's in the next workbook.
        names = [name for name in names if name != "sheet" or isinstance(self.sheet, str)]
        return {name: plain.get(name, getattr(self, name)) for name in names}


REMEMBERED = tuple(field.name for field in dataclasses.fields(Options))


def _names(given: str | Sequence[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


def remembered(folder: Path) -> dict[str, Any]:
    """The options that the folder's current version was given, if it has one."""
    if not (folder / INDEX).exists():
        return {}
    with opened(folder) as index:
        if index.current() is None:
            return {}
        settings = index.version().settings
    return _of_format_1(settings) if settings.options is None else settings.options


def _of_format_1(settings: Settings) -> dict[str, Any]:
    """It does not record which were given, so these are the ones that differ from its defaults."""
    layout, method = settings.layout, settings.method
    are_named = all("season" in model["params"] for model in method.models)
    found = {
        "id": (list(layout.ids), None),
        "time": (layout.time, None),
        "target": (layout.target, None),
        "regressors": (list(layout.regressors), []),
        "models": ([model["name"] for model in method.models] if are_named else _OWN_MODELS, ["theta"]),
        "season": (method.season, 1),
        "horizon": (method.horizon, method.season),
        "level": (method.level, 80),
        "windows": (method.windows, 2),
        "min_length": (method.min_length, 8),
        "freq": (str(method.grid) if method.grid.rounds else None, None),
        "missing": (method.missing, "interpolate"),
        "duplicates": (method.duplicates, "error"),
        "date_format": (None if layout.date_format in (ISO, STEPS) else layout.date_format, None),
        "decimal": (layout.decimal, None),
    }
    return {name: value for name, (value, default) in found.items() if value != default}


def describe_options(options: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in options.items())
