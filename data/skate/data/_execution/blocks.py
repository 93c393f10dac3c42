"""The driver's handles to stored tables, with what it takes to make a lost one again.

The core remakes only the single result of a task. A stage's tasks have many results, and some run on actors.
"""

from __future__ import annotations

import itertools
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import pyarrow as pa

import skate
from skate.data._execution.demands import Demand
from skate.data._execution.worker import Opener, Span, pass_on
from skate.data._tables import common_schema, even_bounds

_DEEPEST_LINEAGE = 50


@dataclass(eq=False)
class Payload:
    """A table in the object store. Its ref is replaced if it has to be made again."""

    ref: skate.ObjectRef[Any]
    node: str | None = None
    origin: Origin | None = None
    index: int = 0

    def __post_init__(self) -> None:
        if self.origin:
            self.origin.living[self.index] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return Payload, (self.ref, self.node, self.origin, self.index)


class Ingredient(NamedTuple):
    """An input of a past task. It keeps its table alive only if nothing could make that again."""

    source: Payload | Origin
    output: int
    span: Span


@dataclass(eq=False)
class Origin:
    """A task that has finished."""

    name: str
    work: skate.ObjectRef[Any]
    demand: Demand
    opener: Opener
    ingredients: list[Ingredient]
    rows: list[int]
    depth: int = field(init=False)
    living: weakref.WeakValueDictionary[int, Payload] = field(init=False, default_factory=weakref.WeakValueDictionary)

    def __post_init__(self) -> None:
        parents = (one.source.depth for one in self.ingredients if isinstance(one.source, Origin))
        self.depth = 1 + max(parents, default=0)

    def __reduce__(self) -> tuple[Any, ...]:
        return Origin, (self.name, self.work, self.demand, self.opener, self.ingredients, self.rows)

    def kept(self) -> Origin | None:
        """A loop that keeps transforming its own result must not keep all of its history."""
        return self if self.depth <= _DEEPEST_LINEAGE else None


@dataclass(frozen=True, slots=True)
class Block:
    """A run of rows in a payload. Cutting one moves no data."""

    payload: Payload
    rows: int
    size_bytes: int
    schema: pa.Schema
    sources: tuple[str, ...] = ()
    start: int = 0

    @staticmethod
    def put(table: pa.Table) -> Block:
        return Block(Payload(skate.put(table)), len(table), table.nbytes, table.schema)

    @property
    def span(self) -> Span:
        return self.start, self.rows, self.sources

    def cut(self, start: int, stop: int) -> Block:
        size_bytes = self.size_bytes * (stop - start) // max(1, self.rows)
        return replace(self, start=self.start + start, rows=stop - start, size_bytes=size_bytes)

    def divide(self, count: int) -> list[Block]:
        return list(itertools.starmap(self.cut, itertools.pairwise(even_bounds(self.rows, count))))


@dataclass
class Call:
    """One task's share of a stage."""

    inputs: Sequence[Block] = ()
    opener: Opener = pass_on
    parts: int = 1
    """If it gives one block, how many to cut that into."""


def count_rows(blocks: Iterable[Block]) -> int:
    return sum(block.rows for block in blocks)


def count_bytes(blocks: Iterable[Block]) -> int:
    return sum(block.size_bytes for block in blocks)


def schema_of(blocks: Sequence[Block]) -> pa.Schema:
    return common_schema(block.schema for block in [block for block in blocks if block.rows] or blocks)


def take_rows(blocks: deque[Block], rows: int) -> list[Block]:
    """Remove so many rows from the front, or all that there are. No rows still keep their schema."""
    if not rows:
        return [blocks[0].cut(0, 0)] if blocks else []
    taken = []
    while blocks and rows:
        if (block := blocks.popleft()).rows > rows:
            blocks.appendleft(block.cut(rows, block.rows))
            block = block.cut(0, rows)
        taken.append(block)
        rows -= block.rows
    return taken


def cut_at(blocks: Sequence[Block], bounds: Sequence[int]) -> list[list[Block]]:
    """The rows between each pair of neighbouring bounds, of which the first is 0."""
    left = deque(blocks)
    parts = [take_rows(left, stop - start) for start, stop in itertools.pairwise(bounds)]
    return [part or [block.cut(0, 0) for block in blocks[-1:]] for part in parts]


def bundle(blocks: Iterable[Block], *, rows: int = 0, size_bytes: int = 0) -> Iterator[list[Block]]:
    """Group neighbours until they have so many rows and bytes."""
    held: list[Block] = []
    held_rows = held_bytes = 0
    for block in blocks:
        held.append(block)
        held_rows, held_bytes = held_rows + block.rows, held_bytes + block.size_bytes
        if held_rows >= rows and held_bytes >= size_bytes:
            yield held
            held, held_rows, held_bytes = [], 0, 0
    if held:
        yield held


def drain(items: list[Any]) -> Iterator[Any]:
    """Empty the list from the front, so that each item is freed once it has been used."""
    items.reverse()
    while items:
        yield items.pop()
