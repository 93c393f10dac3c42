"""Reads Parquet. Every footer is read first, so the schema and the number of rows are known."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from skate.data import _tables as tables
from skate.data._columns import ARROW_ERRORS
from skate.data._extensions import holds_objects
from skate.data._files.listing import BadFileError, File
from skate.data._files.reading import Format, Part, chosen_columns, unified
from skate.data._plan import Need


@dataclass
class Parquet(Format):
    given_schema: pa.Schema | None = None
    int96_unit: str = "us"
    """Arrow's own default of nanoseconds wraps around outside the years 1677 to 2262."""
    extensions = ("parquet", "parq", "pq", "pqt")

    def survey(self, files: Sequence[File]) -> list[Part]:
        """Each row group is a part."""
        footers = files[0].storage.each(functools.partial(_footer, self.int96_unit), files)
        schemas = {file.path: schema for file, (schema, _) in zip(files, footers, strict=True)}
        self.schema = unified(schemas, "schema") if self.given_schema is None else self.given_schema.remove_metadata()
        return [part for _, some in footers for part in some]

    def divide(self, parts: Sequence[Part], size_bytes: int) -> list[Part]:
        merged = [parts[0]]
        for part in parts[1:]:
            last = merged[-1]
            if part.file is last.file and part.start == last.stop and last.size_bytes + part.size_bytes <= size_bytes:
                rows = None if last.rows is None or part.rows is None else last.rows + part.rows
                merged[-1] = Part(part.file, last.size_bytes + part.size_bytes, rows, last.start, part.stop)
            else:
                merged.append(part)
        return merged

    def read(self, part: Part, need: Need, block_bytes: int) -> Iterator[pa.Table]:
        assert self.schema is not None
        names = chosen_columns(self.schema, need)
        schema, groups = pa.schema(map(self.schema.field, names)), list(range(part.start, part.stop or 0))
        if not groups:
            yield tables.empty(schema)
            return
        with part.file.seekable() as source:
            if source.size() != part.file.size_bytes and not part.file.compression:
                raise BadFileError(part.file.path, "it has changed since the dataset was made. Read it again.")
            is_local = part.file.storage.is_local
            file = _opened(source, self.int96_unit, pre_buffer=not is_local, buffer_size=2**20 * is_local)
            own = file.schema_arrow.names
            present = [name for name in names if name in own] or own[:1]
            rows = sum(file.metadata.row_group(group).num_rows for group in groups)
            at_once = max(1, min(need.most_rows or rows, rows * 2 * block_bytes // max(1, part.size_bytes)))
            indexes = {name: values for name, values in _range_indexes(file).items() if name in names}
            start = sum(file.metadata.row_group(group).num_rows for group in range(part.start)) if indexes else 0
            for batch in file.iter_batches(at_once, groups, present, use_threads=False):
                table = pa.Table.from_batches([batch]).replace_schema_metadata()
                for name, values in indexes.items():
                    some = values[start : start + len(batch)]
                    table = table.append_column(name, pa.array(np.arange(some.start, some.stop, some.step)))
                start += len(batch)
                yield tables.conform(table, schema)


def _opened(source: Any, int96_unit: str, **options: Any) -> pq.ParquetFile:
    return pq.ParquetFile(source, coerce_int96_timestamp_unit=int96_unit, **options)


def _range_indexes(file: pq.ParquetFile) -> dict[str, range]:
    """pandas stores a RangeIndex in the footer alone. One that has a name is data."""
    described = json.loads((file.metadata.metadata or {}).get(b"pandas", "{}")).get("index_columns", ())
    named = [one for one in described if isinstance(one, dict) and one["name"] is not None]
    found = {str(one["name"]): range(one["start"], one["stop"], one["step"]) for one in named}
    # A file that holds only some of the frame's rows keeps the footer, which then does not say which.
    rows, own = file.metadata.num_rows, file.schema_arrow.names if found else ()
    return {name: values for name, values in found.items() if len(values) == rows and name not in own}


def _unwrapped(file: File) -> File:
    """In a name such as x.parquet.gzip, the ending usually tells how the columns are compressed, not the file."""
    if file.compression:
        with (plain := replace(file, compression=None)).stream() as stream:
            if stream.read(4) == b"PAR1":
                return plain
    return file


def _footer(int96_unit: str, file: File) -> tuple[pa.Schema, list[Part]]:
    if not file.size_bytes:
        return pa.schema([]), [Part(file, 0, 0, 0, 0)]
    try:
        with (file := _unwrapped(file)).seekable() as source:
            opened = _opened(source, int96_unit)
            indexes = (pa.field(name, pa.int64()) for name in _range_indexes(opened))
            schema, footer = pa.schema([*opened.schema_arrow, *indexes]), opened.metadata
    except (*ARROW_ERRORS, OSError) as error:
        raise BadFileError(file.path, str(error)) from None
    if any(map(holds_objects, schema.types)):
        raise BadFileError(file.path, "it holds pickles, and loading those could run any code.")
    if len(set(schema.names)) < len(schema):
        raise BadFileError(file.path, f"two of its columns have one name: {schema.names}.")
    parts = []
    for at in range(footer.num_row_groups):
        group = footer.row_group(at)
        # The size in the footer is of encoded values, which may be a few bits each.
        parts.append(
            Part(file, max(group.total_byte_size, 8 * group.num_rows * len(schema)), group.num_rows, at, at + 1)
        )
    return schema, parts or [Part(file, 0, 0, 0, 0)]
