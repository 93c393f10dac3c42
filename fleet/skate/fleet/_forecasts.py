"""Makes one series' forecast from its record, perhaps after new observations and with future regressors."""

from __future__ import annotations

import contextlib
import pickle
import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from skate._common.checks import check_count
from skate.fleet import _cells as cells
from skate.fleet import _rows as rows
from skate.fleet._errors import DataError, FleetError, LibraryVersionWarning
from skate.fleet._records import Record, mismatches
from skate.fleet._registry import Version
from skate.fleet._rows import Rows
from skate.fleet._selection import with_interval
from skate.fleet._series import check_missing, filled, on_grid
from skate.fleet._settings import MAX_HORIZON, Layout, Settings, check_level
from skate.fleet.models import Values


class Question(NamedTuple):
    key: str
    horizon: int
    level: float
    observations: Rows | None = None
    future: Rows | None = None


class Answer(NamedTuple):
    end: int
    """The tick of the last step that is known."""
    values: Values
    """Three rows: the forecast, and its lower and upper bounds."""


def horizon_and_level(settings: Settings, horizon: int | None, level: float | None) -> tuple[int, float]:
    return (
        settings.method.horizon if horizon is None else check_count("horizon", horizon, 1, MAX_HORIZON),
        settings.method.level if level is None else check_level(level),
    )


def warn_of_libraries(version: Version) -> None:
    if changed := mismatches(version.libraries):
        warnings.warn(changed, LibraryVersionWarning, stacklevel=3)


def rows_by_key(
    table: pa.Table, layout: Layout, settings: Settings, trims_ids: bool = False, usual_decimal: str | None = "."
) -> dict[str, Rows]:
    """Reads a further table. Where it does not say otherwise, its dates are written as the fleet's own were."""
    usual = settings.layout.date_format
    if not layout.date_format and usual and usual != cells.STEPS:
        like_ours = msgspec.structs.replace(layout, date_format=usual)
        if not any(rows.survey(rows.tidy(table, like_ours, trims_ids), like_ours).dates.values()):
            layout = like_ours
    if not len(table := rows.tidy(table, layout, trims_ids)):
        return {}
    survey = rows.survey(table, layout)
    layout, grid = rows.settle(layout, [survey], usual_decimal), settings.method.grid
    if rows.has_dates(layout, survey.time_type) == (grid.unit == "step"):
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
        record, method = self.record, self.version.settings.method
        if self.is_stored(question):
            return Answer(record.end, np.frombuffer(record.forecast).reshape(3, -1)[:, : question.horizon])
        y, X = self._observed(question)
        end = record.end + len(y) * method.grid.size
        future = self._future(question, end) if method.regressors else None
        # An update changes the model, so it is given to one that no other question uses.
        model = self._loaded(question) if len(y) or self.model is None else self.model
        try:
            if len(y):
                self._update(model, y, X, question)
            else:
                self.model = model
            values = with_interval(model, question.horizon, future, question.level, record.spread, method.season)
        except DataError:
            raise
        except Exception as error:
            raise FleetError(f"{self._subject(question)} failed: {error!r:.500}") from error
        return Answer(end, values)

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
            return pickle.loads(self.record.model)
        except Exception as error:
            remedy = mismatches(self.version.libraries) or "Its code must be importable here, as it was for the fit."
            raise FleetError(f"{self._subject(question)} cannot be loaded: {error!r:.500}. {remedy}") from error

    def _observed(self, question: Question) -> tuple[Values, Values | None]:
        """The steps after the fit, up to the last with a value."""
        if (given := question.observations) is None:
            return np.empty(0), None
        settings, method = self.version.settings, self.version.settings.method
        first = self.record.end + method.grid.size
        new = on_grid(given, method.grid.ticks(given.wall, given.offset), first, settings)
        check_missing(question.key, new, first, settings)
        if method.missing != "zero":
            new = new[: np.flatnonzero(~np.isnan(new[:, 0])).max(initial=-1) + 1]
        recent = np.frombuffer(self.record.recent).reshape(-1, new.shape[1])
        y, X = filled(np.concatenate([recent, new]), method.missing)
        return y[len(recent) :], None if X is None else X[len(recent) :]

    def _future(self, question: Question, end: int) -> Values:
        settings, grid = self.version.settings, self.version.settings.method.grid
        X = np.full((question.horizon, len(settings.layout.regressors)), np.nan)
        if given := question.future:
            untargeted = msgspec.structs.replace(settings, layout=msgspec.structs.replace(settings.layout, target=None))
            found = on_grid(given, grid.ticks(given.wall, given.offset), end + grid.size, untargeted)[: len(X)]
            X[: len(found)] = found
        if (is_missing := np.isnan(X)).any():
            step, column = np.argwhere(is_missing)[0]
            (time,) = grid.labels(np.array([end + (step + 1) * grid.size]))
            raise DataError(
                f"The series {settings.layout.name(question.key)} needs the regressor "
                f"{settings.layout.regressors[column]!r} at {time}. "
                "Give every step of the horizon in `future` (--future)."
            )
        return X
