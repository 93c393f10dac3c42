"""Each operation gives what plain Python or pandas does, wherever the blocks' boundaries fall."""

import collections
import functools
import math
import random
import statistics

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from data.datasets import block_sizes, column, cut
from skate import data
from skate.data.aggregate import AbsMax, AggregateFn, Count, Max, Mean, Min, Std, Sum
from skate.data.expressions import col

pytestmark = pytest.mark.usefixtures("shared")

SCHEMA = pa.schema({"id": pa.int64(), "n": pa.int64(), "x": pa.float64(), "s": pa.string(), "b": pa.bool_()})


def make_rows(rng, count):
    gaps, keys = rng.choice([0, 0.2]), rng.choice([2, 12, 1000])

    def maybe(value):
        return None if rng.random() < gaps else value

    return [
        {
            "id": at,
            "n": maybe(rng.choice([3, rng.randrange(keys) - 5])),
            "x": maybe(rng.randrange(-keys, keys) / 4),
            "s": maybe(rng.choice(["", "é", f"k{rng.randrange(keys)}"])),
            "b": maybe(rng.random() < 0.5),
        }
        for at in range(count)
    ]


@pytest.fixture(params=range(6))
def rng(request):
    return random.Random(request.param)


@pytest.fixture
def rows(request, rng, context):
    """Tiny blocks make small data take the paths of large data."""
    seed = request.node.callspec.params["rng"]
    context.target_max_block_size = [2**20, 2**20, 2**20, 600, 1500, 1000][seed]
    return make_rows(rng, [0, 1, 60, 60, 300, 200][seed])


@pytest.fixture
def ds(rows, rng):
    return cut(pa.Table.from_pylist(rows, SCHEMA), rng)


def sort(rows, keys, descending=None):
    for key, is_down in reversed(list(zip(keys, descending or [False] * len(keys), strict=True))):
        present = sorted((row for row in rows if row[key] is not None), key=lambda row: row[key], reverse=is_down)
        rows = present + [row for row in rows if row[key] is None]
    return rows


def groups(rows, keys):
    found = collections.defaultdict(list)
    for row in sort(rows, keys):
        found[tuple(row[key] for key in keys)].append(row)
    return found


def test_row_functions(ds, rows):
    def repeat(row):
        return [row] * (row["id"] % 3)

    def label(row):
        return row | {"label": f"{row['s']}/{row['n']}"}

    made = ds.flat_map(repeat).filter(lambda row: row["b"]).map(label)
    expected = [label(copy) for row in rows for copy in repeat(row) if copy["b"]]
    assert made.take_all() == expected and made.count() == len(expected)


@pytest.mark.parametrize("batch_format", ["numpy", "pandas", "pyarrow"])
def test_batches_come_back_as_they_went(ds, rows, rng, batch_format):
    size = rng.choice([None, 1, 7, 1000])
    assert ds.map_batches(lambda batch: batch, batch_size=size, batch_format=batch_format).take_all() == rows


def test_columns_and_expressions(ds, rows):
    made = ds.with_column("m", col("n") % 4 - col("id") // 3).filter(expr="x > 0 or s == 'é'")
    made = made.rename_columns({"id": "row"}).drop_columns("b").add_column("twice", lambda frame: frame["row"] * 2)
    assert made.select_columns(["m", "twice"]).take_all() == [
        {"m": None if row["n"] is None else row["n"] % 4 - row["id"] // 3, "twice": 2 * row["id"]}
        for row in rows
        if (row["x"] or 0) > 0 or row["s"] == "é"
    ]


def test_limits_unions_and_zips(ds, rows, rng):
    for limit in (0, 1, rng.randint(0, len(rows)), len(rows) + 1):
        assert ds.limit(limit).take_all() == rows[:limit] == ds.map(lambda row: row).take(limit)
        assert ds.limit(limit).count() == len(rows[:limit])
        assert ds.filter(lambda row: row["id"] % 2).limit(limit).limit(5).count() == len(rows[1::2][:limit][:5])
    assert ds.union(ds.limit(3), ds).take_all() == rows + rows[:3] + rows
    other = cut(pa.table({"id": pa.array([-row["id"] for row in rows], pa.int64())}), rng)
    assert ds.zip(other).take_all() == [row | {"id_1": -row["id"]} for row in rows]


@pytest.mark.parametrize("keys", ["n", "x", "s", "bsx"])
def test_sort_is_stable_with_nulls_last(ds, rows, rng, keys):
    descending = [rng.random() < 0.5 for _ in keys]
    assert ds.sort(list(keys), descending).take_all() == sort(rows, keys, descending)


@pytest.mark.parametrize("keys", ["n", "s", "xb", ""])
def test_aggregates(ds, rows, keys):
    squares = AggregateFn(lambda key: 0, lambda a, b: a + b, "own", accumulate_row=lambda a, row: a + row["id"] ** 2)
    each = Count(), Count("s", ignore_nulls=True), Sum("n"), Min("s"), Max("x"), AbsMax("n"), Mean("n"), Std("x")
    found = ds.groupby(list(keys) or None).aggregate(*each, Sum("x", False, "strict"), squares).take_all()
    expected = groups(rows, keys)
    assert len(found) == len(expected)
    for row, (key, members) in zip(found, expected.items(), strict=True):
        n, x, s = ([one[name] for one in members if one[name] is not None] for name in "nxs")
        assert row == pytest.approx(
            dict(zip(keys, key, strict=True))
            | {"count()": len(members), "count(s)": len(s), "sum(n)": sum(n) if n else None}
            | {"min(s)": min(s, default=None), "max(x)": max(x, default=None)}
            | {"abs_max(n)": max(map(abs, n), default=None), "mean(n)": statistics.mean(n) if n else None}
            | {"std(x)": statistics.stdev(x) if len(x) > 1 else None}
            | {"strict": sum(x) if len(x) == len(members) else None, "own": sum(one["id"] ** 2 for one in members)}
        )


def test_whole_dataset_aggregates_match_pandas(ds, rows):
    frame = pd.DataFrame(rows, columns=SCHEMA.names).astype({"x": float})
    for name in ("sum", "min", "max", "mean", "std"):
        expected = getattr(frame["x"], name)() if frame["x"].count() else math.nan
        assert getattr(ds, name)("x") == (None if math.isnan(expected) else pytest.approx(expected))
    assert ds.unique("s") == [key for (key,) in groups(rows, "s")]


@pytest.mark.parametrize("keys", ["n", "sb", ""])
def test_map_groups_gets_whole_groups_in_order(ds, rows, keys):
    found = ds.groupby(list(keys) or None).map_groups(lambda group: {"ids": [group["id"].tolist()]})
    assert column(found, "ids") == [[row["id"] for row in members] for members in groups(rows, keys).values()]


def joined(left, right, keys, kind):
    def matches(one, other):
        return all(one[key] is not None and one[key] == other[key] for key in keys)

    alone = {
        "left": [row for row in left if not any(matches(row, other) for other in right)],
        "right": [row for row in right if not any(matches(row, other) for other in left)],
    }
    side, _, how = kind.partition("_")
    if how in ("semi", "anti"):
        return [row for row in {"left": left, "right": right}[side] if (row in alone[side]) == (how == "anti")]
    blank = dict.fromkeys([*SCHEMA.names, "other"])
    extra = [blank | row for name in alone if side in (name, "full") for row in alone[name]]
    return [one | other for one in left for other in right if matches(one, other)] + extra


@pytest.mark.parametrize("kind", ["inner", "full_outer", "left_outer", "right_outer", "left_anti", "right_semi"])
def test_joins(ds, rows, rng, kind):
    keys = rng.choice(["n", "s", "nb"])
    others = [{key: row[key] for key in keys} | {"other": row["id"]} for row in make_rows(rng, rng.choice([0, 5, 70]))]
    right = cut(pa.Table.from_pylist(others, pa.schema([*map(SCHEMA.field, keys), ("other", pa.int64())])), rng)

    def canonical(rows):
        return sorted(repr(sorted(row.items())) for row in rows)

    assert canonical(ds.join(right, kind, on=list(keys)).take_all()) == canonical(joined(rows, others, keys, kind))


def test_seeded_operations_ignore_block_boundaries(ds, rows):
    single = data.from_arrow(pa.Table.from_pylist(rows, SCHEMA))
    shuffled = ds.random_shuffle(seed=4).take_all()
    assert shuffled == single.random_shuffle(seed=4).take_all() and sort(shuffled, ["id"]) == rows
    assert len(rows) < 2 or rows != shuffled != ds.random_shuffle(seed=5).take_all()
    sample = column(ds.random_sample(0.5, seed=1))
    assert sample == column(single.random_sample(0.5, seed=1)) == sorted(set(sample))
    assert abs(len(sample) - len(rows) / 2) <= 2 * len(rows) ** 0.5
    assert (ds.random_sample(0).count(), ds.random_sample(1).count()) == (0, len(rows))

    def locally(dataset):
        batches = dataset.iter_batches(batch_size=4, local_shuffle_buffer_size=9, local_shuffle_seed=0)
        return [number for batch in batches for number in batch["id"].tolist()]

    assert locally(ds) == locally(single) and sorted(locally(ds)) == column(ds)
    assert len(rows) < 2 or locally(ds) != column(ds)
    assert sort(ds.randomize_block_order(seed=1).take_all(), ["id"]) == rows


def test_repartition(ds, rows, rng):
    made = ds.repartition(count := rng.randint(1, 9)).materialize()
    sizes = block_sizes(made) or [0]
    assert made.num_blocks() == count and max(sizes) - min(sizes) <= 1 and made.take_all() == rows
    assert set(block_sizes(ds.repartition(target_num_rows_per_block=7))[:-1]) <= {7}
    assert sort(ds.repartition(3, shuffle=True).take_all(), ["id"]) == rows
    keyed = ds.repartition(4, keys="s").materialize()
    each = [set(batch["s"]) for batch in keyed.iter_batches(batch_size=None)]
    assert keyed.num_blocks() == 4 and sum(map(len, each)) == len(groups(rows, "s"))


def test_splits_and_batches(ds, rows, rng):
    count = rng.randint(1, 5)
    assert [row for part in ds.split(count) for row in part.take_all()] == rows
    assert [part.count() for part in ds.split(count, equal=True)] == [len(rows) // count] * count
    assert [part.take_all() for part in ds.split_at_indices([1, 1, 50])] == [rows[:1], [], rows[1:50], rows[50:]]
    assert [part.take_all() for part in ds.train_test_split(0.25)] == [rows[: (at := len(rows) * 3 // 4)], rows[at:]]
    batches = [batch["id"].tolist() for batch in ds.iter_batches(batch_size=7, drop_last=True)]
    assert batches == [list(range(start, start + 7)) for start in range(0, len(rows) - 6, 7)]


@pytest.mark.parametrize("has_combiner", [False, True])
def test_map_reduce_gives_each_key_its_values_in_order(ds, rows, has_combiner):
    def mapper(row):
        yield (row["s"], row["b"]), [row["id"]]
        yield row["s"], [-row["id"]]

    def reducer(key, values):
        return functools.reduce(list.__add__, values)

    expected = collections.defaultdict(list)
    for key, value in (pair for row in rows for pair in mapper(row)):
        expected[key] += value
    found = ds.map_reduce(mapper, reducer, reducer if has_combiner else None).take_all()
    assert len(found) == len(expected) and {row["key"]: row["value"] for row in found} == expected


def test_a_shuffle_of_many_partitions_takes_rounds_and_few_pieces(context):
    context.target_max_block_size = 2000
    values = np.random.default_rng(0).permutation(10_000)
    made = data.from_numpy(values).sort("data").materialize()
    assert column(made, "data") == sorted(values) and made.stats().count("SortSplit:") == 2


@pytest.mark.parametrize("common", [5, "five"])
def test_one_very_common_key_is_spread_over_tasks(context, common):
    context.target_max_block_size = 20_000
    ds = data.from_items([{"key": common if at % 10 else type(common)(at), "at": at} for at in range(20_000)])
    context.target_max_block_size = 40_000
    sizes = block_sizes(ds.sort("key").map_batches(lambda batch: batch))
    assert ds.sort("key").take_all() == sorted(ds.take_all(), key=lambda row: row["key"])
    assert max(sizes) < 5000
    names = data.from_items([{"key": type(common)(at), "name": at} for at in range(-3000, 0)] + [{"key": common}])
    made = ds.join(names, "full_outer", on="key").materialize()
    assert made.count() == 23_000 and "JoinKeys" in made.stats()
    assert ds.groupby("key").count().max("count()") == 18_000


def test_nan_and_zeros_as_keys():
    ds = data.from_arrow(pa.table({"x": [math.nan, 1.0, None, -0.0, 0.0, math.inf]}))
    assert [tuple(row.values()) for row in ds.groupby("x").count().take_all()] == [
        (0, 2),
        (1, 1),
        (math.inf, 1),
        (None, 2),
    ]
    assert column(ds.sort("x", descending=True), "x")[:2] == [math.inf, 1]


def test_the_deviation_of_large_close_values_is_accurate():
    assert data.from_items([1e9 + at % 3 for at in range(300)]).std() == pytest.approx(
        np.std(np.arange(300) % 3, ddof=1)
    )


def test_blocks_of_differing_types_are_unified_in_a_shuffle(context):
    context.target_max_block_size = 100
    ds = data.from_arrow([pa.table({"k": [None, None]}), pa.table({"k": [2, 1], "v": [1, 2]}), pa.table({"k": [1.5]})])
    assert column(ds.sort("k"), "k") == [1, 1.5, 2, None, None]
    assert column(ds.groupby("k").count(), "count()") == [1, 1, 1, 2]
    words = data.from_arrow([pa.table({"k": [None]}), pa.table({"k": ["a"]})])
    assert words.unique("k") == ["a", None] and words.max("k") == "a"


def test_an_unseeded_shuffle_differs_from_run_to_run():
    ds = data.range(100).random_shuffle()
    assert column(ds) != column(ds)


def test_a_join_takes_suffixes_and_any_payload():
    left = data.from_items([{"id": 1, "v": np.eye(2)}, {"id": 2, "v": np.eye(3)}])
    right = data.from_items([{"key": 2.0, "v": {1, 2}}])
    (row,) = left.join(right, on="id", right_on="key", left_suffix="_l", right_suffix="_r").take_all()
    assert (row["id"], row["v_l"].shape, row["v_r"]) == (2, (3, 3), {1, 2})
    with pytest.raises(ValueError, match=r"\['v'\].*left_suffix"):
        left.join(right, on="id", right_on="key").count()
    with pytest.raises(TypeError, match="'id', which is int64, and 'id', which is string"):
        left.join(data.from_items([{"id": "1"}])).count()
    assert left.join(left.flat_map(lambda row: []), "left_outer").count() == 2


def test_sums_of_integers_never_wrap():
    big = data.from_items([{"k": 0, "x": 2**62}] * 3 + [{"k": 1, "x": 5}, {"k": 2, "x": None}])
    for ds in (big.repartition(1), big.repartition(5)):
        assert (ds.sum("x"), ds.sum("x", ignore_nulls=False)) == (3 * 2**62 + 5, None)
        assert column(ds.groupby("k").sum("x"), "sum(x)") == [3 * 2**62, 5, None]
        assert ds.mean("x") == 3 * 2**60 and ds.std("x") == pytest.approx(2**61)
    assert repr(data.from_items([2**62, 2**62, -(2**62), 1], override_num_blocks=1).sum("item")) == repr(2**62 + 1)
    assert big.repartition(1).union(data.from_items([{"k": 0, "x": 0.5}])).sum("x") == 3.0 * 2**62
    x = data.expressions.col("x")
    assert column(big.limit(1).with_column("y", 1 / x), "y") == [2.0**-62]
    for wrapping in (x + x, x * 2, x * -2 // -1):
        with pytest.raises(ValueError, match="overflow"):
            big.with_column("y", wrapping).take_all()
