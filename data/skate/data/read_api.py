"""The functions that make a dataset. docs/data.md lists the `options` that all readers of files take."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import csv

import skate
from skate._common.checks import check_choice, check_count, check_optional_count
from skate._common.packages import require
from skate.data import _batches as batches
from skate.data._checks import check_columns, names, refuse
from skate.data._execution.run import Sizing
from skate.data._files.csv import CSV
from skate.data._files.excel import Excel
from skate.data._files.json import JSON
from skate.data._files.json_frames import ORIENTS
from skate.data._files.lance import ReadLance
from skate.data._files.lines import Text
from skate.data._files.media import Audio, Binary, Images, NumPy, Videos
from skate.data._files.parquet import Parquet
from skate.data._files.reading import block_count, read_plan
from skate.data._memory import Range, store
from skate.data._options import make_demand
from skate.data._plan import Plan, Stored
from skate.data._steps import Select
from skate.data.dataset import Dataset, MaterializedDataset

_ROWS_AT_ONCE = 1024


def range(n: int, **options: Any) -> Dataset:
    """The integers below `n`, in the column `id`."""
    check_count("n", n, 0)
    source = Range(int(n), None, block_count(options))
    return Dataset(Plan(source, (), make_demand("range", options)))


def range_tensor(n: int, *, shape: Sequence[int] = (1,), **options: Any) -> Dataset:
    """Arrays of this shape in the column `data`, each filled with its row's number."""
    check_count("n", n, 0)
    for size in shape:
        check_count("Each size in shape", size)
    source = Range(int(n), tuple(shape), block_count(options))
    return Dataset(Plan(source, (), make_demand("range_tensor", options)))


def _stored(function: str, given: Sequence[pa.Table], options: dict[str, Any]) -> MaterializedDataset:
    count = block_count(options)
    refuse(function, options)
    return MaterializedDataset(Plan(Stored(store(given, count))))


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def from_items(items: Iterable[Any], **options: Any) -> MaterializedDataset:
    """A row for each dict. Any other item goes in the column `item`."""
    if isinstance(items, str | bytes | Mapping) or batches.is_frame(items):
        raise TypeError(f"from_items() takes a list of rows, not a {type(items).__name__}.")
    table = batches.from_rows([item if isinstance(item, Mapping) else {"item": item} for item in items])
    count = block_count(options) or Sizing.measure().count(table.nbytes)
    return _stored("from_items", [table], options | {"override_num_blocks": max(1, min(count, len(table)))})


def from_pandas(dfs: Any, **options: Any) -> MaterializedDataset:
    """The rows of a frame, or of a list of them. An index that has a name becomes a column."""
    for frame in _listed(dfs):
        if not batches.is_frame(frame):
            raise TypeError(f"from_pandas() takes a DataFrame or a list of them, not {type(frame).__name__}.")
    return _stored("from_pandas", list(map(batches.from_batch, _listed(dfs))), options)


def from_numpy(ndarrays: Any, **options: Any) -> MaterializedDataset:
    """A row for each item of an array, or of a list of them, in the column `data`."""
    for array in _listed(ndarrays):
        if not isinstance(array, np.ndarray):
            raise TypeError(f"from_numpy() takes an array or a list of them, not {type(array).__name__}.")
    return _stored("from_numpy", [batches.from_batch({"data": array}) for array in _listed(ndarrays)], options)


def from_arrow(tables: Any, **options: Any) -> MaterializedDataset:
    for table in _listed(tables):
        if not isinstance(table, pa.Table | pa.RecordBatch):
            raise TypeError(f"from_arrow() takes a Table or a list of them, not {type(table).__name__}.")
    return _stored("from_arrow", list(map(batches.from_batch, _listed(tables))), options)


def from_pandas_refs(dfs: Any) -> MaterializedDataset:
    return from_pandas(skate.get(_listed(dfs)))


def from_numpy_refs(ndarrays: Any) -> MaterializedDataset:
    return from_numpy(skate.get(_listed(ndarrays)))


def from_arrow_refs(tables: Any) -> MaterializedDataset:
    return from_arrow(skate.get(_listed(tables)))


def _from_iterable(rows: Iterable[Mapping[str, Any]]) -> MaterializedDataset:
    """Only some of the rows are Python objects at a time."""
    following, blocks = iter(rows), []
    while some := list(itertools.islice(following, _ROWS_AT_ONCE)):
        blocks += store([batches.from_rows(some)], None)
    return MaterializedDataset(Plan(Stored(blocks)))


def from_torch(dataset: Any, local_read: bool = False) -> MaterializedDataset:
    """The items of a torch dataset in the column `item`. They are always read in this process."""
    is_indexed = hasattr(dataset, "__len__") and not hasattr(dataset, "__iter__")
    items = map(dataset.__getitem__, np.arange(len(dataset)).tolist()) if is_indexed else dataset
    return _from_iterable({"item": item} for item in items)


def from_huggingface(dataset: Any, **options: Any) -> MaterializedDataset:
    """The rows of one split of a Hugging Face dataset."""
    if isinstance(dataset, Mapping):
        raise TypeError(f"Choose one of the splits {list(dataset)}, as in from_huggingface(dataset['train']).")
    given = [table.replace_schema_metadata() for table in dataset.with_format("arrow").iter(batch_size=2**16)]
    return _stored("from_huggingface", given, options)


def _selected(plan: Plan, columns: Sequence[str] | None, more: Sequence[str] = ()) -> Dataset:
    if columns is None:
        return Dataset(plan)
    chosen = tuple(dict.fromkeys([*names("columns", columns), *more]))
    if schema := plan.known_schema():
        check_columns(chosen, schema.names)
    return Dataset(plan.then(Select(chosen)))


def _types(column_types: Any) -> dict[str, pa.DataType]:
    """Each may be Arrow's type, its name, or one of Python's."""
    if not isinstance(column_types, Mapping | None):
        raise TypeError(f'column_types must be a dict such as {{"id": "string"}}, not {column_types!r}.')
    builtin = {str: "string", int: "int64", float: "float64", bool: "bool"}
    given = {name: builtin.get(kind, kind) for name, kind in (column_types or {}).items()}
    for name, kind in given.items():
        if not isinstance(kind, str | pa.DataType):
            raise TypeError(f'The type of {name!r} must be one of Arrow\'s, or a name such as "string", not {kind!r}.')
    return {name: pa.type_for_alias(kind) if isinstance(kind, str) else kind for name, kind in given.items()}


def _null_values(converting: Any, more: Sequence[str]) -> list[str]:
    return [*converting.null_values, *([more] if isinstance(more, str) else map(str, more))]


def read_parquet(
    paths: Any,
    *,
    columns: Sequence[str] | None = None,
    schema: Any = None,
    filter: Any = None,
    coerce_int96_timestamp_unit: str = "us",
    **options: Any,
) -> Dataset:
    """`schema` is Arrow's, and all files are converted to it. `filter` is an expression of `pyarrow.compute`.

    The INT96 times of Spark and Hive are read in microseconds, which hold any year. `coerce_int96_timestamp_unit="ns"`
    keeps nanoseconds, and is right only for the years 1678 to 2261.
    """
    check_choice("coerce_int96_timestamp_unit", coerce_int96_timestamp_unit, ("s", "ms", "us", "ns"))
    plan = read_plan("read_parquet", paths, Parquet(schema, coerce_int96_timestamp_unit), options, filter)
    return _selected(plan, columns, ["path"] if options.get("include_paths") else [])


def read_csv(
    paths: Any,
    *,
    delimiter: str | None = None,
    encoding: str | None = None,
    column_types: Mapping[str, Any] | type[str] | None = None,
    column_names: Sequence[str] | None = None,
    skip_rows: int | None = None,
    decimal_point: str | None = None,
    null_values: Sequence[str] = (),
    keep_totals: bool | None = None,
    read_options: Any = None,
    parse_options: Any = None,
    convert_options: Any = None,
    **options: Any,
) -> Dataset:
    """The last three are those of `pyarrow.csv`, and the others are short for their most used fields.

    `column_types=str` reads every column as text. A title above the header is found unless `skip_rows` is given, and
    the decimal mark unless `decimal_point` is. Raises ValueError, with the option to pass, if either is in doubt.
    `null_values` are more words for a missing number, beside NA and its like. `keep_totals` says whether a last row
    with a label such as Total is read, and is needed if that row adds up the others.
    """
    reading, converting = (
        copy.copy(read_options or csv.ReadOptions()),
        copy.copy(convert_options or csv.ConvertOptions()),
    )
    parsing = parse_options or csv.ParseOptions()
    check_optional_count("skip_rows", skip_rows, 0)
    if delimiter is not None and not (
        isinstance(delimiter, str) and len(delimiter.encode()) == 1 and delimiter not in "\r\n"
    ):
        raise ValueError(f"delimiter must be one ASCII character, not {delimiter!r}.")
    decimal_point = decimal_point or (None if converting.decimal_point == "." else converting.decimal_point)
    check_choice("decimal_point", decimal_point, (None, ".", ","))
    refuse(
        "read_csv",
        {name: getattr(converting, name) or None for name in ("include_missing_columns", "auto_dict_encode")},
    )
    reading.skip_rows = reading.skip_rows if skip_rows is None else skip_rows
    reading.column_names = reading.column_names if column_names is None else list(names("column_names", column_names))
    converting.decimal_point = decimal_point or converting.decimal_point
    converting.null_values = _null_values(converting, null_values)
    # The comma is Arrow's default, and so no choice in options that were made for the sake of another field.
    if parse_options and (parsing.delimiter != "," or parsing.equals(csv.ParseOptions())):
        delimiter = delimiter or parsing.delimiter
    is_all_text = column_types in (str, "string")
    keep_totals = True if keep_totals is None and is_all_text else keep_totals
    kinds = converting.column_types | _types(None if is_all_text else column_types)
    encoding, finds_title = encoding or reading.encoding, skip_rows is None and not reading.skip_rows
    format = CSV(
        encoding, delimiter, reading, parsing, converting, kinds, is_all_text, decimal_point, finds_title, keep_totals
    )
    return _selected(read_plan("read_csv", paths, format, options), converting.include_columns or None)


def read_excel(
    paths: Any,
    *,
    sheet: str | int | None = None,
    column_types: Mapping[str, Any] | type[str] | None = None,
    column_names: Sequence[str] | None = None,
    skip_rows: int | None = None,
    decimal_point: str | None = None,
    null_values: Sequence[str] = (),
    keep_totals: bool | None = None,
    **options: Any,
) -> Dataset:
    """One sheet of each .xlsx or .xlsm workbook. A formula gives the value that was saved with it.

    `sheet` is a name or a place from 0, and is needed if several sheets have cells. The other options are those of
    `read_csv`. The workbooks are read at once, in this process. Raises ValueError if one could mean two things.
    """
    check_optional_count("skip_rows", skip_rows, 0)
    check_choice("decimal_point", decimal_point, (None, ".", ","))
    is_all_text = column_types in (str, "string")
    keep_totals = True if keep_totals is None and is_all_text else keep_totals
    kinds, header = (
        _types(None if is_all_text else column_types),
        names("column_names", column_names or (), may_be_empty=True),
    )
    nulls = _null_values(csv.ConvertOptions(), null_values)
    format = Excel(sheet, skip_rows, header, kinds, is_all_text, decimal_point, nulls, keep_totals)
    return Dataset(read_plan("read_excel", paths, format, options))


def read_json(
    paths: Any,
    *,
    lines: bool = False,
    orient: str | None = None,
    encoding: str = "utf-8",
    column_types: Mapping[str, Any] | None = None,
    read_options: Any = None,
    parse_options: Any = None,
    **options: Any,
) -> Dataset:
    """JSON Lines, an array of objects, or a frame that pandas wrote.

    Where one object of objects could be several of those, ValueError asks for `orient`, as pandas' `to_json` has it.
    With "records", or with `lines`, each object is a row.
    """
    check_choice("orient", orient, ORIENTS)
    schema = parse_options and parse_options.explicit_schema
    kinds = {one.name: one.type for one in schema or ()} | _types(column_types)
    other_fields = parse_options.unexpected_field_behavior if parse_options else "infer"
    format = JSON(encoding, kinds, other_fields, orient or ("records" if lines else None))
    return Dataset(read_plan("read_json", paths, format, options))


def read_text(paths: Any, *, encoding: str = "utf-8", drop_empty_lines: bool = True, **options: Any) -> Dataset:
    """A row for each line, in the column `text`."""
    return Dataset(read_plan("read_text", paths, Text(encoding, drop_empty_lines), options))


def read_binary_files(paths: Any, **options: Any) -> Dataset:
    """A row for each file, in the column `bytes`."""
    return Dataset(read_plan("read_binary_files", paths, Binary(), options))


def read_numpy(paths: Any, **options: Any) -> Dataset:
    """A row for each item of the arrays in .npy files, in the column `data`."""
    return Dataset(read_plan("read_numpy", paths, NumPy(), options))


def read_images(paths: Any, *, size: tuple[int, int] | None = None, mode: str | None = None, **options: Any) -> Dataset:
    """An array for each file, in the column `image`. `size` is (height, width), and `mode` is Pillow's."""
    if size is not None and len(size) != 2:
        raise ValueError(f"size must be (height, width), not {size!r}.")
    for side in size or ():
        check_count("Each side of size", side)
    if mode not in (None, *require("PIL.Image").MODES):
        raise ValueError(f'mode must be one of Pillow\'s, such as "RGB" or "L", not {mode!r}.')
    return Dataset(read_plan("read_images", paths, Images(size and (size[0], size[1]), mode), options))


def read_audio(paths: Any, **options: Any) -> Dataset:
    """A row for each file: `amplitude`, shaped (channels, samples), and `sample_rate`."""
    require("soundfile")
    return Dataset(read_plan("read_audio", paths, Audio(), options))


def read_videos(paths: Any, *, include_timestamps: bool = False, **options: Any) -> Dataset:
    """A row for each frame: `frame`, shaped (height, width, 3), and `frame_index`."""
    require("av")
    return Dataset(read_plan("read_videos", paths, Videos(include_timestamps), options))


def read_lance(
    uri: Any,
    *,
    columns: Sequence[str] | None = None,
    filter: str | None = None,
    version: int | str | None = None,
    storage_options: Mapping[str, str] | None = None,
    **options: Any,
) -> Dataset:
    """`filter` is a condition in Lance's SQL."""
    count, demand = block_count(options), make_demand("read_lance", options)
    source = ReadLance(uri, filter, {"version": version, "storage_options": storage_options})
    dataset = _selected(Plan(source, (), demand), columns)
    return dataset.repartition(count) if count else dataset
