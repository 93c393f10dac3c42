"""The base of the preprocessors, and of your own."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any, TypeVar

import pyarrow as pa

from skate.data import _batches as batches

if TYPE_CHECKING:
    from skate.data.dataset import Dataset

__all__ = ["Preprocessor", "PreprocessorNotFittedException"]

_Self = TypeVar("_Self", bound="Preprocessor")


class PreprocessorNotFittedException(RuntimeError):
    """A preprocessor was used before `fit`."""


class Preprocessor:
    """A subclass sets `stats_` in `_fit(dataset)`, and has `_transform_pandas` or `_transform_numpy` for a batch.

    One that has nothing to learn sets `_is_fittable` to False.
    """

    _is_fittable = True
    _is_fitted = False
    stats_: Any

    def fit(self: _Self, ds: Dataset) -> _Self:
        if self._is_fittable:
            self._fit(ds)
            self._is_fitted = True
        return self

    def fit_transform(self, ds: Dataset, **options: Any) -> Dataset:
        return self.fit(ds).transform(ds, **options)

    def transform(self, ds: Dataset, **options: Any) -> Dataset:
        """It takes the options of `map_batches`. A later `fit` does not change the result."""
        self._check_fitted()
        return ds.map_batches(_Transform(copy.deepcopy(self)), batch_format="pyarrow", **options)

    def transform_batch(self, data: Any) -> Any:
        """Transform a frame, a dict of arrays or a table here, and return the same kind."""
        self._check_fitted()
        table = self._transform_table(batches.from_batch(data))
        if not batches.is_frame(data):
            return batches.to_batch(table, "pyarrow" if isinstance(data, pa.Table) else "numpy")
        frame = batches.to_batch(table, "pandas")
        if len(frame) != len(data):
            return frame
        return frame.drop(columns=[name for name in data.index.names if name in frame and name not in data]).set_axis(
            data.index
        )

    def _check_fitted(self) -> None:
        if self._is_fittable and not (self._is_fitted or hasattr(self, "stats_")):
            raise PreprocessorNotFittedException(f"Call fit() or fit_transform() on the {type(self).__name__} first.")

    def _fit(self, ds: Dataset) -> Any:
        raise NotImplementedError(f"{type(self).__name__} needs a _fit method, or _is_fittable = False.")

    def _transform_table(self, table: pa.Table) -> pa.Table:
        for batch_format in ("pandas", "numpy"):
            if method := getattr(self, f"_transform_{batch_format}", None):
                return batches.from_batch(method(batches.to_batch(table, batch_format)), table)
        raise NotImplementedError(f"{type(self).__name__} needs a _transform_pandas or _transform_numpy method.")

    def __repr__(self) -> str:
        options = (f"{name}={value!r}" for name, value in vars(self).items() if "_" not in (name[0], name[-1]))
        return f"{type(self).__name__}({', '.join(options)})"


class _Transform:
    """A function that bears the preprocessor's name, for `stats` and errors."""

    def __init__(self, preprocessor: Preprocessor) -> None:
        self._preprocessor, self.__name__ = preprocessor, type(preprocessor).__name__

    def __call__(self, table: pa.Table) -> pa.Table:
        return self._preprocessor._transform_table(table)
