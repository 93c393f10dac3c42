"""Datasets that stream through tasks and actors, with Ray Data's interface."""

# ruff: noqa: E402
from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from skate._common.packages import check_installed

check_installed("data")

# Arrow loads these on first use, which every new worker would pay for in its first task.
import pandas  # noqa: F401
import pyarrow.acero  # noqa: F401

from skate.data import aggregate, datasource, expressions, preprocessors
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
    "read_images",
    "read_json",
    "read_lance",
    "read_numpy",
    "read_parquet",
    "read_text",
    "read_videos",
]

_CONNECTORS = "bigquery clickhouse databricks_tables delta delta_sharing_tables hudi iceberg mongo snowflake sql"
_REFUSED = {
    **{f"read_{name}": "database and lakehouse connectors. Export to Parquet" for name in _CONNECTORS.split()},
    **{f"from_{name}": "Dask, Modin or Spark frames. Write them to Parquet" for name in ("dask", "modin", "spark")},
    **dict.fromkeys(("from_tf", "read_tfrecords"), "TensorFlow. Convert the data to Parquet"),
    "DatasetPipeline": "DatasetPipeline, which Ray has removed too. A dataset can be iterated for each epoch",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Callable[..., NoReturn]:
        """What is left out can be imported, and fails when it is called."""
        if name not in _REFUSED:
            raise AttributeError(f"module 'skate.data' has no attribute {name!r}")

        def refuse(*args: Any, **kwargs: Any) -> NoReturn:
            raise NotImplementedError(f"Cannot use {name}: Skate does not support {_REFUSED[name]}.")

        return refuse
