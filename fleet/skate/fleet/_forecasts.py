"""Makes one series' forecast from its record, perhaps after new observations and with future regressors."""

from __future__ import annotations

import contextlib
import warnings
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from skate._common.checks import check_count
from skate.fleet import _code as code
from skate.fleet import _rows as rows
from skate.fleet._dates import ORDER, STEPS
from skate.fleet._errors import DataError, FleetError, LibraryVersionWarning
from skate.fleet._grid import Moment, latest, weeks_and_days
from skate.fleet._outputs import ExplosionError, with_interval
from skate.fleet._records import Limits, Record, mismatches, unpickled
from skate.fleet._registry import Version
from skate.fleet._rows import Rows
from skate.fleet._selection import trial_regressors
from skate.fleet._series import filled, known_length, on_grid, to_steps
from skate.fleet._settings import MAX_HORIZON, Layout, Settings, check_level
from skate.fleet.models import Lags, SeasonalNaive, StatsForecast, Values

_IMPORTABLE = "Its code must be importable here, as it was for the fit: add its folder to PYTHONPATH."


class Observed(NamedTuple):
    """One series' part of a table of observations."""

    rows: Rows | None
    first: Moment
    """When the whole table begins."""
    last: Moment
    """When it has its last value."""


def span(observed: Collection[Rows]) -> tuple[Moment, Moment] | None:
    """When these rows begin, and when they have their last value, if they have any."""
    times = [np.stack([one.wall, one.offset])[:, ~np.isnan(one.values[:, 0])] for one in observed]
    if not times or not (known := np.concatenate(times, axis=1)).size:
        return None
    return min(Moment(int(one.wall[0]), int(one.offset[0])) for one in observed), latest(*known)


class Question(NamedTuple):
    key: str
    horizon: int
    level: float
    observations: Observed | None = None
    future: Rows | None = None


class Answer(NamedTuple):
    end: int
    """The tick of the last step that is known, on the grid of forecasts."""
    values: Values
    """Three rows: the forecast, and its lower and upper bounds."""
    model: str


def horizon_and_level(settings: Settings, horizon: int | None, level: float | None) -> tuple[int, float]:
    return (
        settings.method.horizon if horizon is None else check_count("horizon", horizon, 1, MAX_HORIZON),
        settings.method.level if level is None else check_level(level),
    )


def warn_of_libraries(version: Version) -> None:
    if changed := mismatches(version.libraries):
        warnings.warn(changed, LibraryVersionWarning, stacklevel=3)


def rows_by_key(
    table: pa.Table, layout: Layout, settings: Settings, usual_decimal: str | None = "."
) -> dict[str, Rows]:
    """Reads a further table. Where it does not say otherwise, its dates are written as the fleet's own were."""
    if not len(table := rows.tidy(table, layout)):
        return {}
    if layout.target and (settings.options or {}).get("date_format") == ORDER:
        raise DataError("This fleet numbers its table's periods, so it cannot place new ones. Fit it again with them.")
    grid = settings.method.grid
    usual = STEPS if grid.unit == "step" else settings.layout.date_format
    like_ours = replace(layout, date_format=layout.date_format or usual)
    if any((survey := rows.survey(table, like_ours)).times.obstacles.values()):
        survey = rows.survey(table, layout)
    layout = rows.settle(layout, [survey], usual_decimal)
    if (layout.date_format == STEPS) != (grid.unit == "step"):
        raise DataError(f"The column {layout.time!r} must have {'whole numbers' if grid.unit == 'step' else 'dates'}.")
    parsed = rows.parse(table, layout)
    offset = None if parsed["offset"].null_count else parsed["offset"].to_numpy()
    wall, offset = grid.localised(parsed["wall"].to_numpy(), offset)
    parsed = parsed.set_column(1, "wall", [wall]).set_column(2, "offset", [offset])
    return {one.key: one for one in rows.by_series(rows.ordered(parsed))}


@dataclass
class Forecaster:
    """One series. Its model is unpickled only when the stored forecast will not do."""

    version: Version
    name: str
    record: Record
    model: Any = None

    def is_stored(self, question: Question) -> bool:
        method = self.version.settings.method
        is_plain = question.observations is None and question.level == method.level
        return bool(self.record.forecast) and is_plain and question.horizon <= method.horizon

    def answer(self, question: Question) -> Answer:
        if not (grid := self.version.settings.method.grid).wall_zone:
            return self._answer(question)
        # The model's steps follow the wall, which skips an hour in spring and repeats one in autumn.
        end = self.record.end + (len(self._observed(question, recent := self._recent())) - len(recent)) * grid.size
        steps = grid.steps_ahead(end, question.horizon)
        _, values, name = self._answer(question._replace(horizon=int(steps.max()) + 1))
        return Answer(grid.in_utc(end), values[:, steps], name)

    def _answer(self, question: Question) -> Answer:
        record, method = self.record, self.version.settings.method
        if self.is_stored(question):
            stored = np.frombuffer(record.forecast).reshape(3, -1)
            return Answer(record.end, stored[:, : question.horizon], self.name)
        values = self._observed(question, recent := self._recent())
        end, seen = record.end + (len(values) - len(recent)) * method.grid.size, len(recent) - record.lag
        known = max(seen, known_length(values))
        y, X = filled(values[:known])
        lag, future = len(values) - known, None
        if method.regressors and not record.forecast:
            future = filled(np.concatenate([values, self._future(question, end)]))[1]
            future = future if future is None else future[known:]
        # An update changes the model, so it is given to one that no other question uses.
        model = self._loaded(question) if known > seen or self.model is None else self.model
        asked = lag + question.horizon, future, question.level, record.spread, method.season
        limits = _widened(record.limits, y, X, future)
        try:
            if known > seen:
                self._update(model, y[seen:], X if X is None else X[seen:], question)
            else:
                self.model = model
            return Answer(end, with_interval(model, *asked, limits)[:, lag:], self.name)
        except ExplosionError:
            return Answer(
                end, with_interval(SeasonalNaive(method.season).fit(y), *asked, limits)[:, lag:], method.baseline
            )
        except DataError:
            raise
        except Exception as error:
            raise FleetError(f"{self._subject(question)} failed: {error!r:.500}") from error

    def _recent(self) -> Values:
        return np.frombuffer(self.record.recent).reshape(-1, 1 + len(self.version.settings.method.regressors))

    def _update(self, model: Any, y: Values, X: Values | None, question: Question) -> None:
        with contextlib.suppress(NotImplementedError):
            if hasattr(model, "update"):
                model.update(y, X)
                return
        raise DataError(f"{self._subject(question)} cannot take new observations. Fit the fleet again.")

    def _subject(self, question: Question) -> str:
        return f"The model {self.name} of the series {self.version.settings.layout.name(question.key)}"

    def _loaded(self, question: Question) -> Any:
        try:
            doubt = self._other_code(model := unpickled(self.record.model))
        except Exception as error:
            remedy = mismatches(self.version.libraries) or _IMPORTABLE
            raise FleetError(f"{self._subject(question)} cannot be loaded: {error!r:.500}. {remedy}") from error
        if doubt:
            raise FleetError(
                f"{self._subject(question)} was fitted with other code: {doubt}. Restore the code, or fit the fleet "
                "again. A program that imported the code before it was edited, such as a server, must be restarted."
            )
        return model

    def _other_code(self, model: Any) -> str | None:
        """What shows that the code that the model imports is not the code that fitted it."""
        if (imported := self.version.settings.imported) is None:
            is_in_doubt = type(model) not in (Lags, StatsForecast) and not isinstance(model, SeasonalNaive)
        else:
            changed = code.changed(imported.get(self.name, []), model)
            if edited := [name for name, is_edited in changed.items() if is_edited]:
                return f"{edited[0]} has changed"
            # An unedited file may hold what differs harmlessly between processes, such as a path or a counter.
            is_in_doubt = bool(changed)
        if not is_in_doubt or not (stored := self.record.forecast or self.record.trial):
            return None
        again = self._first_forecast()
        is_same = np.allclose(again, np.frombuffer(stored), rtol=1e-4, equal_nan=True)
        is_random = not is_same and not np.array_equal(again, self._first_forecast())
        return None if is_same or is_random else "it no longer gives the forecast that was stored"

    def _first_forecast(self) -> Values:
        """What the fit stored, made again."""
        record, method = self.record, self.version.settings.method
        horizon = record.lag + method.horizon
        X = trial_regressors(self._recent(), horizon) if record.trial else None
        asked = horizon, X, method.level, record.spread, method.season
        try:
            return with_interval(unpickled(record.model), *asked, record.limits)[:, record.lag :].ravel()
        except ExplosionError:
            return np.full(3 * method.horizon, np.inf)

    def _observed(self, question: Question, recent: Values) -> Values:
        """The recent steps and those that have been observed since, up to where the forecast starts."""
        if (given := question.observations) is None:
            return recent
        settings, method, grid = self.version.settings, self.version.settings.method, self.version.settings.method.grid
        # Late values may fill the steps that the fit lacked, unless absent rows would turn those into zeros.
        kept = len(recent) - (0 if method.missing == "zero" else self.record.lag)
        first = self.record.end + (1 + kept - len(recent)) * grid.size
        no_times = np.empty(0, np.int64)
        rows = given.rows or Rows(question.key, no_times, no_times, recent[:0])
        start, end = grid.rows.tick(given.first) if grid.rows else first, given.last if method.ends == "table" else None
        if grid.wall_zone:
            start = min(start, grid.in_utc(first))
        start, new = to_steps(rows, settings, start, end, Counter(), recent)
        at = kept + (start - first) // grid.size
        new, at = new[max(kept - at, 0) :], max(at, kept)
        values = np.full((max(len(recent), at + len(new) if len(new) else 0), recent.shape[1]), np.nan)
        values[: len(recent)] = recent
        np.copyto(values[at : at + len(new)], new, where=~np.isnan(new))
        return values

    def _future(self, question: Question, end: int) -> Values:
        """The steps to forecast, with their regressors and without a target."""
        settings, grid = self.version.settings, self.version.settings.method.grid
        X = np.full((question.horizon, len(settings.layout.regressors)), np.nan)
        ticks = end + np.arange(1, question.horizon + 1) * grid.size
        if given := question.future:
            if (days := grid.rows or grid).unit == "weekday":
                is_open = np.isin(weeks_and_days(given.wall)[1], days.open_days)
                given = Rows(given.key, given.wall[is_open], given.offset[is_open], given.values[is_open])
            untargeted = replace(settings, layout=replace(settings.layout, target=None))
            if grid.wall_zone:  # autumn repeats an hour
                untargeted = replace(untargeted, method=replace(settings.method, duplicates="mean"))
            X, is_absent = on_grid(given, grid.ticks(given.wall, given.offset), ticks[0], len(X), grid, untargeted)
            X = X.copy()
            for at in self.record.promotions:
                X[np.isnan(X[:, at]) & ~is_absent, at] = 0
        is_missing = np.isnan(X)
        if grid.wall_zone:  # and spring skips one
            is_missing[grid.times(ticks).tz_convert(grid.wall_zone).tz_localize(None).asi8 != ticks] = False
        if is_missing.any():
            step, column = np.argwhere(is_missing)[0]
            (time,) = grid.labels(ticks[step : step + 1])
            raise DataError(
                f"The series {settings.layout.name(question.key)} needs the regressor "
                f"{settings.layout.regressors[column]!r} at {time}. "
                "Give every step of the horizon in `future` (--future)."
            )
        return np.insert(X, 0, np.nan, axis=1)


def _widened(limits: Limits | None, y: Values, X: Values | None, future: Values | None) -> Limits | None:
    """With room for what has been observed since the fit, and for regressors that are larger than they have been."""
    if limits is None:
        return None
    peak = np.fmax.reduce(np.abs(y), initial=limits.peak)
    if X is not None and future is not None:
        before, after = np.abs(X).max(axis=0), np.abs(future).max(axis=0)
        peak *= np.max(after[before > 0] / before[before > 0], initial=1)
    return Limits(float(peak), limits.length, limits.is_never_negative and not (y < 0).any())
