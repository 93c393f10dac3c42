"""The one shuffle. It sends each row to the partition that a function assigns it, and keeps the order within each.

The pieces in between are ordinary objects, so the store spills them and a lost one is made again.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from skate.data import _tables as tables
from skate.data._execution.blocks import Block, Call, bundle, count_rows, drain
from skate.data._execution.run import BARRIER, Run
from skate.data._tables import Chunk

Assign = Callable[[pa.Table, int], tuple[pa.Table, np.ndarray]]
"""Takes rows and the position of the first in the dataset. Gives the rows to send, and the partition of each."""

_PARTITION = "skate.partition"
_LEAST_PIECE_BYTES = 2**17
_FAN_OUTS = 16, 128


def exchange(
    run: Run, name: str, blocks: list[Block], schema: pa.Schema, count: int, assign: Assign
) -> list[list[Block]]:
    """Empty `blocks`, and return those of each partition.

    Cutting every block for every partition would make a number of pieces that grows with the square of the data.
    So many partitions are reached in several rounds, each of which cuts a block only so many ways.
    """
    if count == 1:
        return [[block for block in drain(blocks) if block.rows]]
    task_bytes = run.sizing.block_bytes
    fan_out = min(max(task_bytes // _LEAST_PIECE_BYTES, _FAN_OUTS[0]), _FAN_OUTS[1])
    rounds = next(rounds for rounds in itertools.count(1) if fan_out**rounds >= count)
    fan_out = math.ceil(count ** (1 / rounds))
    groups = {0: blocks}
    for left in reversed(range(rounds)):
        stride, calls, targets = fan_out**left, [], []
        for low, held in groups.items():
            lows, position = range(low, min(count, low + stride * fan_out), stride), 0
            # Neighbours on one node share a task, unless that would leave CPUs idle.
            size_bytes = min(task_bytes, sum(block.size_bytes for block in held) * len(groups) // run.sizing.count(0))
            for _, near in itertools.groupby(drain(held), lambda block: block.payload.node):
                for inputs in bundle(near, rows=1, size_bytes=size_bytes * 3 // 4):
                    first = _First(assign, schema, position) if left == rounds - 1 else None
                    calls.append(Call(inputs, _Split(lows, first)))
                    targets.append(lows)
                    position += count_rows(inputs)
        groups = {}
        for lows, pieces in zip(targets, run.stage(f"{name}Split", calls, BARRIER, is_exact=True), strict=True):
            for low, piece in zip(lows, pieces, strict=True):
                if piece.rows:
                    groups.setdefault(low, []).append(piece)
    return [groups.get(partition, []) for partition in range(count)]


def merged(schema: pa.Schema, chunks: tuple[Chunk, ...]) -> Chunk:
    """One table with this schema, even of no chunks."""
    conformed = [Chunk(tables.conform(table, schema), sources) for table, sources in chunks if len(table)]
    return tables.merge(conformed) if conformed else Chunk(tables.empty(schema))


@dataclass
class _First:
    """What only the first round needs. Later ones find each row's partition in a column."""

    assign: Assign
    schema: pa.Schema
    position: int


@dataclass
class _Split:
    lows: range
    first: _First | None

    def __call__(self, *chunks: Chunk) -> Iterator[Chunk]:
        if self.first:
            table, sources = merged(self.first.schema, chunks)
            table, partitions = self.first.assign(table, self.first.position)
        else:
            table, sources = tables.merge(chunks)
            table, partitions = table.drop_columns(_PARTITION), table[_PARTITION].to_numpy()
        if self.lows.step > 1:
            table = table.append_column(_PARTITION, pa.array(partitions.astype(np.uint32)))
        if self.lows.start or self.lows.step > 1:
            partitions = (partitions.astype(np.uint32) - self.lows.start) // self.lows.step
        pieces = partitions.astype(np.uint8, copy=False)
        order, table = np.argsort(pieces, kind="stable"), table.combine_chunks()
        bounds = [*np.searchsorted(pieces[order], np.arange(len(self.lows), dtype=np.uint8)), len(table)]
        for start, stop in itertools.pairwise(bounds):
            yield Chunk(table.take(order[start:stop]), sources)
