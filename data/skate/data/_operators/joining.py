"""Joins two datasets. Arrow matches the keys, and the other columns are taken by index, so they may have any type.

Both sides are divided by the same ranges of keys, unless one is small enough to go whole to every task. Where a
partition is still large, as a very common key makes it, its larger side is joined a slice at a time.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from skate.data import _columns as columns
from skate.data import _tables as tables
from skate.data._execution.blocks import Block, Call, bundle, count_bytes, schema_of
from skate.data._execution.run import BARRIER, Downstream, Run
from skate.data._operators.exchange import exchange, merged
from skate.data._operators.keys import Keys
from skate.data._operators.ranges import choose_ranges, sample_keys
from skate.data._plan import Need, Plan, Source
from skate.data._tables import Chunk

JOIN_TYPES = ("inner", "left_outer", "right_outer", "full_outer", "left_semi", "right_semi", "left_anti", "right_anti")
_SIDES = ("left", "right")
_ROWS_AT_ONCE = 2**18


@dataclass(eq=False)
class Join(Source):
    plans: tuple[Plan, Plan]
    keys: tuple[Keys, Keys]
    join_type: str
    suffixes: tuple[str | None, str | None]

    @property
    def inputs(self) -> tuple[Plan, ...]:
        return self.plans

    def describe(self, need: Need) -> str:
        return f"Join({self.join_type} on {self.keys[0]})"

    def calls(self, run: Run, after: Downstream, need: Need) -> list[Call]:
        sides = [plan.collect(run) for plan in self.plans]
        matcher = _Matcher(self._schemas(sides), self.keys, self.join_type, self.suffixes)
        matcher.assemble(*map(tables.empty, matcher.schemas), *[pa.array([], pa.int64())] * 2)  # checks the names
        calls = []
        for left, right in self._partitions(run, sides, matcher):
            calls += _calls_for(run, matcher, (left, right))
        return calls

    def _schemas(self, sides: list[list[Block]]) -> tuple[pa.Schema, pa.Schema]:
        """Each pair of keys gets one type."""
        fields = []
        for blocks, keys in zip(sides, self.keys, strict=True):
            schema = schema_of(blocks) or pa.schema([(name, pa.null()) for name in keys.names])
            keys.of(tables.empty(schema))
            fields.append(dict(zip(schema.names, schema.types, strict=True)))
        for left, right in zip(self.keys[0].names, self.keys[1].names, strict=True):
            kind = tables.common_type(fields[0][left], fields[1][right])
            if isinstance(kind, pa.BaseExtensionType):
                raise TypeError(
                    f"Cannot join on {left!r}, which is {fields[0][left]}, and {right!r}, which is {fields[1][right]}. "
                    "Give both the same type first."
                )
            fields[0][left] = fields[1][right] = kind.value_type if types.is_dictionary(kind) else kind
        return pa.schema(fields[0].items()), pa.schema(fields[1].items())

    def _partitions(self, run: Run, sides: list[list[Block]], matcher: _Matcher) -> list[tuple[list[Block], ...]]:
        sizes = list(map(count_bytes, sides))
        if min(sizes) <= run.sizing.block_bytes // 4:
            return [tuple(sides)]
        count, each = run.sizing.count(sum(sizes)), list(zip(sides, matcher.schemas, self.keys, strict=True))
        samples = [sample for side in each for sample in sample_keys(run, self.name, *side, count)]
        divided = [
            exchange(run, self.name, blocks, schema, count, choose_ranges(keys, samples, count))
            for blocks, schema, keys in each
        ]
        return list(zip(*divided, strict=True))


def _calls_for(run: Run, matcher: _Matcher, sides: tuple[list[Block], list[Block]]) -> list[Call]:
    large = int(count_bytes(sides[1]) > count_bytes(sides[0]))
    slice_bytes = max(count_bytes(sides[1 - large]), min(run.sizing.block_bytes, 2**22))
    slices = list(bundle(sides[large], rows=1, size_bytes=slice_bytes))

    def call(join_type: str, part: list[Block]) -> Call:
        left, right = (sides[0], part) if large else (part, sides[1])
        return Call([*left, *right], functools.partial(replace(matcher, join_type=join_type), len(left)))

    if len(slices) <= 1:
        return [call(matcher.join_type, sides[large])]
    small, kind = _SIDES[1 - large], matcher.join_type
    if not kind.startswith((small, "full")):
        return [call(kind, part) for part in slices]
    # No one slice shows whether a row of the small side has a match. The distinct keys of them all do.
    distinct = functools.partial(_matching_keys, matcher, large)
    probes = [Call([*part, *sides[1 - large]], functools.partial(distinct, len(part))) for part in slices]
    keys = list(itertools.chain.from_iterable(run.stage("JoinKeys", probes, BARRIER)))
    if not kind.endswith("outer"):
        return [call(kind, keys)]
    matched = f"{_SIDES[large]}_outer" if kind == "full_outer" else "inner"
    return [*(call(matched, part) for part in slices), call(f"{small}_unmatched", keys)]


def _matching_keys(matcher: _Matcher, side: int, split: int, *chunks: Chunk) -> Iterator[Chunk]:
    ours = matcher.keys[side].of(merged(matcher.schemas[side], chunks[:split]).table)
    theirs = matcher.keys[1 - side].of(merged(matcher.schemas[1 - side], chunks[split:]).table)
    names = ours.column_names
    found = ours.join(theirs, names, join_type="left semi", use_threads=False)
    yield Chunk(found.group_by(names, use_threads=False).aggregate([]).rename_columns(list(matcher.keys[side].names)))


@dataclass
class _Matcher:
    schemas: tuple[pa.Schema, pa.Schema]
    keys: tuple[Keys, Keys]
    join_type: str
    """Or `left_unmatched` or `right_unmatched`, which are the rows that an outer join adds."""
    suffixes: tuple[str | None, str | None]

    def __call__(self, split: int, *chunks: Chunk) -> Iterator[Chunk]:
        left, right = merged(self.schemas[0], chunks[:split]), merged(self.schemas[1], chunks[split:])
        sides = left.table.combine_chunks(), right.table.combine_chunks()
        numbered = [
            keys.of(table).append_column(side, pa.array(np.arange(len(table))))
            for keys, table, side in zip(self.keys, sides, _SIDES, strict=True)
        ]
        kind = self.join_type.replace("unmatched", "anti").replace("_", " ")
        pairs = numbered[0].join(numbered[1], numbered[0].column_names[:-1], join_type=kind, use_threads=False)
        present = [side for side in _SIDES if side in pairs.column_names]
        pairs = pairs.select(present).sort_by([(side, "ascending") for side in present])
        for start in range(0, max(1, len(pairs)), _ROWS_AT_ONCE):
            some = pairs.slice(start, _ROWS_AT_ONCE)
            rows = [some[side] if side in present else pa.nulls(len(some), pa.int64()) for side in _SIDES]
            yield Chunk(self.assemble(*sides, *rows), left.sources + right.sources)

    def assemble(self, left: pa.Table, right: pa.Table, left_rows: pa.Array, right_rows: pa.Array) -> pa.Table:
        if self.join_type.endswith(("semi", "anti")):
            return left.take(left_rows) if self.join_type.startswith("left") else right.take(right_rows)
        left, right = left.take(left_rows), right.take(right_rows)
        for ours, theirs in zip(self.keys[0].names, self.keys[1].names, strict=True):
            if left_rows.null_count and not types.is_null(left[ours].type):
                left = tables.with_column(left, ours, pc.coalesce(*map(columns.whole, (left[ours], right[theirs]))))
        right = right.drop_columns(list(self.keys[1].names))
        shared = set(left.column_names) & set(right.column_names)
        names = [
            name + (suffix or "") * (name in shared and name not in keys)
            for table, suffix, keys in zip((left, right), self.suffixes, (self.keys[0].names, ()), strict=True)
            for name in table.column_names
        ]
        if len(set(names)) < len(names):
            unnamed = ' The one without a name is an index that pandas saved, and drop_columns([""]) removes it.'
            raise ValueError(
                f"Both datasets have the columns {sorted(shared)}. Give left_suffix or right_suffix."
                + unnamed * ("" in shared)
            )
        return pa.Table.from_arrays([*left.columns, *right.columns], names=names)
