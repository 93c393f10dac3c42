"""Chooses and fits one series' model, by rolling-origin backtest."""

from __future__ import annotations

import copy
import math
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from skate.fleet import _records as records
from skate.fleet._candidates import Candidate
from skate.fleet._records import Outcome, Record
from skate.fleet._series import Series, filled
from skate.fleet._settings import Method
from skate.fleet.models import Model, SeasonalNaive, Values, normal_interval, seasons_ahead

_LEAST_RECENT, _MOST_RECENT = 48, 1000


class Backtest(NamedTuple):
    mae: float | None = None
    spread: float | None = None
    latest: bytes = b""


def origins(length: int, method: Method) -> list[int]:
    """How many values each window trains on. That is at least half, so a short series has fewer or shorter windows."""
    middle = math.ceil(length / 2)
    steps = [length - window * method.horizon for window in range(method.windows, 0, -1)]
    return [origin for origin in steps if origin >= middle] or ([middle] if steps and middle < length else [])


def fit_series(series: Series, candidates: Sequence[Candidate], method: Method) -> Outcome:
    values = series.values(len(method.regressors))
    known = len(values) if method.missing == "zero" else np.count_nonzero(~np.isnan(values[:, 0]))
    if known < method.min_length:
        return with_baseline(series, method, "short", f"It has {known} values, and min_length is {method.min_length}.")
    errors, tested = [], []
    for candidate in candidates:
        try:
            tested.append((_backtest(candidate.model, values, method), candidate))
        except (Exception, SystemExit) as error:
            errors.append(_describe(candidate, error))
    for test, candidate in sorted(tested, key=lambda pair: pair[0].mae or 0):
        try:
            return _outcome(series, candidate, test, method, "fitted", "\n".join(errors) or None)
        except (Exception, SystemExit) as error:
            errors.append(_describe(candidate, error))
    return with_baseline(series, method, "failed", "\n".join(errors))


def with_baseline(series: Series, method: Method, state: str, error: str) -> Outcome:
    baseline = Candidate(SeasonalNaive(method.season), name=method.baseline)
    test = _backtest(baseline.model, series.values(len(method.regressors)), method)
    return _outcome(series, baseline, test, method, state, error)


def _describe(candidate: Candidate, error: BaseException) -> str:
    last = traceback.extract_tb(error.__traceback__)[-1]
    place = "" if last.filename == __file__ else f" (in {last.name}, line {last.lineno})"
    text = f"{candidate.name}: {type(error).__name__}: {error!s:.500}{place}"
    return text.encode(errors="replace").decode()


def _fitted(template: Model, values: Values, method: Method) -> Model:
    model = copy.deepcopy(template)
    model.fit(*filled(values, method.missing))
    return model


def _backtest(template: Model, values: Values, method: Method) -> Backtest:
    errors, forecast = [], np.empty(0)
    for origin in origins(len(values), method):
        actual, X = filled(values[: origin + method.horizon], method.missing)
        actual = (actual if method.missing == "zero" else values[: len(actual), 0])[origin:]
        forecast = predicted(_fitted(template, values[:origin], method), len(actual), X if X is None else X[origin:])
        errors.append(np.stack([actual - forecast, seasons_ahead(len(actual), method.season)]))
    if not errors:
        return Backtest()
    joined = np.concatenate(errors, axis=1)
    error, variance = joined[:, ~np.isnan(joined[0])]  # which is never empty, since a series ends with a value
    return Backtest(float(np.abs(error).mean()), float(np.sqrt(np.mean(error**2 / variance))), forecast.tobytes())


def _outcome(
    series: Series, candidate: Candidate, test: Backtest, method: Method, state: str, error: str | None
) -> Outcome:
    values = series.values(len(method.regressors))
    model, baseline = _fitted(candidate.model, values, method), SeasonalNaive(method.season)
    spread = baseline.fit(filled(values, method.missing)[0]).spread if test.spread is None else test.spread
    content, libraries = records.pickled(model)
    record = Record(
        end=series.start + (len(values) - 1) * method.grid.size,
        recent=values[-min(max(_LEAST_RECENT, 4 * method.horizon, 3 * method.season), _MOST_RECENT) :].tobytes(),
        tested=test.latest,
        spread=spread,
        forecast=b""
        if method.regressors
        else with_interval(model, method.horizon, None, method.level, spread, method.season).tobytes(),
        model=content,
    )
    baseline_mae = _backtest(baseline, values, method).mae
    return Outcome(series.key, state, candidate.name, error, test.mae, baseline_mae, libraries, records.encode(record))


def predicted(model: Model, horizon: int, X: Values | None) -> Values:
    forecast = _checked("predict", model.predict(horizon, X if X is None else X.copy()), horizon)
    # Only the baseline of a series without any value may say that it does not know.
    if not np.isfinite(forecast).all() and not isinstance(model, SeasonalNaive):
        raise ValueError("predict() returned NaN or infinity.")
    return forecast


def with_interval(model: Model, horizon: int, X: Values | None, level: float, spread: float, season: int) -> Values:
    """Three rows: the forecast, and its lower and upper bounds."""
    forecast, own = predicted(model, horizon, X), getattr(model, "interval", None)
    if own and (bounds := own(horizon, X, level)) is not None:
        lower, upper = (_checked("interval", bound, horizon) for bound in bounds)
        if np.isfinite(lower + upper).all():
            return np.stack([forecast, lower, upper])
    return np.stack([forecast, *normal_interval(forecast, spread, season, level)])


def _checked(method: str, given: Any, horizon: int) -> Values:
    if (values := np.asarray(given, np.float64)).size != horizon:
        raise ValueError(f"{method}() returned the shape {values.shape}, where {horizon} values were asked for.")
    return values.reshape(horizon)
