"""Takes the competitions' series to a fleet and back."""

import numpy as np
import pandas as pd

from forecasting.series import Series, Values
from skate.fleet import Fleet


def by_kind(everything: list[Series]) -> dict[tuple[int, int], list[Series]]:
    """By season and horizon, since a fleet has one of each."""
    groups: dict[tuple[int, int], list[Series]] = {}
    for series in everything:
        groups.setdefault((series.period, len(series.test)), []).append(series)
    return groups


def long_table(group: list[Series]) -> pd.DataFrame:
    """Its times are plain steps, so each series is forecast from its own end."""
    return pd.DataFrame(
        {
            "unique_id": np.repeat([series.name for series in group], [len(series.train) for series in group]),
            "ds": np.concatenate([np.arange(len(series.train)) for series in group]),
            "y": np.concatenate([series.train for series in group]),
        }
    )


def forecasts_of(fleet: Fleet, group: list[Series]) -> list[Values]:
    return list(fleet.predict([series.name for series in group])["forecast"].to_numpy().reshape(len(group), -1))
