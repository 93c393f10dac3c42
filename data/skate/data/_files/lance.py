"""Reads a Lance dataset a fragment at a time, at the version that it had when the read was planned."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa

from skate._common.packages import require
from skate.data import _tables as tables
from skate.data._execution.blocks import Call
from skate.data._execution.run import Downstream, Run
from skate.data._extensions import holds_objects
from skate.data._files.listing import BadFileError
from skate.data._files.reading import chosen_columns
from skate.data._plan import Need, Source
from skate.data._tables import Chunk

_ROWS_AT_ONCE = 2**13


class ReadLance(Source):
    def __init__(self, uri: Any, condition: str | None, opening: Mapping[str, Any]) -> None:
        self._uri = text if "://" in (text := os.fspath(uri)) else os.path.abspath(os.path.expanduser(text))
        opened = require("lance").dataset(self._uri, **opening)
        self._condition, self._opening = condition, {**opening, "version": opened.version}
        self._schema = opened.schema.remove_metadata()
        self._fragments = [fragment.fragment_id for fragment in opened.get_fragments()]
        self._rows = None if condition else opened.count_rows()
        if any(map(holds_objects, self._schema.types)):
            raise BadFileError(self._uri, "it holds pickles, and loading those could run any code.")

    def known_rows(self) -> int | None:
        return self._rows

    def known_schema(self) -> pa.Schema:
        return self._schema

    def known_files(self) -> list[str]:
        return [self._uri]

    def calls(self, run: Run, after: Downstream, need: Need) -> list[Call]:
        is_known = need.columns is not None and need.columns <= set(self._schema.names)
        names = chosen_columns(self._schema, need if is_known else Need())
        read = functools.partial(
            _read, self._uri, self._opening, pa.schema(map(self._schema.field, names)), self._condition
        )
        parts = run.sizing.count(0) if len(self._fragments) == 1 else 1
        return [Call((), functools.partial(read, fragment), parts) for fragment in self._fragments]


def _read(
    uri: str, opening: Mapping[str, Any], schema: pa.Schema, condition: str | None, fragment: int
) -> Iterator[Chunk]:
    opened = require("lance").dataset(uri, **opening).get_fragment(fragment)
    yield Chunk(tables.empty(schema), (uri,))
    for batch in opened.to_batches(columns=schema.names, filter=condition, batch_size=_ROWS_AT_ONCE):
        yield Chunk(pa.Table.from_batches([batch]).replace_schema_metadata(), (uri,))
