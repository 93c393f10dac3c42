"""The dataset: a lazy plan, with the methods that extend it and those that run it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import pyarrow as pa

import skate
from skate._common.checks import check_choice, check_count, check_optional_count
from skate.data import _batches as batches
from skate.data import _columns as column_values
from skate.data import _refused
from skate.data import _steps as steps
from skate.data import _tables as tables
from skate.data._checks import names, refuse
from skate.data._execution.blocks import Block, count_bytes, count_rows, cut_at
from skate.data._execution.run import Downstream
from skate.data._files import encoders
from skate.data._files.excel_writing import MOST_ROWS, write_excel
from skate.data._files.storage import locate
from skate.data._files.writing import Destination, Write
from skate.data._operators.aggregating import aggregated
from skate.data._operators.cutting import Rechunk, Repartition, Zip
from skate.data._operators.joining import JOIN_TYPES, Join
from skate.data._operators.keys import Keys
from skate.data._operators.map_reduce import map_reduced
from skate.data._operators.randomness import RandomizeBlockOrder, RandomSample, RandomShuffle
from skate.data._operators.sorting import Group, MapGroups, RepartitionByKey, Sort
from skate.data._options import function_and_demand, make_demand
from skate.data._plan import Feed, Plan, Stored, Union
from skate.data._splitting import split_streams
from skate.data._streams import PlanStream
from skate.data.aggregate import AggregateFn, Count, Max, Mean, Min, Std, Sum
from skate.data.expressions import Expr, _parse
from skate.data.iterator import DataIterator, Schema, _Iterating

__all__ = ["Dataset", "GroupedData", "MaterializedDataset"]

_Columns = str | Sequence[str] | None
_EXTENSIONS = {"gzip": ".gz", "bz2": ".bz2", "lz4": ".lz4", "zstd": ".zst", None: ""}


class _Summarising:
    """The aggregates that a dataset and its groups both have. Without `on`, they cover every column but the keys."""

    def _summarise(self, kind: Callable[..., AggregateFn], on: _Columns, **options: Any) -> Any:
        raise NotImplementedError

    def sum(self, on: _Columns = None, ignore_nulls: bool = True) -> Any:
        return self._summarise(Sum, on, ignore_nulls=ignore_nulls)

    def min(self, on: _Columns = None, ignore_nulls: bool = True) -> Any:
        return self._summarise(Min, on, ignore_nulls=ignore_nulls)

    def max(self, on: _Columns = None, ignore_nulls: bool = True) -> Any:
        return self._summarise(Max, on, ignore_nulls=ignore_nulls)

    def mean(self, on: _Columns = None, ignore_nulls: bool = True) -> Any:
        return self._summarise(Mean, on, ignore_nulls=ignore_nulls)

    def std(self, on: _Columns = None, ddof: int = 1, ignore_nulls: bool = True) -> Any:
        return self._summarise(Std, on, ddof=ddof, ignore_nulls=ignore_nulls)


class Dataset(_Iterating, _Summarising):
    """Rows with named columns. A method that returns a dataset runs nothing, and any other runs the whole plan.

    docs/data.md lists the `options` that say where and how a function runs.
    """

    _stream: PlanStream

    def __init__(self, plan: Plan, earlier_stats: str = "") -> None:
        if not isinstance(plan, Plan):
            raise TypeError("Make a dataset with one of skate.data's read_* or from_* functions.")
        self._plan, self._stream = plan, PlanStream(plan, earlier_stats)

    # Transforming rows

    def _apply(self, method: str, make: Callable[[steps.Function], steps.Step], fn: Any, options: Any) -> Dataset:
        function, demand = function_and_demand(method, fn, options)
        return Dataset(self._plan.then(make(function), demand))

    def map(self, fn: Any, **options: Any) -> Dataset:
        """`fn` takes a row, which is a dict, and returns one."""
        return self._apply("map", steps.Map, fn, options)

    def flat_map(self, fn: Any, **options: Any) -> Dataset:
        """`fn` takes a row, and returns or yields any number."""
        return self._apply("flat_map", steps.FlatMap, fn, options)

    def filter(self, fn: Any = None, expr: Expr | str | None = None, **options: Any) -> Dataset:
        """Keep the rows for which a function, or much more quickly an expression, is true."""
        if (fn is None) == (expr is None):
            raise ValueError("Give filter() exactly one of a function and expr.")
        if not isinstance(given := fn if expr is None else expr, Expr | str):
            return self._apply("filter", steps.Filter, given, options)
        condition = _parse(given) if isinstance(given, str) else given
        return Dataset(self._plan.then(steps.Where(condition), make_demand("filter", options)))

    def map_batches(
        self,
        fn: Any,
        *,
        batch_size: int | str | None = None,
        batch_format: str | None = "default",
        zero_copy_batch: bool = False,
        **options: Any,
    ) -> Dataset:
        """`fn` takes a batch of at most `batch_size` rows, or a whole block, and returns or yields batches.

        With `zero_copy_batch`, NumPy batches are not copied, and may be read-only.
        """
        if batch_size is None and options.get("num_gpus"):
            raise ValueError("With num_gpus, give a batch_size: the most rows that fit the GPU's memory.")
        size: Any = 1024 if batch_size in ("default", "auto") else batch_size
        check_optional_count("batch_size", size)
        batches.check_format(batch_format)
        make = functools.partial(steps.MapBatches, batch_size=size, batch_format=batch_format, copy=not zero_copy_batch)
        return self._apply("map_batches", make, fn, options)

    def add_column(self, col: str, fn: Any, *, batch_format: str | None = "pandas", **options: Any) -> Dataset:
        """`fn` takes a batch, and returns the column's values for it."""
        batches.check_format(batch_format)
        make = functools.partial(steps.AddColumn, names("col", [col])[0], batch_format=batch_format)
        return self._apply("add_column", make, fn, options)

    def with_column(self, column_name: str, expr: Expr, **options: Any) -> Dataset:
        if not isinstance(expr, Expr):
            raise TypeError(f"with_column() takes an expression made with col() or lit(), not {expr!r}.")
        step = steps.WithColumn(names("column_name", [column_name])[0], expr)
        return Dataset(self._plan.then(step, make_demand("with_column", options)))

    def select_columns(self, cols: str | Sequence[str], **options: Any) -> Dataset:
        return Dataset(self._plan.then(steps.Select(names("cols", cols)), make_demand("select_columns", options)))

    def drop_columns(self, cols: str | Sequence[str], **options: Any) -> Dataset:
        step = steps.Drop(names("cols", cols, may_be_empty=True))
        return Dataset(self._plan.then(step, make_demand("drop_columns", options)))

    def rename_columns(self, names: Mapping[str, str] | Sequence[str], **options: Any) -> Dataset:
        """Takes the new names by the old ones, or all the new names in order."""
        return Dataset(self._plan.then(steps.Rename.checked(names), make_demand("rename_columns", options)))

    def limit(self, limit: int) -> Dataset:
        check_count("limit", limit, 0)
        return Dataset(self._plan.limit(int(limit)))

    def random_sample(self, fraction: float, *, seed: int | None = None) -> Dataset:
        """Keep each row with this probability."""
        if not 0 <= fraction <= 1:
            raise ValueError(f"fraction must be between 0 and 1, not {fraction}.")
        check_optional_count("seed", seed, 0)
        return Dataset(Plan(RandomSample(self._plan, fraction, seed)))

    # Rearranging and combining

    def sort(self, key: str | Sequence[str], descending: bool | Sequence[bool] = False) -> Dataset:
        """Equal keys keep their order. Nulls and NaN come last."""
        keys = names("key", key)
        ways = tuple(map(bool, descending if isinstance(descending, Sequence) else [descending] * len(keys)))
        if len(ways) != len(keys):
            raise ValueError(f"descending must be one bool, or one for each of {list(keys)}, not {descending!r}.")
        return Dataset(Plan(Sort(self._plan, Keys(keys, ways))))

    def random_shuffle(self, *, seed: int | None = None, num_blocks: int | None = None) -> Dataset:
        """Without a seed, each run has another order."""
        check_optional_count("seed", seed, 0)
        shuffled = Dataset(Plan(RandomShuffle(self._plan, seed)))
        return shuffled if num_blocks is None else shuffled.repartition(num_blocks)

    def randomize_block_order(self, *, seed: int | None = None) -> Dataset:
        check_optional_count("seed", seed, 0)
        return Dataset(Plan(RandomizeBlockOrder(self._plan, seed)))

    def repartition(
        self,
        num_blocks: int | None = None,
        target_num_rows_per_block: int | None = None,
        *,
        shuffle: bool = False,
        keys: str | Sequence[str] | None = None,
        sort: bool = False,
    ) -> Dataset:
        """So many blocks, or blocks of so many rows. With `keys`, equal keys share a block, which is always sorted."""
        check_optional_count("num_blocks", num_blocks)
        check_optional_count("target_num_rows_per_block", target_num_rows_per_block)
        if (num_blocks is None) == (target_num_rows_per_block is None) or (keys and not num_blocks):
            raise ValueError("Give either num_blocks, which keys needs, or target_num_rows_per_block.")
        if keys and num_blocks:
            return Dataset(Plan(RepartitionByKey(self._plan, Keys(names("keys", keys)), num_blocks)))
        plan = self.random_shuffle()._plan if shuffle else self._plan
        return Dataset(
            Plan(Repartition(plan, num_blocks) if num_blocks else Rechunk(plan, target_num_rows_per_block or 1))
        )

    def union(self, *other: Dataset) -> Dataset:
        """These rows, and then the others'."""
        return Dataset(Plan(Union(tuple(map(_plan_of, (self, *other))))))

    def zip(self, *other: Dataset) -> Dataset:
        """The columns of equally long datasets, side by side. A name that is taken gets the suffix _1."""
        return Dataset(functools.reduce(lambda left, right: Plan(Zip(left, right)), map(_plan_of, other), self._plan))

    def join(
        self,
        ds: Dataset,
        join_type: str = "inner",
        num_partitions: int | None = None,
        on: str | Sequence[str] = ("id",),
        right_on: _Columns = None,
        left_suffix: str | None = None,
        right_suffix: str | None = None,
    ) -> Dataset:
        """As in SQL, null keys match nothing and the rows have no set order. `num_partitions` is ignored."""
        check_choice("join_type", join_type, JOIN_TYPES)
        left, right = names("on", on), names("right_on", right_on or on)
        if len(left) != len(right):
            raise ValueError(f"on is {list(left)} and right_on is {list(right)}, but they must be equally long.")
        plans, suffixes = (self._plan, _plan_of(ds)), (left_suffix, right_suffix)
        return Dataset(Plan(Join(plans, (Keys(left), Keys(right)), join_type, suffixes)))

    def groupby(self, key: _Columns, num_partitions: int | None = None) -> GroupedData:
        """With None, all rows are one group. `num_partitions` is ignored."""
        return GroupedData(self, Keys(() if key is None else names("key", key)))

    def map_reduce(self, mapper: Any, reducer: Any, combiner: Any = None, **options: Any) -> Dataset:
        """A row with `key` and `value` for each key.

        `mapper(row)` yields (key, value) pairs, and `reducer(key, values)` returns the key's value. Where there is a
        `combiner(key, values)`, each task first folds its own values for a key into one.
        """
        for function in (mapper, reducer, *([] if combiner is None else [combiner])):
            if not callable(function) or isinstance(function, type):
                raise TypeError(f"map_reduce() takes functions, not {function!r}.")
        functions = steps.Function(mapper), steps.Function(reducer), combiner and steps.Function(combiner)
        return Dataset(map_reduced(self._plan, *functions, make_demand("map_reduce", options)))

    # Aggregating

    def aggregate(self, *aggs: AggregateFn) -> dict[str, Any] | None:
        """Each aggregate's result by its name, or None if there are no rows."""
        return next(iter(self._rows(self.groupby(None).aggregate(*aggs)._plan)), None)

    def _summarise(self, kind: Callable[..., AggregateFn], on: _Columns, **options: Any) -> Any:
        rows = self._rows(self.groupby(None)._summarise(kind, on, **options)._plan)
        if rows and len(rows[0]) == 1 and (on is None or isinstance(on, str)):
            return next(iter(rows[0].values()))
        return rows[0] if rows else None

    def unique(self, column: str, ignore_nulls: bool = False) -> list[Any]:
        """The column's distinct values, in order."""
        values = [row[column] for row in self._rows(aggregated(self._plan, Keys(names("column", [column])), []))]
        return [value for value in values if value is not None or not ignore_nulls]

    # Running

    def _rows(self, plan: Plan) -> list[dict[str, Any]]:
        return batches.to_rows(self._table(plan))

    def _table(self, plan: Plan) -> pa.Table:
        return tables.concat(list(self._stream.tables(plan=plan)))

    def take(self, limit: int = 20) -> list[dict[str, Any]]:
        return self._rows(self.limit(limit)._plan)

    def take_all(self, limit: int | None = None) -> list[dict[str, Any]]:
        """All rows. It raises if they are more than `limit`."""
        return batches.to_rows(self._whole(limit))

    def _whole(self, limit: int | None) -> pa.Table:
        check_optional_count("limit", limit, 0)
        table = self._table(self._plan if limit is None else self._plan.limit(limit + 1))
        if limit is not None and len(table) > limit:
            raise ValueError(f"The dataset has more than the limit of {limit:,} rows. Use limit() first, or raise it.")
        return table

    def take_batch(self, batch_size: int = 20, *, batch_format: str | None = "default") -> Any:
        check_count("batch_size", batch_size)
        batches.check_format(batch_format)
        if not len(table := self._table(self._plan.limit(batch_size))):
            raise ValueError("The dataset is empty, so it has no batch.")
        return batches.to_batch(table, batch_format)

    def show(self, limit: int = 20) -> None:
        for row in self.take(limit):
            print(row)

    def to_pandas(self, limit: int | None = None) -> Any:
        return batches.to_batch(self._whole(limit), "pandas")

    def to_arrow_refs(self) -> list[skate.ObjectRef[Any]]:
        return [skate.put(table) for table in self._stream.tables()]

    def to_pandas_refs(self) -> list[skate.ObjectRef[Any]]:
        return [skate.put(batches.to_batch(table, "pandas")) for table in self._stream.tables()]

    def count(self) -> int:
        if (rows := self._plan.known_rows()) is not None:
            return rows
        with self._stream.start(plan := self._plan.then(steps.Count())) as run:
            return count_rows(plan.blocks(run, Downstream()))

    def schema(self, fetch_if_missing: bool = True) -> Schema | None:
        """After a function, it takes running the plan as far as one row. None if there is none to go by."""
        schema = self._stream.schema() if fetch_if_missing else self._plan.known_schema()
        return Schema(schema) if schema else None

    def columns(self, fetch_if_missing: bool = True) -> list[str] | None:
        return schema.names if (schema := self.schema(fetch_if_missing)) else None

    def input_files(self) -> list[str]:
        return list(dict.fromkeys(self._plan.source.known_files()))

    def size_bytes(self) -> int:
        with self._stream.start(self._plan) as run:
            return count_bytes(self._plan.blocks(run, Downstream()))

    def _blocks(self) -> list[Block]:
        with self._stream.start(self._plan) as run:
            return self._plan.collect(run)

    def materialize(self) -> MaterializedDataset:
        """Run the plan, and keep its blocks in the object store."""
        return _of_blocks(self._blocks(), self.stats())

    def explain(self) -> None:
        """Print the stages, the last one first, with the steps that each has fused."""
        print("\n".join(self._plan.explain()))

    # Splitting

    def iterator(self) -> DataIterator:
        return DataIterator(PlanStream(self._plan))

    def streaming_split(self, n: int, *, equal: bool = False, locality_hints: Any = None) -> list[DataIterator]:
        """Shards that share one run for each epoch. With `equal`, up to n - 1 rows are left out."""
        check_count("n", n)
        return list(map(DataIterator, split_streams(self._plan, n, equal)))

    def _split(self, bounds: Callable[[int], Sequence[int]]) -> list[MaterializedDataset]:
        blocks = self._blocks()
        return [_of_blocks(part, self.stats()) for part in cut_at(blocks, bounds(count_rows(blocks)))]

    def split(self, n: int, *, equal: bool = False, locality_hints: Any = None) -> list[MaterializedDataset]:
        """Runs of rows whose lengths differ by at most one. With `equal`, up to n - 1 rows are left out."""
        check_count("n", n)
        return self._split(lambda rows: tables.even_bounds(rows - rows % n * equal, n))

    def split_at_indices(self, indices: Sequence[int]) -> list[MaterializedDataset]:
        for index in indices:
            check_count("Each index", index, 0)
        if not len(indices) or list(indices) != sorted(indices):
            raise ValueError(f"indices must be one or more, in rising order, not {indices!r}.")
        return self._split(lambda rows: [0, *(min(index, rows) for index in indices), rows])

    def split_proportionately(self, proportions: Sequence[float]) -> list[MaterializedDataset]:
        """One part for each proportion, and one for the rest."""
        if not proportions or min(proportions) <= 0 or sum(proportions) >= 1:
            raise ValueError(f"proportions must be above 0 and add up to less than 1, not {proportions!r}.")
        return self._split(lambda rows: [0, *(_share(rows, one) for one in itertools.accumulate(proportions)), rows])

    def train_test_split(
        self, test_size: float, *, shuffle: bool = False, seed: int | None = None
    ) -> tuple[MaterializedDataset, MaterializedDataset]:
        """`test_size` is a share or a number of rows, which come from the end."""
        is_count = isinstance(test_size, numbers.Integral)
        if not (test_size > 0 and (is_count or test_size < 1)):
            raise ValueError(f"test_size must be a share between 0 and 1, or a number of rows, not {test_size!r}.")

        def bounds(rows: int) -> list[int]:
            if is_count and test_size >= rows:
                raise ValueError(f"test_size is {test_size}, but the dataset has only {rows} rows.")
            return [0, rows - int(test_size) if is_count else _share(rows, 1 - test_size), rows]

        train, test = (self.random_shuffle(seed=seed) if shuffle else self)._split(bounds)
        return train, test

    # Writing

    def write_parquet(self, path: Any, **options: Any) -> None:
        """Options of `pyarrow.parquet.write_table`, such as `compression`, are passed on."""
        own = {name: options.pop(name) for name in encoders.PARQUET_OPTIONS if name in options}
        self._write("write_parquet", path, "parquet", functools.partial(encoders.write_parquet, own), None, **options)

    def write_csv(self, path: Any, *, compression: str | None = None, **options: Any) -> None:
        """It also takes `delimiter` and `include_header`, or the `write_options` of `pyarrow.csv`."""
        own = {name: options.pop(name) for name in encoders.CSV_OPTIONS if name in options}
        self._write("write_csv", path, "csv", functools.partial(encoders.write_csv, own), compression, **options)

    def write_json(self, path: Any, *, compression: str | None = None, **options: Any) -> None:
        """JSON Lines."""
        self._write("write_json", path, "json", encoders.write_json, compression, **options)

    def write_excel(self, path: Any, *, sheet: str = "Sheet1", filesystem: Any = None) -> None:
        """One .xlsx file with one sheet, which replaces any file of that name. Text such as `=1+1` stays text.

        Raises ValueError if the rows are more than a sheet holds.
        """
        write_excel(self._table(self._plan.limit(MOST_ROWS + 1)), path, sheet=sheet, filesystem=filesystem)

    def _write(
        self,
        method: str,
        path: Any,
        extension: str,
        encode: Callable[[pa.Table, Any], bool],
        compression: str | None,
        /,
        mode: str = "append",
        partition_cols: _Columns = None,
        filesystem: Any = None,
        min_rows_per_file: int | None = None,
        max_rows_per_file: int | None = None,
        arrow_open_stream_args: Mapping[str, Any] | None = None,
        try_create_dir: bool = True,
        **options: Any,
    ) -> None:
        opening = dict(arrow_open_stream_args or {})
        check_choice("compression", compression := opening.pop("compression", compression), _EXTENSIONS)
        refuse(method, opening)
        least = min_rows_per_file if (older := options.pop("num_rows_per_file", None)) is None else older
        check_optional_count("min_rows_per_file", least)
        check_optional_count("max_rows_per_file", max_rows_per_file, least or 1)
        partitions = names("partition_cols", partition_cols or (), may_be_empty=True)
        storage, folder = locate(path, filesystem)
        destination = Destination(storage, folder, mode, partitions)
        demand = make_demand(method, storage.placement() | options)
        step = Write(storage, destination.staging, encode, compression, partitions, max_rows_per_file, least or 1)
        plan = (Plan(Feed(self._plan)) if least else self._plan).then(step, demand)
        if destination.is_wanted():
            with destination.opened():
                destination.commit(self._rows(plan), extension + _EXTENSIONS[compression])

    # The rest

    def __len__(self) -> NoReturn:
        raise TypeError("A dataset has no len(), because finding it may take a whole run. Use count().")

    def __bool__(self) -> bool:
        return True

    def _facts(self) -> list[str]:
        return [f"num_rows={'?' if (rows := self._plan.known_rows()) is None else rows}"]

    def __repr__(self) -> str:
        """It runs nothing, so what only a run could tell is a question mark."""
        schema = None
        with contextlib.suppress(KeyError, ValueError, TypeError, *column_values.ARROW_ERRORS):
            schema = self._plan.known_schema()
        fields = [f"{one.name}: {tables.describe_type(one.type)}" for one in schema or ()]
        name, facts = type(self).__name__, self._facts()
        line = f"{name}({', '.join(facts)}, schema={'?' if schema is None else '{' + ', '.join(fields) + '}'})"
        if len(line) <= 80:
            return line
        listed = ",\n".join(f"      {field}" for field in fields)
        return "".join([f"{name}(\n", *(f"   {fact},\n" for fact in facts), f"   schema={{\n{listed}\n   }}\n)"])

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Callable[..., NoReturn]:
            return _refused.stand_in(f"{type(self).__name__!r} object", name, _refused.METHODS)


class MaterializedDataset(Dataset):
    """A dataset whose blocks are in the object store. They stay there as long as it, or one made from it, is held."""

    def num_blocks(self) -> int:
        assert isinstance(self._plan.source, Stored)
        return len(self._plan.source.held)

    def _facts(self) -> list[str]:
        return [f"num_blocks={self.num_blocks()}", *super()._facts()]


class GroupedData(_Summarising):
    """The rows of a dataset by key. Results are sorted by key, and the null key is a group like any other."""

    def __init__(self, dataset: Dataset, keys: Keys) -> None:
        self._dataset, self._keys = dataset, keys

    def aggregate(self, *aggs: AggregateFn) -> Dataset:
        if not aggs:
            raise ValueError('Give at least one aggregate, such as Sum("x").')
        return Dataset(aggregated(self._dataset._plan, self._keys, aggs))

    def count(self) -> Dataset:
        return self.aggregate(Count())

    def _summarise(self, kind: Callable[..., AggregateFn], on: _Columns, **options: Any) -> Dataset:
        if on is None and not (on := [name for name in self._dataset.columns() or () if name not in self._keys.names]):
            return Dataset(aggregated(self._dataset._plan, self._keys, []))
        return self.aggregate(*(kind(name, **options) for name in names("on", on)))

    def map_groups(
        self, fn: Any, *, batch_format: str | None = "default", zero_copy_batch: bool = False, **options: Any
    ) -> Dataset:
        """`fn` takes all the rows of one key, in the dataset's order, and returns or yields batches."""
        batches.check_format(batch_format)
        function, demand = function_and_demand("map_groups", fn, options)
        step = MapGroups(function, self._keys, batch_format)
        return Dataset(Plan(Group(self._dataset._plan, self._keys), (step,), demand))

    def __repr__(self) -> str:
        return f"GroupedData(dataset={self._dataset!r}, key={list(self._keys.names)})"


def _of_blocks(blocks: list[Block], stats: str = "") -> MaterializedDataset:
    return MaterializedDataset(Plan(Stored(blocks)), stats)


def _plan_of(dataset: Any) -> Plan:
    if not isinstance(dataset, Dataset):
        raise TypeError(f"Expected a Dataset, not {type(dataset).__name__}.")
    return dataset._plan


def _share(rows: int, fraction: float) -> int:
    """Rounded down, but 0.29 of 100 is 29."""
    return int(round(rows * fraction, 6))
