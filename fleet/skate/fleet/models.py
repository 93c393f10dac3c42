"""What a model is, the two baselines, and adapters for statsforecast and scikit-learn.

Fleets store instances of these classes as pickles, so their names and attributes are part of the stored format.
"""

from __future__ import annotations

import warnings
from statistics import NormalDist
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from skate._common.checks import check_count

__all__ = ["Lags", "Model", "Naive", "SeasonalNaive", "StatsForecast"]

Values: TypeAlias = NDArray[np.float64]


class Model(Protocol):
    """Each series fits a copy of the object that you give. `X` has a column for each regressor, or is None.

    Two more methods are optional. `interval(horizon, X, level)` returns the lower and upper bounds that should hold
    `level` percent of the values, or None. `update(y, X)` takes the observations that follow those seen so far, without
    fitting again.
    """

    def fit(self, y: Values, X: Values | None, /) -> object:
        """Learn from evenly spaced values, none of them missing."""

    def predict(self, horizon: int, X: Values | None, /) -> Any:
        """Return a number for each of the next `horizon` steps."""


class SeasonalNaive:
    """Repeats the last season, or the last value of a series that is shorter than one."""

    def __init__(self, season: int) -> None:
        self.season = check_count("season", season, 1)

    def fit(self, y: Values, X: Values | None = None) -> SeasonalNaive:
        period = self.season if len(y) >= self.season else 1
        changes = y[period:] - y[:-period] if len(y) > period else np.diff(y)
        self.last = y[-period:].copy()
        self.spread = float(np.sqrt(np.mean(changes**2))) if len(changes) else 0.0
        return self

    def update(self, y: Values, X: Values | None = None) -> None:
        self.last = np.concatenate([self.last, y])[-len(self.last) :]

    def predict(self, horizon: int, X: Values | None = None) -> Values:
        return np.resize(self.last, horizon)

    def interval(self, horizon: int, X: Values | None, level: float) -> tuple[Values, Values]:
        return normal_interval(self.predict(horizon), self.spread, len(self.last), level)


class Naive(SeasonalNaive):
    """Repeats the last value."""

    def __init__(self) -> None:
        super().__init__(1)


def seasons_ahead(horizon: int, season: int) -> Values:
    """The variance of a seasonal random walk at each step, as a multiple of that at the first."""
    return np.arange(horizon) // season + 1.0


def normal_interval(forecast: Values, spread: float, season: int, level: float) -> tuple[Values, Values]:
    margin = NormalDist().inv_cdf(0.5 + level / 200) * spread * np.sqrt(seasons_ahead(len(forecast), season))
    return forecast - margin, forecast + margin


class StatsForecast:
    """Any of `statsforecast.models`. Those that take regressors are given them."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def fit(self, y: Values, X: Values | None = None) -> StatsForecast:
        self.y, self.X, self.is_updated = y, self._own(X), False
        self.model.fit(y, self.X)
        return self

    def update(self, y: Values, X: Values | None = None) -> None:
        if not hasattr(self.model, "forward"):
            raise NotImplementedError
        self.y, self.is_updated = np.concatenate([self.y, y]), True
        if self.X is not None:
            self.X = np.concatenate([self.X, X])

    def predict(self, horizon: int, X: Values | None = None) -> Any:
        return self._forecast(horizon, X)["mean"]

    def interval(self, horizon: int, X: Values | None, level: float) -> tuple[Any, Any] | None:
        try:
            forecast = self._forecast(horizon, X, level=[level])
        except Exception as error:
            if "prediction_intervals" in str(error):  # the only sign that this model has none of its own
                return None
            raise
        return forecast[f"lo-{level}"], forecast[f"hi-{level}"]

    def _own(self, X: Values | None) -> Values | None:
        return X if self.model.uses_exog else None

    def _forecast(self, horizon: int, X: Values | None, **options: Any) -> Any:
        if self.is_updated:
            return self.model.forward(y=self.y, h=horizon, X=self.X, X_future=self._own(X), **options)
        return self.model.predict(h=horizon, X=self._own(X), **options)


class _Statistical(StatsForecast):
    """The built-in `theta`, `ets` and `arima`. With less than two seasons they go without, since some would fail."""

    def fit(self, y: Values, X: Values | None = None) -> StatsForecast:
        if len(y) < 2 * self.model.season_length:
            self.model.season_length = 1
        if np.ptp(y):
            return super().fit(y, X)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the test for a season divides by the variance, which is 0
            return super().fit(y, X)


class Lags:
    """A scikit-learn regressor that predicts each value from the `lags` before it and that step's regressors."""

    def __init__(self, regressor: Any, lags: int) -> None:
        self.regressor, self.lags = regressor, check_count("lags", lags, 1)

    def fit(self, y: Values, X: Values | None = None) -> Lags:
        if len(y) < self.lags + 2:
            raise ValueError(f"{self.lags} lags need at least {self.lags + 2} values, and there are {len(y)}.")
        features = np.lib.stride_tricks.sliding_window_view(y[:-1], self.lags)
        self.regressor.fit(features if X is None else np.hstack([features, X[self.lags :]]), y[self.lags :])
        self.last = y[-self.lags :].copy()
        return self

    def update(self, y: Values, X: Values | None = None) -> None:
        self.last = np.concatenate([self.last, y])[-self.lags :]

    def predict(self, horizon: int, X: Values | None = None) -> Values:
        values = np.concatenate([self.last, np.empty(horizon)])
        for step in range(horizon):
            recent = values[step : step + self.lags]
            features = recent if X is None else np.concatenate([recent, X[step]])
            values[step + self.lags] = self.regressor.predict(features[None])[0]
        return values[self.lags :]


class _Ridge(Lags):
    """The built-in `ridge`. A series with less than two seasons has too few rows to weigh a season of lags."""

    def fit(self, y: Values, X: Values | None = None) -> Lags:
        if len(y) < 2 * self.lags:
            self.lags = min(self.lags, 3)
        return super().fit(y, X)
