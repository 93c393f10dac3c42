"""Datasets that stream through tasks and actors, with Ray Data's interface."""

# ruff: noqa: E402
from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from skate._common.packages import check_installed

check_installed("data")

# Arrow loads these on first use, which every new worker would pay for in its first task.
import pandas
import pyarrow.acero

# This makes pandas register its types with Arrow, which would otherwise read a Period as a bare integer.
pyarrow.array(pandas.array([], "period[D]"))

from skate.data import _refused, aggregate, datasource, expressions, preprocessors, spreadsheets
from skate.data._options import ActorPoolStrategy, TaskPoolStrategy
from skate.data.context import DataContext, ExecutionOptions
from skate.data.dataset import Dataset, GroupedData, MaterializedDataset
from skate.data.iterator import DataIterator, Schema
from skate.data.preprocessor import Preprocessor
from skate.data.read_api import (
    from_arrow,
    from_arrow_refs,
    from_huggingface,
    from_items,
    from_numpy,
    from_numpy_refs,
    from_pandas,
    from_pandas_refs,
    from_torch,
    range,
    range_tensor,
    read_audio,
    read_binary_files,
    read_csv,
    read_excel,
    read_images,
    read_json,
    read_lance,
    read_numpy,
    read_parquet,
    read_text,
    read_videos,
)

__all__ = [
    "ActorPoolStrategy",
    "DataContext",
    "DataIterator",
    "Dataset",
    "ExecutionOptions",
    "GroupedData",
    "MaterializedDataset",
    "Preprocessor",
    "Schema",
    "TaskPoolStrategy",
    "aggregate",
    "datasource",
    "expressions",
    "from_arrow",
    "from_arrow_refs",
    "from_huggingface",
    "from_items",
    "from_numpy",
    "from_numpy_refs",
    "from_pandas",
    "from_pandas_refs",
    "from_torch",
    "preprocessors",
    "range",
    "range_tensor",
    "read_audio",
    "read_binary_files",
    "read_csv",
    "read_excel",
    "read_images",
    "read_json",
    "read_lance",
    "read_numpy",
    "read_parquet",
    "read_text",
    "read_videos",
    "spreadsheets",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Callable[..., NoReturn]:
        return _refused.stand_in("module 'skate.data'", name, _refused.FUNCTIONS)
