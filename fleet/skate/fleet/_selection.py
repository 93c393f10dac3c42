"""Chooses and fits one series' model, by rolling-origin backtest."""

from __future__ import annotations

import copy
import math
import traceback
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from skate.fleet import _outputs as outputs
from skate.fleet import _records as records
from skate.fleet._candidates import Candidate
from skate.fleet._records import Limits, Outcome, Record
from skate.fleet._series import Series, filled, is_promotion, known_length
from skate.fleet._settings import Method
from skate.fleet.models import Model, Naive, SeasonalNaive, StatsForecast, Values, _Ridge, seasons_ahead

_LEAST_RECENT, _MOST_RECENT = 48, 1000
_BASELINES = (Naive, SeasonalNaive)


class Backtest(NamedTuple):
    mae: float | None = None
    rmsse: float | None = None
    """The root mean squared error, over that of forecasting each of the series' values by the one before."""
    spread: float | None = None
    latest: bytes = b""


class _History:
    """A series, and what all of its fits and backtests share."""

    def __init__(self, series: Series, method: Method) -> None:
        self.series, self.method = series, method
        self.whole = series.values(len(method.regressors))
        self.values = self.whole[: known_length(self.whole) or None]
        """Without the steps between its last value and the table's end."""
        self.lag = len(self.whole) - len(self.values)
        self.known = (y := self.values[:, 0])[~np.isnan(y)]
        self.limits = Limits(float(np.abs(self.known).max(initial=0)), len(y), bool((self.known >= 0).all()))
        changes = np.diff(self.known)
        self.scale = math.sqrt(changes @ changes / max(len(changes), 1)) or 1.0


def origins(length: int, method: Method) -> list[int]:
    """How many values each window trains on. That is at least half, so a short series has fewer or shorter windows."""
    middle = math.ceil(length / 2)
    steps = [length - window * method.horizon for window in range(method.windows, 0, -1)]
    return [origin for origin in steps if origin >= middle] or ([middle] if steps and middle < length else [])


def fit_series(series: Series, candidates: Sequence[Candidate], method: Method) -> Outcome:
    history = _History(series, method)
    if inactive := _if_inactive(history):
        return inactive
    if (known := len(history.known)) < method.min_length:
        return with_baseline(series, method, "short", f"It has {known} values, and min_length is {method.min_length}.")
    failures, tested = [], []
    for candidate in candidates:
        try:
            tested.append((_backtest(candidate.model, history), candidate))
        except (Exception, SystemExit) as error:
            failures.append((candidate, error))
    for test, candidate in sorted(tested, key=lambda pair: pair[0].rmsse or 0):
        try:
            shortness = _shortness(candidate.model, history)
            notes = "\n".join([*shortness, *(_describe(*failure) for failure in failures)])
            return _outcome(history, candidate, test, "short" if shortness else "fitted", notes or None)
        except (Exception, SystemExit) as error:
            failures.append((candidate, error))
    has_exploded = any(isinstance(error, outputs.ExplosionError) for _, error in failures)
    notes = "\n".join(_describe(*failure) for failure in failures)
    return with_baseline(series, method, "exploded" if has_exploded else "failed", notes)


def with_baseline(series: Series, method: Method, state: str, error: str) -> Outcome:
    history, baseline = _History(series, method), Candidate(SeasonalNaive(method.season), name=method.baseline)
    return _outcome(history, baseline, _backtest(baseline.model, history), state, error)


def _if_inactive(history: _History) -> Outcome | None:
    """A series has stopped if it has had no value for long, or only zeros for twice as long as it ever had before."""
    known, idle = history.known, 0
    if history.limits.is_never_negative and len(known) and not known[-1]:
        sales = np.append(-1, np.flatnonzero(known))
        if (idle := len(known) - 1 - sales[-1]) <= 2 * np.diff(sales).max(initial=0):
            idle = 0
    if idle > history.method.patience:
        level, note = 0.0, f"Its last {idle:,} values are 0."
    elif history.lag > history.method.patience:
        level, note = np.nan, f"It has no value at the last {history.lag:,} steps."
    else:
        return None
    model = Naive().fit(np.array([level]))
    history.lag = 0
    return _stored(history, model, "naive", Backtest(spread=0.0), Backtest(), "inactive", note)


def _shortness(model: Model, history: _History) -> list[str]:
    """A sentence, if the series is too short for this model to have learnt its season."""
    season, length = history.method.season, len(history.values)
    needed = season * (2 if isinstance(model, StatsForecast | _Ridge) else 1)
    if season == 1 or length >= needed:
        return []
    return [f"It has {length} steps, and it takes {needed} to learn a season of {season}."]


def _describe(candidate: Candidate, error: BaseException) -> str:
    last = traceback.extract_tb(error.__traceback__)[-1]
    place = "" if last.filename == outputs.__file__ else f" (in {last.name}, line {last.lineno})"
    text = f"{candidate.name}: {type(error).__name__}: {error!s:.500}{place}"
    return text.encode(errors="replace").decode()


def _fitted(template: Model, values: Values) -> Model:
    model = copy.deepcopy(template)
    model.fit(*filled(values))
    return model


def _backtest(template: Model, history: _History) -> Backtest:
    values, method, errors, forecast = history.values, history.method, [], np.empty(0)
    for origin in origins(len(values), method):
        actual = values[origin : origin + method.horizon, 0]
        X = filled(values[: origin + method.horizon])[1] if method.regressors else None
        model = _fitted(template, values[:origin])
        forecast = outputs.predicted(model, len(actual), X if X is None else X[origin:], history.limits)
        errors.append(np.stack([actual - forecast, seasons_ahead(len(actual), method.season)]))
    if not errors:
        return Backtest()
    joined = np.concatenate(errors, axis=1)
    error, variance = joined[:, ~np.isnan(joined[0])]  # which is never empty, since the values end with a known one
    rmsse, spread = math.sqrt(np.mean(error**2)) / history.scale, math.sqrt(np.mean(error**2 / variance))
    return Backtest(float(np.abs(error).mean()), rmsse, spread, forecast.tobytes())


def _outcome(history: _History, candidate: Candidate, test: Backtest, state: str, error: str | None) -> Outcome:
    model, baseline = _fitted(candidate.model, history.values), SeasonalNaive(history.method.season)
    if test.spread is None:
        test = test._replace(spread=baseline.fit(filled(history.values)[0]).spread)
    return _stored(history, model, candidate.name, test, _backtest(baseline, history), state, error)


def _stored(
    history: _History, model: Model, name: str, test: Backtest, baseline: Backtest, state: str, error: str | None
) -> Outcome:
    series, method, lag, spread = history.series, history.method, history.lag, test.spread or 0.0
    content, libraries = records.pickled(model)
    recent = history.whole[-lag - min(max(_LEAST_RECENT, 4 * method.horizon, 3 * method.season), _MOST_RECENT) :]
    X = trial_regressors(recent, lag + method.horizon) if method.regressors and type(model) not in _BASELINES else None
    values = outputs.with_interval(model, lag + method.horizon, X, method.level, spread, method.season, history.limits)
    forecast, end = values[:, lag:].tobytes(), series.start + (len(history.whole) - 1) * method.grid.size
    stored, trial = (forecast, b"") if X is None else (b"", forecast)
    promotions = tuple(at for at in range(len(method.regressors)) if is_promotion(history.whole[:, 1 + at]))
    record = Record(end, recent.tobytes(), test.latest, spread, stored, content, lag, history.limits, trial, promotions)
    scores = test.mae, baseline.mae, test.rmsse, baseline.rmsse
    return Outcome(series.key, state, name, error, *scores, libraries, records.encode(record))


def trial_regressors(recent: Values, horizon: int) -> Values:
    """Stand-ins for the future's, to try a model with: those of its latest steps."""
    X = filled(recent)[1]
    assert X is not None
    return np.resize(X[-horizon:], (horizon, X.shape[1]))
