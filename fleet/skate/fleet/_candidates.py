"""The models that a fit may choose from, and what makes one the same as it was last time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from skate._common.packages import require
from skate._common.text import hint
from skate.fleet._code import code_of, parameters
from skate.fleet.models import Model, Naive, SeasonalNaive, StatsForecast, _Ridge, _Statistical


@dataclass(frozen=True)
class Candidate:
    """A model with its identity. Series are fitted again when its name, parameters, code or version change."""

    model: Model
    _: KW_ONLY
    name: str = ""
    """By default, that of its class."""
    version: str = ""
    """Change it when something changes that the code does not show, such as a file that it reads."""
    params: Mapping[str, Any] | None = None
    """By default, what the model's `get_params()` returns, or else its attributes."""


def _statistical(name: str) -> Callable[[int], Model]:
    return lambda season: _Statistical(getattr(require("statsforecast.models", "fleet"), name)(season_length=season))


def _ridge(season: int) -> Model:
    scaler, ridge = (
        require("sklearn.preprocessing", "fleet").StandardScaler(),
        require("sklearn.linear_model", "fleet").Ridge(),
    )
    return _Ridge(require("sklearn.pipeline", "fleet").make_pipeline(scaler, ridge), max(season, 3))


BUILT_IN: dict[str, Callable[[int], Model]] = {
    "naive": lambda season: Naive(),
    "seasonal_naive": SeasonalNaive,
    "ets": _statistical("AutoETS"),
    "theta": _statistical("Theta"),
    "arima": _statistical("AutoARIMA"),
    "ridge": _ridge,
}


def listed(models: object) -> list[Any]:
    if isinstance(models, str):
        return [name.strip() for name in models.split(",")]
    return list(models) if isinstance(models, Sequence) else [models]


def resolve(models: object, season: int, has_regressors: bool) -> list[Candidate]:
    """Complete candidates, from names, models and candidates. Without any, the default."""
    if models is None:
        models = "ridge" if has_regressors else "theta"
    candidates = [_complete(model, season) for model in listed(models)]
    if not candidates:
        raise ValueError("models is empty. Name at least one.")
    name, count = Counter(candidate.name for candidate in candidates).most_common(1)[0]
    if count > 1:
        raise ValueError(f"{count} models are named {name!r}. Tell them apart with Candidate(model, name=...).")
    if has_regressors and (deaf := [one.name for one in candidates if _ignores_regressors(one.model)]):
        raise ValueError(
            f"{', '.join(deaf)} cannot use regressors. Choose among ridge, arima and your own models, or fit without "
            'regressors: pass regressors=[] (--regressors "").'
        )
    return candidates


def _ignores_regressors(model: Model) -> bool:
    return type(model) in (Naive, SeasonalNaive) or (isinstance(model, StatsForecast) and not model.model.uses_exog)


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
        params = parameters(model if candidate.params is None else dict(candidate.params))
    except (TypeError, RecursionError) as error:
        raise TypeError(
            f"Cannot tell what the parameters of {name} are: {error}. State them with Candidate(model, params={{...}})."
        ) from None
    return Candidate(
        model, name=name, version=str(candidate.version), params={"model": params, "code": code_of(model)[0]}
    )


def identity(candidate: Candidate) -> dict[str, Any]:
    return {"name": candidate.name, "version": candidate.version, "params": candidate.params}
