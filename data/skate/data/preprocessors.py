"""Scalers, encoders and the like. Each learns its `stats_` from one dataset, and applies them to any."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from skate._common.checks import check_choice, check_count
from skate.data import _columns as column_values
from skate.data import _extensions as extensions
from skate.data import _tables as tables
from skate.data._checks import check_columns, names
from skate.data.aggregate import Max, Mean, Min, Std
from skate.data.preprocessor import Preprocessor

if TYPE_CHECKING:
    from skate.data.dataset import Dataset

__all__ = [
    "Chain",
    "Concatenator",
    "LabelEncoder",
    "MinMaxScaler",
    "OneHotEncoder",
    "OrdinalEncoder",
    "SimpleImputer",
    "StandardScaler",
]


class _ByColumn(Preprocessor):
    """Each column is transformed by itself, in place or into the matching one of `output_columns`."""

    def __init__(self, columns: Sequence[str], output_columns: Sequence[str] | None = None) -> None:
        self.columns = list(names("columns", columns))
        self.output_columns = list(names("output_columns", output_columns or columns))
        if len(self.columns) != len(self.output_columns):
            raise ValueError(f"output_columns must have one name for each of {self.columns}.")

    def _transform_table(self, table: pa.Table) -> pa.Table:
        check_columns(self.columns, table.column_names)
        made = [self._transform_column(name, _plain(table[name])) for name in self.columns]
        for name, column in zip(self.output_columns, made, strict=True):
            table = tables.with_column(table, name, column)
        return table

    def _transform_column(self, name: str, column: Any) -> Any:
        raise NotImplementedError


def _plain(column: Any) -> Any:
    return column_values.nan_as_null(column_values.decoded(column))


def _learnt(stats: dict[str, Any] | None) -> dict[str, Any]:
    if stats is None:
        raise ValueError("Cannot fit a preprocessor to a dataset without rows.")
    return stats


def _scaled(column: Any, offset: float | None, scale: float | None) -> Any:
    """A column that has one value throughout becomes 0."""
    if offset is None:
        return pa.nulls(len(column), pa.float64())
    is_constant = not scale or scale <= 4 * math.ulp(offset)
    result = pc.divide(
        pc.subtract(column.cast(pa.float64(), safe=False), float(offset)), 1.0 if is_constant else float(scale or 1)
    )
    return result.cast(column.type) if pa.types.is_float32(column.type) else result


class StandardScaler(_ByColumn):
    """Subtracts the mean, and divides by the standard deviation."""

    def _fit(self, ds: Dataset) -> None:
        self.stats_ = _learnt(ds.aggregate(*map(Mean, self.columns), *(Std(name, ddof=0) for name in self.columns)))

    def _transform_column(self, name: str, column: Any) -> Any:
        return _scaled(column, self.stats_[f"mean({name})"], self.stats_[f"std({name})"])


class MinMaxScaler(_ByColumn):
    """Maps the least value to 0 and the greatest to 1."""

    def _fit(self, ds: Dataset) -> None:
        self.stats_ = _learnt(ds.aggregate(*map(Min, self.columns), *map(Max, self.columns)))

    def _transform_column(self, name: str, column: Any) -> Any:
        least, most = self.stats_[f"min({name})"], self.stats_[f"max({name})"]
        return _scaled(column, least, None if least is None else most - least)


def _counts(ds: Dataset, name: str) -> dict[Any, int]:
    """By value, in rising order."""
    return dict(tuple(row.values()) for row in ds.groupby(name).count().take_all())


def _commonest(counts: Mapping[Any, int]) -> list[Any]:
    return sorted((value for value in counts if value is not None), key=lambda value: -counts[value])


class OrdinalEncoder(_ByColumn):
    """Numbers each column's values in sorted order. A value that `fit` did not see becomes null."""

    def __init__(self, columns: Sequence[str], *, output_columns: Sequence[str] | None = None) -> None:
        super().__init__(columns, output_columns)

    def _fit(self, ds: Dataset) -> None:
        stats = {}
        for name in self.columns:
            if None in (counts := _learnt(_counts(ds, name) or None)):
                raise ValueError(f"Cannot encode the column {name!r}, which has nulls. Fill them with SimpleImputer.")
            stats[f"unique_values({name})"] = {value: at for at, value in enumerate(self._kept(name, counts))}
        self.stats_ = stats

    def _kept(self, name: str, counts: Mapping[Any, int]) -> list[Any]:
        return list(counts)

    def _categories(self, name: str) -> pa.Array:
        return column_values.from_values(list(self.stats_[f"unique_values({name})"]))

    def _transform_column(self, name: str, column: Any) -> Any:
        if column.null_count:
            raise ValueError(f"Cannot encode the column {name!r}, which has nulls. Fill them with SimpleImputer.")
        return pc.index_in(column, self._categories(name)).cast(pa.int64())


class LabelEncoder(OrdinalEncoder):
    """The same, for one column of labels."""

    def __init__(self, label_column: str, *, output_column: str | None = None) -> None:
        super().__init__([label_column], output_columns=[output_column or label_column])
        self.label_column, self.output_column = label_column, output_column or label_column

    def inverse_transform(self, ds: Dataset) -> Dataset:
        """Turn the numbers in `output_column` back into labels."""
        self._check_fitted()
        labels, numbers, target = self._categories(self.label_column), self.output_column, self.label_column

        def decode(table: pa.Table) -> pa.Table:
            check_columns([numbers], table.column_names)
            return tables.with_column(table, target, labels.take(_plain(table[numbers]).cast(pa.int64())))

        return ds.map_batches(decode, batch_format="pyarrow")

    def __repr__(self) -> str:
        return f"LabelEncoder(label_column={self.label_column!r}, output_column={self.output_column!r})"


class OneHotEncoder(OrdinalEncoder):
    """Makes each value a vector with one 1, or with none for a value that was not seen or not among the commonest."""

    def __init__(
        self,
        columns: Sequence[str],
        *,
        max_categories: Mapping[str, int] | None = None,
        output_columns: Sequence[str] | None = None,
    ) -> None:
        super().__init__(columns, output_columns=output_columns)
        self.max_categories = dict(max_categories or {})
        check_columns(self.max_categories, self.columns)
        for count in self.max_categories.values():
            check_count("Each of max_categories", count)

    def _kept(self, name: str, counts: Mapping[Any, int]) -> list[Any]:
        return _commonest(counts)[: self.max_categories[name]] if name in self.max_categories else list(counts)

    def _transform_column(self, name: str, column: Any) -> Any:
        places = super()._transform_column(name, column).fill_null(-1).to_numpy()
        is_hot = places[:, np.newaxis] == np.arange(len(self.stats_[f"unique_values({name})"]))
        return extensions.pack_stacked(is_hot.view(np.uint8))


class SimpleImputer(_ByColumn):
    """Fills nulls and NaN with the "mean", the "most_frequent" value or a "constant"."""

    def __init__(
        self,
        columns: Sequence[str],
        strategy: str = "mean",
        fill_value: Any = None,
        *,
        output_columns: Sequence[str] | None = None,
    ) -> None:
        super().__init__(columns, output_columns)
        check_choice("strategy", strategy, ("mean", "most_frequent", "constant"))
        if strategy == "constant" and fill_value is None:
            raise ValueError('The strategy "constant" needs a fill_value.')
        self.strategy, self.fill_value, self._is_fittable = strategy, fill_value, strategy != "constant"

    def _fit(self, ds: Dataset) -> None:
        if self.strategy == "mean":
            stats = _learnt(ds.aggregate(*map(Mean, self.columns)))
        else:
            stats = {f"most_frequent({name})": [*_commonest(_counts(ds, name)), None][0] for name in self.columns}
        for name, value in zip(self.columns, stats.values(), strict=True):
            if value is None:
                raise ValueError(f'The column {name!r} has no values to learn from. Use the strategy "constant".')
        self.stats_ = stats

    def _transform_column(self, name: str, column: Any) -> Any:
        value = pa.scalar(self.stats_[f"{self.strategy}({name})"] if self._is_fittable else self.fill_value)
        keeps_type = pa.types.is_floating(column.type) and column_values.is_number(value.type)
        if (kind := column.type if keeps_type else tables.promoted(column.type, value.type)) is None:
            raise TypeError(f"Cannot fill the column {name!r}, which holds {column.type}, with {value.as_py()!r}.")
        return column.cast(kind).fill_null(value.cast(kind))


class Concatenator(Preprocessor):
    """Replaces columns of numbers or arrays with one column of vectors. Arrays are always flattened."""

    _is_fittable = False

    def __init__(
        self,
        columns: Sequence[str],
        output_column_name: str = "concat_out",
        dtype: Any = None,
        raise_if_missing: bool = False,
        flatten: bool = True,
    ) -> None:
        """A missing column always raises, since the vectors would otherwise differ in length."""
        self.columns, self.output_column_name, self.dtype = list(names("columns", columns)), output_column_name, dtype

    def _transform_table(self, table: pa.Table) -> pa.Table:
        check_columns(self.columns, table.column_names)
        parts = []
        for name in self.columns:
            array = column_values.to_numpy(table[name], copy=False)
            if array.dtype == object and len({np.shape(one) for one in array}) == 1:
                array = np.array([np.nan if one is None else one for one in array])
            if array.dtype.kind not in extensions.TENSOR_KINDS:
                raise TypeError(f"Cannot concatenate {name!r}, which is not numbers or arrays of one shape. Encode it.")
            parts.append(array.reshape(len(array), math.prod(array.shape[1:])))
        vectors = extensions.pack_stacked(np.concatenate(parts, axis=1, dtype=self.dtype, casting="unsafe"))
        made = tables.with_column(table, self.output_column_name, vectors)
        return made.drop_columns([name for name in self.columns if name != self.output_column_name])


class Chain(Preprocessor):
    """Fits each preprocessor to the output of those before it."""

    def __init__(self, *preprocessors: Preprocessor) -> None:
        for one in preprocessors:
            if not isinstance(one, Preprocessor):
                raise TypeError(f"Chain takes preprocessors, each as an argument of its own, not {one!r}.")
        self.preprocessors, self._is_fittable = preprocessors, any(one._is_fittable for one in preprocessors)

    def _fit(self, ds: Dataset) -> None:
        for one in self.preprocessors:
            ds = one.fit_transform(ds)

    def _check_fitted(self) -> None:
        for one in self.preprocessors:
            one._check_fitted()

    def _transform_table(self, table: pa.Table) -> pa.Table:
        for one in self.preprocessors:
            table = one._transform_table(table)
        return table

    def __repr__(self) -> str:
        return f"Chain({', '.join(map(repr, self.preprocessors))})"
