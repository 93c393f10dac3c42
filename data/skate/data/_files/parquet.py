"""Reads Parquet. Every footer is read first, so the schema and the number of rows are known."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import types

from skate.data import _columns as columns
from skate.data import _tables as tables
from skate.data._columns import ARROW_ERRORS
from skate.data._extensions import OBJECT, holds_objects
from skate.data._files.listing import BadFileError, File
from skate.data._files.reading import Format, Part, chosen_columns
from skate.data._plan import Need


@dataclass
class Parquet(Format):
    given_schema: pa.Schema | None = None
    condition: Any = None
    extensions = ("parquet", "parq", "pq", "pqt")

    def survey(self, files: Sequence[File]) -> list[Part]:
        """Each row group is a part."""
        footers = files[0].storage.each(_footer, files)
        schemas = {file.path: schema for file, (schema, _) in zip(files, footers, strict=True)}
        self.schema = _unified(schemas) if self.given_schema is None else self.given_schema.remove_metadata()
        parts = [part for _, some in footers for part in some]
        return parts if self.condition is None else [replace(part, rows=None) for part in parts]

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
        names = self.schema.names if self.condition is not None else chosen_columns(self.schema, need)
        schema, groups = pa.schema(map(self.schema.field, names)), list(range(part.start, part.stop or 0))
        if not groups:
            yield tables.empty(schema)
            return
        with part.file.seekable() as source:
            if source.size() != part.file.size_bytes and not part.file.compression:
                raise BadFileError(part.file.path, "it has changed since the dataset was made. Read it again.")
            is_local = part.file.storage.is_local
            file = pq.ParquetFile(source, pre_buffer=not is_local, buffer_size=2**20 * is_local)
            own = file.schema_arrow.names
            present = [name for name in names if name in own] or own[:1]
            rows = sum(file.metadata.row_group(group).num_rows for group in groups)
            at_once = max(1, min(need.most_rows or rows, rows * 2 * block_bytes // max(1, part.size_bytes)))
            for batch in file.iter_batches(at_once, groups, present, use_threads=False):
                table = tables.conform(pa.Table.from_batches([batch]).replace_schema_metadata(), schema)
                yield table if self.condition is None else table.filter(self.condition)


def _footer(file: File) -> tuple[pa.Schema, list[Part]]:
    if not file.size_bytes:
        return pa.schema([]), [Part(file, 0, 0, 0, 0)]
    try:
        with file.seekable() as source:
            opened = pq.ParquetFile(source)
            schema, footer = opened.schema_arrow, opened.metadata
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


def _unified(schemas: Mapping[str, pa.Schema]) -> pa.Schema:
    kinds: dict[str, tuple[pa.DataType, str]] = {}
    for schema, paths in itertools.groupby(schemas, schemas.__getitem__):
        path = next(paths)
        for name, kind in zip(schema.names, schema.types, strict=True):
            before, other = kinds.setdefault(name, (kind, path))
            both = before, kind
            is_widened = all(types.is_struct(one) or columns.is_list(one) for one in both)
            common = (is_widened and tables.promoted(*both)) or tables.common_type(*both)
            if common == OBJECT:
                raise BadFileError(
                    path,
                    f"its column {name!r} is {kind}, but in {other} it is {before}. Pass schema= with the type that "
                    "both should have.",
                )
            kinds[name] = common, other if common == before else path
    return pa.schema((name, kind) for name, (kind, _) in kinds.items())
