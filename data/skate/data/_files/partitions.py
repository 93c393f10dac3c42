"""Turns the values of partition columns into the names of folders, and back.

A folder's name is text, so the types of those values are part of the names of the files in it.
"""

from __future__ import annotations

import datetime
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote, unquote

import pyarrow as pa
from pyarrow import types

from skate.data import _columns as columns
from skate.data import _tables as tables
from skate.data._extensions import OBJECT
from skate.data._files.listing import File
from skate.data.datasource import Partitioning

_NULL_FOLDER = "__HIVE_DEFAULT_PARTITION__"
_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}


def folder_name(name: str, value: Any) -> str:
    text = _NULL_FOLDER if value is None or value != value else quote(str(value), safe="")
    return re.sub(r"^\.", "%2E", f"{quote(name, safe=' ')}={text}")  # which would be hidden


def type_tag(name: str, kind: pa.DataType) -> str:
    kind = kind.value_type if types.is_dictionary(kind) else kind
    if types.is_timestamp(kind):
        return f"timestamp_{kind.unit}_{quote(kind.tz or '', safe='')}"
    if types.is_decimal128(kind):
        return f"decimal_{kind.precision}_{kind.scale}"
    tests = (columns.is_text, columns.is_number, types.is_boolean, types.is_null, types.is_date, types.is_time)
    if not any(test(kind) for test in tests):
        raise TypeError(f"Cannot partition by {name!r}: a folder's name cannot hold {kind}. Convert it to text first.")
    return "string" if columns.is_text(kind) else str(kind).replace("[", "_").removesuffix("]")


def tagged_type(tag: str) -> pa.DataType:
    match tag.split("_", 2):
        case ["timestamp", unit, zone]:
            return pa.timestamp(unit, unquote(zone) or None)
        case ["decimal", precision, scale]:
            return pa.decimal128(int(precision), int(scale))
        case [name, unit]:
            return pa.type_for_alias(f"{name}[{unit}]")
    return pa.type_for_alias(tag)


def hive_texts(folders: Sequence[str]) -> dict[str, str | None]:
    pairs = (folder.split("=") for folder in folders if folder.count("=") == 1 and folder[0] != "=")
    return {unquote(name): None if text == _NULL_FOLDER else unquote(text) for name, text in pairs}


def typed(text: str | None, kind: pa.DataType) -> pa.Scalar:
    if text is None:
        return pa.scalar(None, kind)
    return pa.scalar(datetime.time.fromisoformat(text), kind) if types.is_time(kind) else pa.array([text]).cast(kind)[0]


def partition_values(partitioning: Partitioning, files: Sequence[File], base: str) -> dict[str, dict[str, pa.Scalar]]:
    """The columns that each file's folders give. A column is text unless all the files agree on another type."""
    texts = {file.path: found for file in files if (found := _texts(partitioning, file.path, base))}
    kinds: dict[str, pa.DataType] = {}
    for file in files:
        own = dict(zip(reversed(found := texts.get(file.path, {})), reversed(file.type_tags), strict=False))
        for name in (name for name in found if kinds.get(name) != pa.string()):
            kind = tagged_type(own.get(name, "string") if partitioning.style == "hive" else "string")
            common = tables.common_type(kinds.get(name, kind), kind)
            kinds[name] = pa.string() if common == OBJECT else common
    kinds |= {name: _TYPES[kind] for name, kind in (partitioning.field_types or {}).items()}
    values = {}
    for path, found in texts.items():
        try:
            values[path] = {name: typed(text, kinds[name]) for name, text in found.items()}
        except ValueError as error:
            raise ValueError(f"The folders of {path} do not fit their types: {error}. See field_types.") from None
    return values


def _texts(partitioning: Partitioning, path: str, base: str) -> dict[str, str | None]:
    folders = path.removeprefix(f"{base}/").split("/")[:-1]
    if partitioning.style == "hive":
        return hive_texts(folders)
    if len(names := partitioning.field_names or ()) == len(folders) or (not base and len(names) < len(folders)):
        return dict(zip(names, folders[-len(names) :], strict=True))
    raise ValueError(f"{path} is {len(folders)} folders below base_dir, but field_names is {list(names)}.")
