"""Reads JSON Lines, and files that are one JSON array or object. Arrow parses the rows of both, so they read alike."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import math
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json as arrow
from pyarrow import types

from skate.data import _columns as columns
from skate.data import _tables as tables
from skate.data._columns import ARROW_ERRORS
from skate.data._files.json_frames import frame_rows
from skate.data._files.lines import LineFormat, as_text
from skate.data._files.listing import BadFileError, File, extension_of
from skate.data._files.reading import Part
from skate.data._plan import Need

_ROWS_AT_ONCE = 2**14
_ONE_LINE = re.compile(rb"\s*\{[^\n]*\}[ \t\r]*(\n|\Z)")
_NOT_FINITE = re.compile(rb'("(?:[^"\\]|\\.)*")|NaN|Infinity')
_OFFSET = r'[T :]\d\d(Z|[+-]\d\d(:?\d\d)?)"'
_UTC = pa.timestamp("s", "UTC")
_FINER = [pa.timestamp(unit, zone) for unit in ("us", "ns") for zone in (None, "UTC")]
_DAY = re.compile(r"\d{4}-\d\d-\d\d")
_BEGINS_NESTED = re.compile(rb'\s*\{\s*"(?:[^"\\]|\\.)*"\s*:\s*[\[{]')
_FIRST_NULL, _LATER_NULL = re.compile(rb"\s*null"), re.compile(rb"\}[ \t\r]*\n\s*null")
_BY_HAND = "To keep such values, use read_text() and call json.loads in map()."


@dataclass
class JSON(LineFormat):
    column_types: Mapping[str, pa.DataType]
    other_fields: str = "infer"
    orient: str | None = None
    extensions = ("json", "jsonl", "ndjson", "ldjson")

    def can_divide(self, file: File) -> bool:
        return super().can_divide(file) and self._has_lines(file)

    def _has_lines(self, file: File) -> bool:
        with contextlib.closing(self.pieces(Part(file, 0), 2**12)) as pieces:  # type: ignore[type-var]
            filled = filter(bytes.strip, pieces)
            if not (line := _ONE_LINE.match(first := next(filled, b"{}"))):
                return False
            if self._orient(file) == "records" or not _BEGINS_NESTED.match(first):
                return True
            return bool(first[line.end() :].strip() or any(filled))  # a lone line may be a whole frame

    def _orient(self, file: File) -> str | None:
        return self.orient or ("records" if file.is_own or extension_of(file.path) in self.extensions[1:] else None)

    def survey(self, files: Sequence[File]) -> list[Part]:
        chosen, size_bytes = self.sampled(files)
        schema = pa.schema(self.column_types.items())
        for file, found in zip(
            chosen, files[0].storage.each(functools.partial(self._infer, size_bytes), chosen), strict=True
        ):
            schema = _unified(file, schema, found, is_sample=True)
        self.schema = schema
        return super().survey(files)

    def _infer(self, size_bytes: int, file: File) -> pa.Schema:
        with contextlib.closing(self._lines(Part(file, 0), size_bytes)) as pieces:  # type: ignore[type-var]
            return self._parse(file, next(pieces, b""), self.column_types).schema

    def read(self, part: Part, need: Need, block_bytes: int) -> Iterator[pa.Table]:
        assert self.schema is not None
        # Left to itself, Arrow would take a piece's texts for times wherever all of them look like one.
        fixed = {one.name: one.type for one in self.schema if _cannot_widen(one.type)} | dict(self.column_types)
        for data in self._lines(part, self.piece_bytes(need, block_bytes)):
            table = self._parse(part.file, data, fixed)
            schema = _unified(part.file, self.schema, table.schema)
            if not all(_is_cast_exact(one.type, schema.field(one.name).type) for one in table.schema):
                table = self._parse(part.file, data, dict(zip(schema.names, schema.types, strict=True)))
            if len(table) and not schema:
                raise BadFileError(part.file.path, "its objects have no fields.")
            yield tables.conform(table, schema)

    def _lines(self, part: Part, size_bytes: int) -> Iterator[bytes]:
        if part.stop is not None or self._has_lines(part.file):
            yield from self.pieces(part, size_bytes)
            return
        rows = iter(_documents(part.file, b"".join(self.pieces(part, 2**24)).decode(), self._orient(part.file)))
        while some := list(itertools.islice(rows, _ROWS_AT_ONCE)):
            yield "\n".join(map(json.dumps, some)).encode()

    def _parse(self, file: File, data: bytes, kinds: Mapping[str, pa.DataType]) -> pa.Table:
        if not data or data.isspace():
            return tables.EMPTY
        parsing = arrow.ParseOptions(pa.schema(kinds.items()), True, self.other_fields)
        try:
            table = _read_standard(data, parsing)
        except ARROW_ERRORS as error:
            # Python writes NaN and Infinity, which JSON does not have. The largest float stands in for the second.
            if b"NaN" in data and (standard := _replaced(data, b"NaN", b"null")) != data:
                return self._parse(file, standard, kinds)
            if b"Infinity" in data and (standard := _replaced(data, b"Infinity", b"%r" % sys.float_info.max)) != data:
                return _with_leaves(self._parse(file, standard, kinds), _unbounded)
            texts = [name for name, kind in self.column_types.items() if columns.is_text(kind)]
            if texts and "changed from string" in str(error) and (quoted := _quoted(data, texts)):
                return self._parse(file, quoted, kinds)
            raise BadFileError(file.path, _explained(str(error), data)) from None
        for name, column in zip(table.column_names, table.columns, strict=True):
            if name not in self.column_types and _may_be_rounded(column):
                for found in re.finditer(rb"[:,[]\s*(-?[0-9]{16,})\s*[],}]", data):
                    if float(number := int(found[1])) != number and _holds(column, float(number)):
                        raise BadFileError(
                            file.path,
                            f"the column {name!r} has the integer {number}, which would be rounded to a float. Give "
                            f'its type, as in column_types={{{name!r}: "uint64"}}. {_BY_HAND}',
                        )
        timed = [name for name in table.column_names if name not in kinds and "timestamp" in str(table[name].type)]
        # Arrow takes text for times, applies their offsets, and then forgets that there were any.
        if timed and (file.is_exact or pc.match_substring_regex(as_text(data), _OFFSET)[0].as_py()):
            texts = _with_leaves(table.select(timed), _times_as_text).schema
            again = self._parse(file, data, dict(zip(texts.names, texts.types, strict=True)) | dict(kinds))
            for name in () if file.is_exact else timed:
                again = tables.with_column(again, name, again[name].cast(_zoned(table[name].type, again[name])))
            table = again.select(table.column_names)
        for name in () if file.is_exact else set(table.column_names).difference(kinds):
            if any(map(_begins_with_day, _leaves(table[name]))):
                table = tables.with_column(table, name, _with_leaves(table.select([name]), _finer_times)[name])
        return table


def _quoted(data: bytes, names: Sequence[str]) -> bytes | None:
    """The lines with these fields as text, spelled as they are. None if that changes nothing."""
    try:
        rows = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode_lines(data)
    except msgspec.DecodeError:
        return None
    bare = [(row, name) for row in rows for name in names if bytes(row.get(name, b"null"))[:1] not in b'"n']
    for row, name in bare:
        row[name] = msgspec.Raw(msgspec.json.encode(bytes(row[name]).decode()))
    return msgspec.json.Encoder().encode_lines(rows) if bare else None


def _begins_with_day(leaf: Any) -> bool:
    return types.is_string(leaf.type) and any(_DAY.match(text) for text in leaf.drop_null()[:1].to_pylist())


def _finer_times(leaf: pa.Array) -> pa.Array:
    """Arrow takes text for times only if none has a fraction of a second."""
    for kind in _FINER if _begins_with_day(leaf) else ():
        with contextlib.suppress(pa.ArrowInvalid):
            leaf.drop_null()[:1].cast(kind)  # Arrow is slow to fail on many cells
            return leaf.cast(kind)
    return leaf


def _replaced(data: bytes, word: bytes, value: bytes) -> bytes:
    return _NOT_FINITE.sub(lambda found: value if found[0] == word else found[0], data)


def _with_leaves(table: pa.Table, change: Callable[[pa.Array], pa.Array]) -> pa.Table:
    def changed(array: pa.Array) -> pa.Array:
        if types.is_struct(array.type) and array.type.num_fields:
            names = [one.name for one in array.type]
            return pa.StructArray.from_arrays(list(map(changed, array.flatten())), names, mask=array.is_null())
        if types.is_list(array.type):
            return pa.ListArray.from_arrays(array.offsets, changed(array.values), mask=array.is_null())
        return change(array)

    return pa.table([changed(columns.whole(column)) for column in table.columns], table.column_names)


def _unbounded(leaf: pa.Array) -> pa.Array:
    if not types.is_float64(leaf.type):
        return leaf
    return pc.if_else(pc.equal(pc.abs(leaf), sys.float_info.max), pc.multiply(leaf, math.inf), leaf)


def _times_as_text(leaf: pa.Array) -> pa.Array:
    return leaf.cast(pa.string()) if types.is_timestamp(leaf.type) else leaf


def _zoned(kind: pa.DataType, texts: Any) -> pa.DataType:
    """Times that all have offsets are in UTC. If only some have, they stay text."""
    if types.is_struct(kind):
        return pa.struct((one.name, _zoned(one.type, pc.struct_field(texts, [one.name]))) for one in kind)
    if types.is_list(kind):
        return pa.list_(_zoned(kind.value_type, pc.list_flatten(texts)))
    for fitting in (kind, _UTC):
        with contextlib.suppress(pa.ArrowInvalid):
            return texts.cast(fitting).type
    return pa.string()


def _read_standard(data: bytes, parsing: arrow.ParseOptions) -> pa.Table:
    """Older releases of Arrow let NaN, Infinity and rows that are null pass. Files must read alike on all."""
    if not _FIRST_NULL.match(data):
        reading = arrow.ReadOptions(use_threads=False, block_size=len(data) + 1)
        table = arrow.read_json(pa.BufferReader(data), reading, parsing)
        has_null_row = all(column.null_count for column in table.columns) and _LATER_NULL.search(data)
        if not (has_null_row or (any(map(_is_unbounded, table.columns)) and (b"NaN" in data or b"Inf" in data))):
            return table
    raise pa.ArrowInvalid("it is not standard JSON")


def _documents(file: File, text: str, orient: str | None) -> list[Any]:
    """The rows of arrays and objects that follow one another."""
    rows: list[Any] = []
    decoder, at = json.JSONDecoder(), 0
    while found := re.compile(r"\S").search(text, at):
        try:
            value, at = decoder.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            raise BadFileError(file.path, f"it is not valid JSON: {error}.") from None
        if isinstance(value, dict) and not rows and not re.compile(r"\S").search(text, at):
            value = frame_rows(file.path, value, orient)
        rows += value if isinstance(value, list) else [value]
    for row in rows:
        if not isinstance(row, dict):
            raise BadFileError(file.path, f"each row must be an object, but one is {row!r:.80}. {_BY_HAND}")
    return rows


def _explained(message: str, data: bytes) -> str:
    if found := re.search(r"Column\(/(.+)\) changed from (\w+) to (\w+)", message):
        as_texts = "" if "/" in found[1] else f"To read all as text, pass column_types={{{found[1]!r}: str}}. "
        return f"the column {found[1]!r} has values of two types, {found[2]} and {found[3]}. {as_texts}{_BY_HAND}"
    if "timestamp" in message:
        return f'{message}. A column began with times, and has other text. Pass column_types={{NAME: "string"}}.'
    for line in filter(bytes.strip, data.splitlines()):
        try:
            row = msgspec.json.decode(line)
        except msgspec.DecodeError as error:
            return f"the line {line.decode()!r:.100} is not standard JSON ({error}). {_BY_HAND}"
        if not isinstance(row, dict):
            return f"each row must be an object, but one is {row!r:.80}. {_BY_HAND}"
    return f"{message}."


def _leaves(column: Any) -> list[Any]:
    if types.is_struct(column.type):
        return [leaf for child in column.flatten() for leaf in _leaves(child)]
    return _leaves(pc.list_flatten(column)) if types.is_list(column.type) else [column]


def _floats(column: Any) -> list[Any]:
    return [leaf for leaf in _leaves(column) if types.is_float64(leaf.type)]


def _is_unbounded(column: Any) -> bool:
    floats = (leaf for leaf in _leaves(column) if types.is_floating(leaf.type))
    return any(pc.all(pc.is_finite(leaf)).as_py() is False for leaf in floats)


def _may_be_rounded(column: Any) -> bool:
    return any((pc.max(pc.abs(leaf)).as_py() or 0) >= 2**53 for leaf in _floats(column))


def _holds(column: Any, number: float) -> bool:
    return any(pc.any(pc.equal(leaf, number)).as_py() for leaf in _floats(column))


def _cannot_widen(kind: pa.DataType) -> bool:
    return bool(types.is_string(kind) or types.is_float64(kind) or types.is_boolean(kind))


def _is_cast_exact(found: pa.DataType, wanted: pa.DataType) -> bool:
    return bool(found == wanted or types.is_null(found) or types.is_integer(found))


def _widest(one: pa.DataType, other: pa.DataType) -> pa.DataType | None:
    if types.is_list(one) and types.is_list(other):
        inner = _widest(one.value_type, other.value_type)
        return None if inner is None else pa.list_(inner)
    if types.is_struct(one) and types.is_struct(other):
        kinds = {field.name: field.type for field in one}
        kinds |= {field.name: _widest(kinds.get(field.name, field.type), field.type) for field in other}
        return None if any(kind is None for kind in kinds.values()) else pa.struct(kinds.items())
    if {one, other} <= {pa.string(), pa.timestamp("s"), _UTC, *_FINER}:
        return (types.is_timestamp(one) == types.is_timestamp(other) and tables.promoted(one, other)) or pa.string()
    return tables.promoted(one, other)


def _unified(file: File, known: pa.Schema, found: pa.Schema, is_sample: bool = False) -> pa.Schema:
    kinds = dict(zip(known.names, known.types, strict=True))
    for name, kind in zip(found.names, found.types, strict=True):
        before = kinds.get(name, kind)
        if (widest := _widest(before, kind)) is None:
            raise BadFileError(file.path, f"the column {name!r} is {kind} here, but {before} elsewhere. {_BY_HAND}")
        if not is_sample and types.is_timestamp(before) and not types.is_timestamp(widest) and name in known.names:
            raise BadFileError(
                file.path,
                f"the column {name!r} began with times, and has other text, or times both with and without "
                f'an offset. Pass column_types={{{name!r}: "string"}}.',
            )
        kinds[name] = widest
    return pa.schema(kinds.items())
