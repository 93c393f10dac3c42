"""MapReduce over any Python keys and values. Pairs travel as one pickle for each bucket of keys."""

from __future__ import annotations

import dataclasses
import datetime
import enum
import functools
import itertools
import numbers
import pickle
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa

from skate import cloudpickle
from skate.data import _batches as batches
from skate.data import _tables as tables
from skate.data._execution.blocks import Call, count_bytes
from skate.data._execution.demands import Demand
from skate.data._execution.run import Downstream, Run
from skate.data._operators.exchange import exchange, merged
from skate.data._plan import Derived, Need, Plan
from skate.data._steps import Function, RowStep, Step, blaming
from skate.data._tables import Chunk

_BUCKETS = 1024
_VALUES_AT_ONCE = 2**19
_SCHEMA = pa.schema([("bucket", pa.int32()), ("pairs", pa.large_binary())])

Pairs = dict[Any, list[Any]]


def map_reduced(plan: Plan, mapper: Function, reducer: Function, combiner: Function | None, demand: Demand) -> Plan:
    return Plan(Shuffle(plan.then(Emit(mapper, combiner), demand)), (Reduce(reducer),), demand)


def stable_hash(key: Any) -> int:
    """Equal keys get the same number in every process, which Python's own hash of text does not give."""
    if isinstance(key, str):
        return zlib.crc32(key.encode("utf-8", "surrogatepass"))
    if isinstance(key, bytes):
        return zlib.crc32(key)
    if isinstance(key, numbers.Number | np.bool_ | datetime.timedelta | UUID):
        return hash(key) if key == key else 0
    if isinstance(key, tuple | frozenset):
        return hash((tuple if isinstance(key, tuple) else frozenset)(map(stable_hash, key)))
    if isinstance(key, datetime.datetime):
        return hash(key - datetime.datetime(1970, 1, 1, tzinfo=key.tzinfo and datetime.timezone.utc))
    if key is None or isinstance(key, datetime.date | enum.Enum | PurePath):
        return stable_hash(str(key))
    if dataclasses.is_dataclass(key):
        return stable_hash(tuple(getattr(key, field.name) for field in dataclasses.fields(key) if field.compare))
    raise TypeError(
        f"A key must be text, bytes, a number, a date, None, or a tuple or dataclass of those, not {key!r}."
    )


class Emit(RowStep):
    def __init__(self, mapper: Function, combiner: Function | None) -> None:
        super().__init__(mapper)
        self.combiner = combiner

    def apply(self, chunks: Iterator[Chunk], block_bytes: int) -> Iterator[Chunk]:
        mapper, held, count = self.function.prepare(), defaultdict[Any, list[Any]](list), 0
        sources: dict[str, None] = {}
        for chunk in self.gather(chunks, block_bytes):
            sources |= dict.fromkeys(chunk.sources)
            with blaming(self.name, chunk.sources):
                for row in batches.to_rows(chunk.table):
                    for pair in mapper(row) or ():
                        if not isinstance(pair, tuple | list) or len(pair) != 2:
                            raise TypeError(f"A mapper must yield or return (key, value) pairs, but gave {pair!r:.80}.")
                        held[pair[0]].append(pair[1])
                        count += 1
                    if count >= _VALUES_AT_ONCE:
                        yield Chunk(self._packed(held), tuple(sources))
                        held, count = defaultdict(list), 0
        with blaming(self.name, tuple(sources)):
            yield Chunk(self._packed(held), tuple(sources))

    def _packed(self, held: Pairs) -> pa.Table:
        buckets: dict[int, Pairs] = defaultdict(dict)
        combine = self.combiner and self.combiner.target
        for key, values in held.items():
            buckets[stable_hash(key) % _BUCKETS][key] = [combine(key, values)] if combine else values
        return pa.table([list(buckets), list(map(cloudpickle.dumps, buckets.values()))], schema=_SCHEMA)


class Shuffle(Derived):
    def calls(self, run: Run, after: Downstream, need: Need) -> list[Call]:
        blocks = self.plan.collect(run)
        count = min(_BUCKETS, run.sizing.count(count_bytes(blocks)))
        partitions = exchange(run, self.name, blocks, _SCHEMA, count, functools.partial(_assign, count))
        return [Call(inputs, _by_bucket) for inputs in partitions if inputs]


def _assign(count: int, table: pa.Table, position: int) -> tuple[pa.Table, np.ndarray]:
    return table, table["bucket"].to_numpy() * count // _BUCKETS


def _by_bucket(*chunks: Chunk) -> Iterator[Chunk]:
    table, sources = merged(_SCHEMA, chunks)
    yield Chunk(table.sort_by("bucket"), sources)


@dataclass
class Reduce(Step):
    function: Function

    def transform(self, table: pa.Table) -> Iterator[pa.Table]:
        results = _reduced(table, self.function.target)
        while rows := list(itertools.islice(results, _VALUES_AT_ONCE)):
            yield batches.from_rows(rows, tables.EMPTY)


def _reduced(table: pa.Table, reducer: Callable[[Any, list[Any]], Any]) -> Iterator[dict[str, Any]]:
    """Only one bucket's values are Python objects at a time."""
    rows = zip(table["bucket"].to_pylist(), table["pairs"], strict=True)
    for _, pickles in itertools.groupby(rows, lambda row: row[0]):
        gathered: Pairs = defaultdict(list)
        for _, data in pickles:
            for key, values in pickle.loads(data.as_buffer()).items():
                gathered[key] += values
        for key, values in gathered.items():
            yield {"key": key, "value": reducer(key, values)}
