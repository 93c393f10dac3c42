"""Joins and cuts Arrow tables whose schemas may differ."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
from pyarrow import types

from skate.data import _columns as columns
from skate.data import _extensions as extensions
from skate.data._columns import ARROW_ERRORS
from skate.data._extensions import OBJECT, RaggedTensorType, is_tensor

EMPTY = pa.Table.from_arrays([], names=[])


class Chunk(NamedTuple):
    """Some rows, and the files that they came from."""

    table: pa.Table
    sources: tuple[str, ...] = ()


def empty(schema: pa.Schema) -> pa.Table:
    return pa.Table.from_arrays([pa.nulls(0, kind) for kind in schema.types], names=schema.names)


def describe_type(kind: pa.DataType) -> str:
    if is_tensor(kind):
        return f"tensor({kind.value_type}, {tuple(kind.shape) if hasattr(kind, 'shape') else 'ragged'})"
    return "object" if kind == OBJECT else str(kind)


def common_type(one: pa.DataType, other: pa.DataType) -> pa.DataType:
    """A type that holds the values of both. At worst that is Python objects."""
    if one == other or types.is_null(other):
        return one
    if types.is_null(one):
        return other
    if is_tensor(one) and is_tensor(other):
        if (value_type := common_type(one.value_type, other.value_type)) == OBJECT:
            return OBJECT
        shape = getattr(one, "shape", None)
        is_fixed = shape is not None and shape == getattr(other, "shape", None)
        return pa.fixed_shape_tensor(value_type, shape) if is_fixed else RaggedTensorType(value_type)
    if types.is_dictionary(one) or types.is_dictionary(other):
        return common_type(*(kind.value_type if types.is_dictionary(kind) else kind for kind in (one, other)))
    if columns.is_list(one) and columns.is_list(other):
        value_type = common_type(one.value_type, other.value_type)
        return OBJECT if value_type == OBJECT else pa.list_(value_type)
    if types.is_struct(one) and types.is_struct(other) and {*(f.name for f in one)} != {*(f.name for f in other)}:
        return OBJECT
    if columns.is_text(one) != columns.is_text(other):
        return OBJECT
    return promoted(one, other) or OBJECT


def promoted(one: pa.DataType, other: pa.DataType) -> pa.DataType | None:
    """What Arrow widens both to. Among times without a zone, a date is its midnight."""
    for day, time in ((one, other), (other, one)):
        if types.is_date(day) and types.is_timestamp(time) and not time.tz:
            return time
    try:
        schemas = [pa.schema([("", kind)]) for kind in (one, other)]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except ARROW_ERRORS:
        return None


def common_schema(schemas: Iterable[pa.Schema]) -> pa.Schema:
    kinds: dict[str, pa.DataType] = {}
    last = None
    for schema in schemas:
        if last is None or not schema.equals(last):
            for name, kind in zip(schema.names, schema.types, strict=True):
                kinds[name] = common_type(kinds.get(name, kind), kind)
        last = schema
    return pa.schema(kinds.items())


def conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Give the table this schema. A column that it lacks is null."""
    if table.schema.equals(schema):
        return table
    present = set(table.column_names)
    given = [table[name] if name in present else pa.nulls(len(table)) for name in schema.names]
    return pa.Table.from_arrays(list(map(_converted, given, schema)), names=schema.names)


def _converted(column: Any, field: pa.Field) -> Any:
    kind = field.type
    if column.type == kind:
        return column
    if column.null_count == len(column):
        return pa.nulls(len(column), kind)
    if kind == OBJECT:
        return extensions.pack_objects(columns.to_values(column))
    try:
        if isinstance(kind, RaggedTensorType):
            return extensions.pack_ragged(columns.to_values(column), kind.value_type.to_pandas_dtype())
        if is_tensor(kind):
            return pa.ExtensionArray.from_storage(kind, columns.whole(column).storage.cast(kind.storage_type))
        return columns.decoded(column).cast(kind)
    except ARROW_ERRORS as error:
        raise ValueError(
            f"The column {field.name!r} is {column.type} in some rows and {kind} in others, and they do not all fit "
            f"the second: {error}. Give it one type where it is made."
        ) from None


def concat(tables: Sequence[pa.Table]) -> pa.Table:
    if len(tables) == 1:
        return tables[0]
    if not (filled := [table for table in tables if len(table)]):
        return max(tables, key=lambda table: table.num_columns, default=EMPTY)
    schema = common_schema(table.schema for table in filled)
    return pa.concat_tables([conform(table, schema) for table in filled])


def merge(chunks: Sequence[Chunk]) -> Chunk:
    sources = dict.fromkeys(name for chunk in chunks for name in chunk.sources)
    return Chunk(concat([chunk.table for chunk in chunks]), tuple(sources))


def coalesce(chunks: Iterable[Chunk], size_bytes: int) -> Iterator[Chunk]:
    """Merge neighbours up to about this size. None is cut."""
    held: list[Chunk] = []
    held_bytes = 0
    for chunk in chunks:
        held.append(chunk)
        held_bytes += chunk.table.nbytes
        if held_bytes >= size_bytes:
            yield merge(held)
            held, held_bytes = [], 0
    if held:
        yield merge(held)


def rebatch(chunks: Iterable[Chunk], rows: int) -> Iterator[Chunk]:
    """Chunks of exactly this many rows, and then the rest."""
    held: list[Chunk] = []
    missing = rows
    for table, sources in chunks:
        start, stop = 0, len(table)
        while stop - start >= missing:
            yield merge([*held, Chunk(table.slice(start, missing), sources)])
            start, held, missing = start + missing, [], rows
        if start < stop:
            held.append(Chunk(table.slice(start), sources))
            missing -= stop - start
    if held:
        yield merge(held)


def even_bounds(total: int, count: int) -> list[int]:
    """Where to cut `total` things into `count` parts, both ends included. The larger parts come first."""
    size, extra = divmod(total, count)
    return [index * size + min(index, extra) for index in range(count + 1)]


def with_column(table: pa.Table, name: str, column: Any) -> pa.Table:
    if name in table.column_names:
        return table.set_column(table.column_names.index(name), name, column)
    return table.append_column(name, column)
