"""Sorts a dataset, or brings each key's rows together for a function."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa

from skate.data import _tables as tables
from skate.data._execution.blocks import Call, count_bytes, schema_of
from skate.data._execution.run import Downstream, Run
from skate.data._operators.exchange import merged
from skate.data._operators.keys import Keys
from skate.data._operators.ranges import exchange_ranges
from skate.data._plan import Need, Rearranged
from skate.data._steps import Function, MapBatches, Wanted
from skate.data._tables import Chunk


@dataclass(eq=False)
class Sort(Rearranged):
    keys: Keys
    divides_keys = True

    def describe(self, need: Need) -> str:
        return f"{self.name}({self.keys})"

    def asks(self, need: Need) -> Wanted:
        return need.plus(self.keys.names)

    def count(self, run: Run, size_bytes: int) -> int:
        return run.sizing.sparing_count(size_bytes)

    def calls(self, run: Run, after: Downstream, need: Need) -> list[Call]:
        blocks = self.plan.collect(run, self.asks(need))
        if schema := schema_of(blocks):
            self.keys.of(tables.empty(schema))  # which refuses bad keys before any task starts
        count = self.count(run, count_bytes(blocks))
        partitions = exchange_ranges(run, self.name, blocks, schema, self.keys, count, divides_keys=self.divides_keys)
        if not self.is_exact:
            partitions = list(filter(None, partitions)) or [[]]
        return [Call(inputs, functools.partial(_sorted, self.keys, schema)) for inputs in partitions]


def _sorted(keys: Keys, schema: pa.Schema, *chunks: Chunk) -> Iterator[Chunk]:
    table, sources = merged(schema, chunks)
    yield Chunk(keys.sort(table.combine_chunks()), sources)


class Group(Sort):
    """Each task gets one chunk of whole groups."""

    divides_keys = False

    def count(self, run: Run, size_bytes: int) -> int:
        """A function may take long over little data."""
        return run.sizing.count(size_bytes)


@dataclass(eq=False)
class RepartitionByKey(Group):
    blocks: int
    is_exact = True

    def count(self, run: Run, size_bytes: int) -> int:
        return self.blocks


class MapGroups(MapBatches):
    """It must be the first step after `Group`."""

    def __init__(self, function: Function, keys: Keys, batch_format: str | None) -> None:
        super().__init__(function, None, batch_format, copy=True)
        self.keys = keys

    def gather(self, chunks: Iterator[Chunk], block_bytes: int) -> Iterator[Chunk]:
        return (Chunk(group, sources) for table, sources in chunks for group in self.keys.groups(table))
