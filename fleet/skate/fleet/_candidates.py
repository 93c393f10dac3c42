"""The models that a fit may choose from, and what makes one the same as it was last time."""

from __future__ import annotations

import datetime
import enum
import functools
import inspect
import json
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from skate._common.packages import require
from skate._common.text import hint
from skate.fleet.models import Lags, Model, Naive, SeasonalNaive, StatsForecast


@dataclass(frozen=True)
class Candidate:
    """A model with its identity. Series are fitted again when its name, parameters or version change."""

    model: Model
    _: KW_ONLY
    name: str = ""
    """By default, that of its class."""
    version: str = ""
    """Change it when you change the model's code."""
    params: Mapping[str, Any] | None = None
    """By default, what the model's `get_params()` returns, or else its attributes."""


def _statistical(name: str, **options: Any) -> Callable[[int], Model]:
    return lambda season: StatsForecast(getattr(require("statsforecast.models", "fleet"), name)(season, **options))


def _ridge(season: int) -> Model:
    scaler, ridge = (
        require("sklearn.preprocessing", "fleet").StandardScaler(),
        require("sklearn.linear_model", "fleet").Ridge(),
    )
    return Lags(require("sklearn.pipeline", "fleet").make_pipeline(scaler, ridge), max(season, 3))


BUILT_IN: dict[str, Callable[[int], Model]] = {
    "naive": lambda season: Naive(),
    "seasonal_naive": SeasonalNaive,
    "ets": _statistical("AutoETS"),
    "theta": _statistical("Theta"),
    "arima": lambda season: StatsForecast(require("statsforecast.models", "fleet").AutoARIMA(season_length=season)),
    "ridge": _ridge,
}


def resolve(models: object, season: int) -> list[Candidate]:
    """Complete candidates, from names, models and candidates."""
    if isinstance(models, str):
        models = [name.strip() for name in models.split(",")]
    candidates = [_complete(model, season) for model in (models if isinstance(models, Sequence) else [models])]
    if not candidates:
        raise ValueError("models is empty. Name at least one.")
    name, count = Counter(candidate.name for candidate in candidates).most_common(1)[0]
    if count > 1:
        raise ValueError(f"{count} models are named {name!r}. Tell them apart with Candidate(model, name=...).")
    return candidates


def _complete(given: Any, season: int) -> Candidate:
    if isinstance(given, str):
        if given not in BUILT_IN:
            raise ValueError(
                f"There is no model named {given!r}.{hint(given, BUILT_IN)} The names are {', '.join(BUILT_IN)}."
            )
        return Candidate(BUILT_IN[given](season), name=given, params={"season": season})
    candidate = given if isinstance(given, Candidate) else Candidate(given)
    model = candidate.model
    if isinstance(model, type) or not all(callable(getattr(model, name, None)) for name in ("fit", "predict")):
        raise TypeError(f"A model is an instance with the methods fit(y, X) and predict(horizon, X), not {model!r}.")
    library = type(model).__module__.partition(".")[0]
    if library == "sklearn":
        raise TypeError(f"{model!r} does not know about time. Pass skate.fleet.models.Lags(regressor, lags).")
    if library == "statsforecast":
        model = StatsForecast(model)
    name = candidate.name or type(model.model if isinstance(model, StatsForecast) else model).__name__
    try:
        params = _describe(model if candidate.params is None else dict(candidate.params))
    except (TypeError, RecursionError) as error:
        raise TypeError(
            f"Cannot tell what the parameters of {name} are: {error}. State them with Candidate(model, params={{...}})."
        ) from None
    return Candidate(model, name=name, version=str(candidate.version), params={"model": params})


def identity(candidate: Candidate) -> dict[str, Any]:
    return {"name": candidate.name, "version": candidate.version, "params": candidate.params}


def _describe(value: Any) -> Any:
    """Plain data that is the same in every process. Code counts by its name alone."""
    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, np.ndarray | np.generic):
        return _describe(value.tolist())
    if isinstance(value, float | bytes | range | enum.Enum | os.PathLike | datetime.date | datetime.timedelta):
        return repr(value)
    if isinstance(value, Mapping):
        return {str(key): _describe(value[key]) for key in sorted(value, key=str)}
    if isinstance(value, list | tuple):
        return list(map(_describe, value))
    if isinstance(value, set | frozenset):
        return sorted(map(_describe, value), key=json.dumps)
    if isinstance(value, functools.partial):
        return _describe([value.func, value.args, value.keywords])
    if inspect.isclass(value) or inspect.isroutine(value) or isinstance(value, np.ufunc):
        return value.__name__
    if hasattr(value, "get_params"):
        return [type(value).__name__, _describe(value.get_params())]
    if hasattr(value, "__array__"):
        return _describe(np.asarray(value))
    if not hasattr(value, "__dict__"):
        raise TypeError(f"it holds a {type(value).__name__}")
    return [type(value).__name__, _describe(vars(value))]
