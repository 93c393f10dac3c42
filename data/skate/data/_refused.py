"""Ray Data's functions and methods that are left out. Each can be looked up, and fails when it is called."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

_WRITTEN = ("bigquery", "clickhouse", "iceberg", "mongo", "snowflake", "sql")
_READ = (*_WRITTEN, "databricks_tables", "delta", "delta_sharing_tables", "hudi")
_FRAMES = ("dask", "modin", "spark")
_NO_CONNECTORS = "database and lakehouse connectors. Go through Parquet files"
_NO_FRAMES = "Dask, Modin or Spark frames. Go through Parquet files"
_NO_TENSORFLOW = "TensorFlow. Go through Parquet files"
_NO_PIPELINES = "DatasetPipeline, which Ray has removed too. A dataset streams, and can be iterated for each epoch"

FUNCTIONS = {
    **{f"read_{name}": _NO_CONNECTORS for name in _READ},
    **{f"from_{name}": _NO_FRAMES for name in _FRAMES},
    **dict.fromkeys(("from_tf", "read_tfrecords"), _NO_TENSORFLOW),
    "DatasetPipeline": _NO_PIPELINES,
}
METHODS = {
    **{f"write_{name}": _NO_CONNECTORS for name in _WRITTEN},
    **{f"to_{name}": _NO_FRAMES for name in _FRAMES},
    **dict.fromkeys(("repeat", "window"), _NO_PIPELINES),
    "write_tfrecords": _NO_TENSORFLOW,
}


def stand_in(owner: str, name: str, refused: Mapping[str, str]) -> Callable[..., NoReturn]:
    if name not in refused:
        raise AttributeError(f"{owner} has no attribute {name!r}")

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"Cannot use {name}: Skate does not support {refused[name]}.")

    return refuse
