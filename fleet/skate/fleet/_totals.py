"""Tells a series that is the sum of the others from one that only has such a name."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from skate.data.spreadsheets import TOTAL_WORDS
from skate.fleet._errors import DataError
from skate.fleet._settings import SEPARATOR, Layout

_LABEL = rf"(?i)(^|{SEPARATOR})({TOTAL_WORDS}|(all|total) \pL+|all):?($|{SEPARATOR})"
_MOST_LABELS = 20


def labelled(keys: Any) -> list[str]:
    """Some of those that have an id such as Total."""
    return shortest(keys.filter(pc.match_substring_regex(keys, _LABEL)).to_pylist())


def shortest(keys: Iterable[str]) -> list[str]:
    return sorted(keys, key=lambda key: (len(key), key))[:_MOST_LABELS]


def sums(table: pa.Table, keys: list[str]) -> pd.DataFrame:
    """For each of these keys and each time, its own value and the sum of the series that it would stand for."""
    table = table.select([0, 1, 3]).rename_columns(["key", "wall", "value"])
    distinct, frames = pc.unique(table["key"]), []
    for key in keys:
        ids = key.split(SEPARATOR)
        is_label = pc.match_substring_regex(pa.array(ids), _LABEL).to_pylist()
        alike = SEPARATOR.join(".*" if label else re.escape(one) for one, label in zip(ids, is_label, strict=True))
        others = distinct.filter(pc.invert(pc.match_substring_regex(distinct, _LABEL))).to_pylist()
        for side, chosen in (("own", [key]), ("others", [one for one in others if re.fullmatch(alike, one)])):
            rows = table.filter(pc.is_in(table["key"], pa.array(chosen, pa.string())))
            frames.append(rows.group_by("wall").aggregate([("value", "sum")]).to_pandas().assign(key=key, side=side))
    return pd.concat(frames)


def check_totals(parts: list[pd.DataFrame], layout: Layout) -> None:
    """`parts` are the `sums` of each part of the table."""
    totals = pd.concat(parts).groupby(["key", "wall", "side"])["value_sum"].sum().unstack()
    totals = totals.reindex(columns=["own", "others"]).fillna(0)
    for key, rows in totals[totals["own"] != 0].groupby("key"):
        if np.isclose(rows["own"], rows["others"], rtol=0.005).mean() >= 0.9:  # a report rounds each row
            raise DataError(
                f"The series {layout.name(key)} looks like the sum of the others, which a sum of the forecasts would "
                "count twice. Remove it or, to forecast it too, give it another name."
            )
