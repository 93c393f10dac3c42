"""Asks a fitted model for a forecast, and keeps what it returns within the limits of its series."""

from __future__ import annotations

from typing import Any

import numpy as np

from skate.fleet._records import Limits
from skate.fleet.models import Model, SeasonalNaive, Values, normal_interval

_TIMES_THE_PEAK = 5
_WIDEST_BOUNDS = 10
"""As a multiple of the most that a forecast may be."""


class ExplosionError(ArithmeticError):
    """A forecast is out of all proportion to its series."""


def _most(limits: Limits | None, horizon: int) -> Values:
    """The greatest size of a forecast at each step. It leaves room for twice a straight line from zero to the peak."""
    if limits is None:
        return np.full(horizon, np.inf)
    return limits.peak * np.maximum(_TIMES_THE_PEAK, 2 + 2 * np.arange(horizon) / limits.length) + 1e-6


def _floored(values: Values, limits: Limits | None) -> Values:
    return np.maximum(values, 0) if limits and limits.is_never_negative else values


def predicted(model: Model, horizon: int, X: Values | None, limits: Limits | None) -> Values:
    return _floored(_forecast(model, horizon, X, limits), limits)


def _forecast(model: Model, horizon: int, X: Values | None, limits: Limits | None) -> Values:
    forecast = _checked("predict", model.predict(horizon, X if X is None else X.copy()), horizon)
    if isinstance(model, SeasonalNaive):  # which says NaN of a series without any value
        return forecast
    if limits and (np.abs(forecast) > _most(limits, horizon)).any():
        reach = np.nanmax(np.abs(forecast))
        raise ExplosionError(f"Its forecast reaches {reach:.3g}, and the series never passed {limits.peak:.3g}.")
    if not np.isfinite(forecast).all():
        raise ValueError("predict() returned NaN or infinity.")
    return forecast


def with_interval(
    model: Model, horizon: int, X: Values | None, level: float, spread: float, season: int, limits: Limits | None
) -> Values:
    """Three rows: the forecast, and its lower and upper bounds."""
    forecast, own = _forecast(model, horizon, X, limits), getattr(model, "interval", None)
    if own and (bounds := own(horizon, X, level)) is not None:
        values = np.stack([forecast, *(_checked("interval", bound, horizon) for bound in bounds)])
        if (np.abs(values) < _WIDEST_BOUNDS * _most(limits, horizon)).all():
            if limits:  # simulated bounds may miss a forecast that has next to no error
                values[1:] = values.min(axis=0), values.max(axis=0)
            return _floored(values, limits)
    return _floored(np.stack([forecast, *normal_interval(forecast, spread, season, level)]), limits)


def _checked(method: str, given: Any, horizon: int) -> Values:
    if (values := np.asarray(given, np.float64)).size != horizon:
        raise ValueError(f"{method}() returned the shape {values.shape}, where {horizon} values were asked for.")
    return values.reshape(horizon)
