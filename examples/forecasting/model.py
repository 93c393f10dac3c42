"""One model a series: the mean of a Theta forecast and a damped-trend forecast, on seasonally adjusted values.

Both are exponential smoothing. Their parameters are those of a grid with the least squared one-step error, and NumPy
runs the whole grid in one pass over the series. A long series repeats its last season instead, if that would have
been clearly better in its own past.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from forecasting.series import Values

_LEVEL_RATES = np.linspace(0.02, 1, 34)
_TREND_RATES = np.array([0, 0.01, 0.02, 0.04, 0.07, 0.1, 0.15, 0.2, 0.3])
_DAMPINGS = np.linspace(0.8, 0.98, 10)
_DAMPED_GRID = [axis.ravel() for axis in np.meshgrid(_LEVEL_RATES, _TREND_RATES, _DAMPINGS)]


@dataclass(frozen=True)
class Trend:
    """A line from the last observation on, whose slope shrinks by `damping` at each step."""

    level: float
    slope: float
    damping: float

    def forecast(self, horizon: int) -> Values:
        return self.level + self.slope * np.cumsum(self.damping ** np.arange(1.0, horizon + 1))


@dataclass(frozen=True)
class Model:
    theta: Trend
    damped: Trend
    season: Values
    """Factors, starting with that of the first step to forecast."""

    def forecast(self, horizon: int) -> Values:
        return (self.theta.forecast(horizon) + self.damped.forecast(horizon)) / 2 * np.resize(self.season, horizon)


def fit(values: Values, period: int) -> Model:
    if period > 1 and len(values) >= 8 * period:
        repeating, smoothing = (_backtest(method, values, period) for method in (_fit_repeating, _fit_smoothing))
        if repeating < 0.75 * smoothing:
            return _fit_repeating(values, period)
    return _fit_smoothing(values, period)


def _backtest(method: Callable[[Values, int], Model], values: Values, period: int) -> float:
    """The absolute error of forecasts for two seasons, made from three points in the past."""
    errors = [
        method(values[:cut], period).forecast(2 * period) - values[cut : cut + 2 * period]
        for cut in len(values) - period * np.array([2, 3, 4])
    ]
    return float(np.abs(errors).sum())


def _fit_repeating(values: Values, period: int) -> Model:
    flat = Trend(level=1, slope=0, damping=1)
    return Model(flat, flat, values[-period:].copy())


def _fit_smoothing(values: Values, period: int) -> Model:
    season = _seasonal_factors(values, period) if _is_seasonal(values, period) else np.ones(1)
    adjusted = values / np.resize(season, len(values))
    return Model(_fit_theta(adjusted), _fit_damped(adjusted), np.roll(season, -len(values)))


def _is_seasonal(values: Values, period: int) -> bool:
    """Whether factors can describe the series, and its autocorrelation one season back is significant at 90%."""
    if period == 1 or len(values) < 3 * period or values.min() <= 0 or values.min() == values.max():
        return False
    centred = values - values.mean()
    correlations = np.array([centred[lag:] @ centred[:-lag] for lag in range(1, period + 1)]) / (centred @ centred)
    standard_error = np.sqrt((1 + 2 * np.sum(correlations[:-1] ** 2)) / len(values))
    return bool(abs(correlations[-1]) > 1.645 * standard_error)


def _seasonal_factors(values: Values, period: int) -> Values:
    """Classical decomposition: the mean ratio to a centred moving average, for each step of the season."""
    window = np.ones(period) if period % 2 else np.array([0.5, *np.ones(period - 1), 0.5])
    average = np.convolve(values, window / period, mode="valid")
    steps = np.arange(len(average)) + len(window) // 2
    factors: Values = np.bincount(steps % period, values[steps] / average) / np.bincount(steps % period)
    return factors / factors.mean()


def _fit_theta(values: Values) -> Trend:
    """Theta is simple exponential smoothing, plus a drift of half the slope of the least-squares line."""
    level, squares = np.full_like(_LEVEL_RATES, values[0]), np.zeros_like(_LEVEL_RATES)
    for value in values:
        error = value - level
        squares += error * error
        level += _LEVEL_RATES * error
    best = squares.argmin()
    rate, drift = _LEVEL_RATES[best], _line(values)[0] / 2
    lag = (1 - (1 - rate) ** len(values)) / rate - 1  # the steps by which a smoothed level trails a line
    return Trend(float(level[best] + drift * lag), drift, 1.0)


def _fit_damped(values: Values) -> Trend:
    level_rate, trend_rate, damping = _DAMPED_GRID
    first_slope, first_level = _line(values[:10])
    level, slope = np.full_like(damping, first_level), np.full_like(damping, first_slope)
    squares = np.zeros_like(damping)
    for value in values:
        slope *= damping
        level += slope
        error = value - level
        squares += error * error
        correction = level_rate * error
        level += correction
        slope += trend_rate * correction
    best = squares.argmin()
    return Trend(float(level[best]), float(slope[best]), float(damping[best]))


def _line(values: Values) -> tuple[float, float]:
    """The slope of the least-squares line, and its height one step before the first value."""
    slope, height = np.polyfit(np.arange(1, len(values) + 1), values, 1)
    return float(slope), float(height)
