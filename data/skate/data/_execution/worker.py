"""The body of every task: open the inputs, pass them through the steps, and yield blocks and then a report."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

import skate
from skate.data import _tables as tables
from skate.data._steps import Step, blaming
from skate.data._tables import EMPTY, Chunk

Opener = Callable[..., Iterable[Chunk]]
"""Takes a task's input chunks, if it has any, and gives the first stream of rows."""

Span = tuple[int, int, tuple[str, ...]]
"""The start, length and source files of a part of a table."""


def pass_on(*chunks: Chunk) -> Iterable[Chunk]:
    return chunks


@dataclass(frozen=True)
class Work:
    """What all the tasks of a stage share."""

    steps: tuple[Step, ...]
    block_bytes: int
    is_exact: bool = False
    """Whether each chunk is a block, whatever its size."""


class Output(NamedTuple):
    rows: int
    size_bytes: int
    schema: pa.Schema
    sources: tuple[str, ...]


class Report(NamedTuple):
    node: str
    outputs: list[Output]
    rows: list[int]
    """Those that the opener gave, and then each step."""
    seconds: list[float]


class _Meter:
    def __init__(self, chunks: Iterable[Chunk]) -> None:
        self._chunks = iter(chunks)
        self.rows = 0
        self.seconds = 0.0
        """It includes the time of all before it."""

    def __iter__(self) -> _Meter:
        return self

    def __next__(self) -> Chunk:
        began = time.perf_counter()
        try:
            chunk = next(self._chunks)
        finally:
            self.seconds += time.perf_counter() - began
        self.rows += len(chunk.table)
        return chunk


def perform(work: Work, opener: Opener, spans: list[Span], *inputs: pa.Table) -> Iterator[Any]:
    def opened() -> Iterator[Chunk]:
        parts = zip(inputs, spans, strict=True)
        yield from opener(*(Chunk(table.slice(start, rows), sources) for table, (start, rows, sources) in parts))

    meters = [_Meter(opened())]
    for step in work.steps:
        meters.append(_Meter(step.apply(meters[-1], work.block_bytes)))
    outputs: list[Output] = []
    for table, sources in meters[-1] if work.is_exact else _blocks(meters[-1], work.block_bytes):
        # Pickle sends an object that recurs only once.
        schema = outputs[-1].schema if outputs and outputs[-1].schema.equals(table.schema) else table.schema
        outputs.append(Output(len(table), table.nbytes, schema, sources))
        yield table
    seconds = [later - earlier for earlier, later in itertools.pairwise([0, *(meter.seconds for meter in meters)])]
    yield Report(skate.get_runtime_context().get_node_id(), outputs, [meter.rows for meter in meters], seconds)


def _blocks(chunks: Iterator[Chunk], block_bytes: int) -> Iterator[Chunk]:
    """At least one, and none far above the size."""
    is_empty = True
    for table, sources in tables.coalesce(chunks, block_bytes):
        is_empty = False
        count = max(1, min(len(table), table.nbytes // block_bytes))
        for start, stop in itertools.pairwise(tables.even_bounds(len(table), count)):
            part = table.slice(start, stop - start)
            is_fragmented = part.num_columns and part.column(0).num_chunks > 8
            yield Chunk(part.combine_chunks() if is_fragmented else part, sources)
    if is_empty:
        yield Chunk(EMPTY)


class MapWorker:
    """An actor of a pool. Its user's class is made in `start`, so that an error there arrives like any other."""

    def start(self, work: Work) -> None:
        self._work = work
        for step in work.steps:
            if step.function:
                with blaming(step.name, ()):
                    step.function.prepare()

    def perform(self, opener: Opener, spans: list[Span], *inputs: pa.Table) -> Iterator[Any]:
        yield from perform(self._work, opener, spans, *inputs)
