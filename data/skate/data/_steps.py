"""What a task does to the rows that pass through it. Each step turns one stream of chunks into another."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import pyarrow as pa

from skate.data import _batches as batches
from skate.data import _columns as columns
from skate.data import _tables as tables
from skate.data._checks import check_columns, names
from skate.data._tables import Chunk
from skate.data.expressions import Expr

Wanted = frozenset[str] | None
"""The columns that something reads. None is all of them."""

_ROWS_AT_ONCE = 4096
_BYTES_AT_ONCE = 2**23


@dataclass
class Function:
    """A user's function, or a class whose one instance in each actor is the function."""

    target: Any
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    constructor_args: tuple[Any, ...] = ()
    constructor_kwargs: Mapping[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        target = self.target.func if isinstance(self.target, functools.partial) else self.target
        return getattr(target, "__name__", type(target).__name__)

    def prepare(self) -> Callable[..., Any]:
        if inspect.isclass(self.target):
            self.target = self.target(*self.constructor_args, **self.constructor_kwargs)
        target, args, kwargs = self.target, self.args, self.kwargs
        call = (lambda value: target(value, *args, **kwargs)) if args or kwargs else target
        bodies = target, type(target).__call__
        if any(map(inspect.iscoroutinefunction, bodies)):
            return lambda value: _event_loop().run_until_complete(call(value))
        if any(map(inspect.isasyncgenfunction, bodies)):
            return lambda value: _drain(call(value))
        return call


@functools.cache
def _event_loop() -> Any:
    import asyncio

    return asyncio.new_event_loop()


def _drain(items: AsyncIterator[Any]) -> Iterator[Any]:
    with contextlib.suppress(StopAsyncIteration):
        while True:
            yield _event_loop().run_until_complete(anext(items))


@contextlib.contextmanager
def blaming(stage: str, sources: tuple[str, ...]) -> Iterator[None]:
    """An error keeps its class, and gains the stage and the files that it arose from."""
    try:
        yield
    except Exception as error:
        files = ", ".join(sources[:5]) + (f" and {len(sources) - 5:,} more" if len(sources) > 5 else "")
        note = f"In the stage {stage}" + (f", on rows from {files}" if sources else "")
        vars(error).setdefault("__notes__", []).append(note)  # add_note(), which Python 3.10 lacks
        raise


class Step:
    keeps_rows: ClassVar[bool] = False
    """Whether each row in gives one row out, regardless of the others."""
    is_light: ClassVar[bool] = False
    """Whether it costs so little that it may run with any stage's resources."""
    function: Function | None = None
    least_rows = 1

    @property
    def name(self) -> str:
        return type(self).__name__ + (f"({self.function.name})" if self.function else "")

    def needs(self, wanted: Wanted) -> Wanted:
        """The columns that it must be given, to give these."""
        return None

    def gather(self, chunks: Iterator[Chunk], block_bytes: int) -> Iterator[Chunk]:
        """Cut the stream into what `transform` takes."""
        return chunks

    def transform(self, table: pa.Table) -> Iterator[pa.Table]:
        raise NotImplementedError

    def apply(self, chunks: Iterator[Chunk], block_bytes: int) -> Iterator[Chunk]:
        for table, sources in self.gather(chunks, block_bytes):
            if len(table) or (table.num_columns and self.function is None):
                with blaming(self.name, sources):
                    for result in self.transform(table):
                        yield Chunk(result, sources)


class RowStep(Step):
    function: Function

    def __init__(self, function: Function) -> None:
        self.function = function

    def gather(self, chunks: Iterator[Chunk], block_bytes: int) -> Iterator[Chunk]:
        """Python's objects are many times the size of Arrow's values, so few exist at once."""
        for table, sources in chunks:
            rows = max(1, min(_ROWS_AT_ONCE, len(table) * _BYTES_AT_ONCE // max(1, table.nbytes)))
            for start in range(0, max(1, len(table)), rows):
                yield Chunk(table.slice(start, rows), sources)


class Map(RowStep):
    keeps_rows = True

    def transform(self, table: pa.Table) -> Iterator[pa.Table]:
        call = self.function.prepare()
        yield batches.from_rows([call(row) for row in batches.to_rows(table)], table)


class FlatMap(RowStep):
    def transform(self, table: pa.Table) -> Iterator[pa.Table]:
        call = self.function.prepare()
        rows = (made for row in batches.to_rows(table) for made in call(row))
        while some := list(itertools.islice(rows, _ROWS_AT_ONCE)):
            yield batches.from_rows(some, table)


class Filter(RowStep):
    def transform(self, table: pa.Table) -> Iterator[pa.Table]:
        call = self.function.prepare()
        yield table.filter(pa.array([bool(call(row)) for row in batches.to_rows(table)]))


class MapBatches(Step):
    function: Function

    def __init__(self, function: Function, batch_size: int | None, batch_format: str | None, copy: bool) -> None:
        self.function, self.batch_size, self.batch_format, self.copy = function, batch_size, batch_format, copy
        self.least_rows = batch_size or 1

    def gather(self, chunks: Iterator[Chunk], block_bytes: int) -> Iterator[Chunk]:
        return tables.rebatch(chunks, self.batch_size) if self.batch_size else tables.coalesce(chunks, block_bytes)

    def transform(self, table: pa.Table) -> Iterator[pa.Table]:
        result = self.function.prepare()(batches.to_batch(table, self.batch_format, self.copy))
        for batch in result if isinstance(result, Iterator) else [result]:
            yield batches.from_batch(batch, table)


class AddColumn(MapBatches):
    def __init__(self, column: str, function: Function, batch_format: str | None) -> None:
        super().__init__(function, None, batch_format, copy=True)
        self.column = column

    def transform(self, table: pa.Table) -> Iterator[pa.Table]:
        batch = batches.to_batch(table, self.batch_format)
        values = self.function.prepare()(batch)
        if self.batch_format == "pandas":
            batch[self.column] = values  # pandas aligns a series by its index, and repeats a scalar
            values = batch[self.column]
        if len(column := columns.from_any(values)) != len(table):
            raise ValueError(f"The new column {self.column!r} has {len(column)} values for {len(table)} rows.")
        yield tables.with_column(table, self.column, column)


def _also(wanted: Wanted, more: Any) -> Wanted:
    return None if wanted is None else wanted.union(more)


def _evaluated(expression: Expr, table: pa.Table) -> Any:
    value = expression._evaluate(table)
    return pa.repeat(value, len(table)) if isinstance(value, pa.Scalar) else value


@dataclass
class Where(Step):
    expression: Expr

    @property
    def name(self) -> str:
        return f"Filter({self.expression})"

    def needs(self, wanted: Wanted) -> Wanted:
        return _also(wanted, self.expression._columns)

    def transform(self, table: pa.Table) -> Iterator[pa.Table]:
        yield table.filter(_evaluated(self.expression, table))


@dataclass
class WithColumn(Step):
    column: str
    expression: Expr
    keeps_rows = True

    def needs(self, wanted: Wanted) -> Wanted:
        return None if wanted is None else (wanted - {self.column}) | self.expression._columns

    def transform(self, table: pa.Table) -> Iterator[pa.Table]:
        yield tables.with_column(table, self.column, _evaluated(self.expression, table))


@dataclass
class Select(Step):
    columns: tuple[str, ...]
    keeps_rows = is_light = True

    def needs(self, wanted: Wanted) -> Wanted:
        return frozenset(self.columns)

    def transform(self, table: pa.Table) -> Iterator[pa.Table]:
        check_columns(self.columns, table.column_names)
        yield table.select(self.columns)


@dataclass
class Drop(Step):
    columns: tuple[str, ...]
    keeps_rows = is_light = True

    def transform(self, table: pa.Table) -> Iterator[pa.Table]:
        check_columns(self.columns, table.column_names)
        if len(self.columns) == table.num_columns:
            raise ValueError(f"Dropping {list(self.columns)} would leave no column.")
        yield table.drop_columns(list(self.columns))


@dataclass
class Rename(Step):
    names: Mapping[str, str] | tuple[str, ...]
    keeps_rows = is_light = True

    @staticmethod
    def checked(given: Any) -> Rename:
        new = names("The new names", given.values() if isinstance(given, Mapping) else given)
        return Rename(dict(zip(names("The old names", given), new, strict=True)) if isinstance(given, Mapping) else new)

    def needs(self, wanted: Wanted) -> Wanted:
        if wanted is None or not isinstance(self.names, Mapping):
            return None
        return wanted.difference(self.names.values()).union(self.names)

    def transform(self, table: pa.Table) -> Iterator[pa.Table]:
        old = table.column_names
        if isinstance(self.names, Mapping):
            check_columns(self.names, old)
            new = [self.names.get(name, name) for name in old]
        else:
            new = list(self.names)
        if not len(old) == len(new) == len(set(new)):
            raise ValueError(f"Cannot rename the columns {old} to {new}. Each needs one name of its own.")
        yield table.rename_columns(new)


@dataclass
class Head(Step):
    """No task need make more rows than a limit lets through."""

    rows: int
    is_light = True

    def needs(self, wanted: Wanted) -> Wanted:
        return wanted

    def apply(self, chunks: Iterator[Chunk], block_bytes: int) -> Iterator[Chunk]:
        left = self.rows
        for table, sources in chunks:
            yield Chunk(table.slice(0, left), sources)
            if (left := left - len(table)) <= 0:
                return


class Count(Step):
    """Keeps the number of rows, and none of their data."""

    keeps_rows = is_light = True

    def needs(self, wanted: Wanted) -> Wanted:
        return frozenset()

    def transform(self, table: pa.Table) -> Iterator[pa.Table]:
        yield pa.table({"row": pa.nulls(len(table))})
