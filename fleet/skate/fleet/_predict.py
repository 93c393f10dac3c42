"""Forecasts for many series at once, as a table."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa

import skate
from skate._common.checks import check_choice
from skate.exceptions import RayTaskError
from skate.fleet import _rows as rows
from skate.fleet._errors import DataError, FleetError
from skate.fleet._forecasts import Answer, Forecaster, Question, rows_by_key
from skate.fleet._reading import plain_errors
from skate.fleet._registry import Entry, Registry, Version
from skate.fleet._settings import OUTPUT_COLUMNS, SEPARATOR, Layout, Settings, normal_id
from skate.fleet._sources import FileOptions, as_in_table, find_column, long_table, open_table

_FEW = 100
"""So many models are run here, and more in tasks."""
_AT_ONCE = 4000


@dataclass(frozen=True)
class Reading:
    """How the tables of observations and of future regressors are written."""

    date_format: str | None
    decimal: str | None
    file: FileOptions

    def rows(self, given: Any, settings: Settings, has_target: bool) -> dict[str, rows.Rows]:
        check_choice("decimal", self.decimal, (None, ".", ","))
        if given is None:
            return {}
        own = settings.layout
        if not (has_target or own.regressors):
            raise DataError("This fleet has no regressors, so it has no use for their future values.")
        wanted = msgspec.structs.replace(
            own, target=own.target if has_target else None, date_format=self.date_format, decimal=self.decimal
        )
        with plain_errors():
            if isinstance(given, pd.DataFrame):  # which needs no cluster
                frame = given.reset_index() if any(given.index.names) else given
                if find_column(wanted.time, names := [name for name in frame.columns if isinstance(name, str)]):
                    layout = as_in_table(wanted, names)
                    return rows_by_key(pa.Table.from_pandas(frame[list(layout.columns)]), layout, settings)
            dataset, layout = long_table(source := open_table(given, self.file), wanted)
            if not (tables := list(dataset.iter_batches(batch_size=None, batch_format="pyarrow"))):
                return {}
            table = pa.concat_tables(tables, promote_options="permissive")
            return rows_by_key(table, layout, settings, source.usual_decimal)


def key_of(given: Any, layout: Layout) -> str:
    """An id is a value or, with several id columns, a sequence or a dict of them."""
    if isinstance(given, Mapping) and given.keys() == set(layout.ids):
        given = [given[name] for name in layout.ids]
    parts = list(given) if isinstance(given, list | tuple) else [given]
    if len(parts) != len(layout.ids) or any(part is None or isinstance(part, Mapping | list | tuple) for part in parts):
        raise DataError(f"An id has one value for each of {list(layout.ids)}, unlike {given!r:.200}.")
    texts = (str(part) if type(part) in (str, int) else pa.scalar(part).cast("string").as_py() for part in parts)
    return SEPARATOR.join(map(normal_id, texts) if layout.normalises_ids else texts)


def id_columns(keys: Iterable[str], settings: Settings) -> dict[str, pa.Array]:
    """In the types that the table had."""
    parts = zip(*map(settings.layout.split, keys), strict=True)
    columns = zip(settings.layout.ids, parts, settings.id_types, strict=True)
    return {name: pa.array(texts, pa.string()).cast(pa.type_for_alias(kind)) for name, texts, kind in columns}


def predict(index: Registry, version: Version, entries: list[Entry], questions: list[Question]) -> pd.DataFrame:
    settings, horizon = version.settings, questions[0].horizon
    ends, values = np.empty(len(entries), np.int64), np.empty((3, len(entries), horizon))
    names = np.empty(len(entries), object)
    for at, answer in _answers(index, version, entries, questions):
        ends[at], values[:, at], names[at] = answer
    grid, each = settings.method.grid.of_forecasts, np.repeat(np.arange(len(entries)), horizon)
    ids = id_columns((entry.key for entry in entries), settings)
    frame = pa.table(ids).take(each).to_pandas()
    frame[settings.layout.time] = grid.times((ends[:, None] + np.arange(1, horizon + 1) * grid.size).ravel())
    return frame.assign(**dict(zip(OUTPUT_COLUMNS, [*values.reshape(3, -1), names[each]], strict=True)))


def _answers(
    index: Registry, version: Version, entries: list[Entry], questions: list[Question]
) -> Iterator[tuple[int, Answer]]:
    """Only this process reads the folder, and only some of the models are in memory at a time."""
    for start in range(0, len(entries), _AT_ONCE):
        hard = {}
        for at in range(start, min(start + _AT_ONCE, len(entries))):
            forecaster = Forecaster(version, entries[at].model, index.record(version, entries[at]))
            if forecaster.is_stored(questions[at]):
                yield at, forecaster.answer(questions[at])
            else:
                hard[at] = forecaster, questions[at]
        try:
            yield from zip(hard, (skate.map if len(hard) > _FEW else map)(_answer, hard.values()), strict=True)
        except RayTaskError as error:
            raise error.cause if isinstance(error.cause, FleetError) else error from None


def _answer(pair: tuple[Forecaster, Question]) -> Answer:
    return pair[0].answer(pair[1])
