"""The competitions' two measures of error, and the naive forecasts that a model has to beat."""

import numpy as np

from forecasting.series import Series, Values


def naive(series: Series) -> Values:
    return np.full(len(series.test), series.train[-1])


def seasonal_naive(series: Series) -> Values:
    return np.resize(series.train[-series.period :], len(series.test))


def smape(series: Series, forecast: Values) -> float:
    """The symmetric mean absolute percentage error. Forecasting 0 for 0 is no error."""
    sizes = np.abs(series.test) + np.abs(forecast)
    return float(200 * np.mean(np.abs(series.test - forecast) / np.where(sizes > 0, sizes, 1)))


def mase(series: Series, forecast: Values) -> float:
    """The mean absolute error, over the seasonal naive one in training. It is NaN where that was perfect."""
    scale = np.mean(np.abs(series.train[series.period :] - series.train[: -series.period]))
    return float(np.mean(np.abs(series.test - forecast)) / scale) if scale else float("nan")
