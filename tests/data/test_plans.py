"""Laziness, fusing, pushdown, options, and what a user is shown."""

import asyncio
import os
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from data.datasets import Identity, column
from skate import data
from skate.data.expressions import col
from support import run_script

pytestmark = pytest.mark.usefixtures("shared")


def same(value):
    return value


@pytest.fixture
def files(tmp_path):
    for part in range(4):
        pq.write_table(
            pa.table({"id": range(100 * part, 100 * part + 100), "b": [1] * 100}), tmp_path / f"{part}.parquet"
        )
    return tmp_path


def test_a_plan_is_lazy_and_runs_again_unless_materialised(tmp_path):
    def note(row):
        with open(tmp_path / "log", "a") as log:
            log.write("x")
        return row

    ds = data.range(5).map(note).sort("id").limit(9)
    assert repr(ds) == "Dataset(num_rows=?, schema=?)" and not (tmp_path / "log").exists()
    kept = ds.materialize()
    assert (ds.count(), kept.count(), len(kept.take_all())) == (5, 5, 5)
    assert len((tmp_path / "log").read_text()) == 10


def test_neighbouring_steps_fuse_and_a_pool_is_a_stage_of_its_own(files, capsys):
    ds = data.read_parquet(files).map(same).filter(same).map_batches(Identity, concurrency=(1, 2)).drop_columns("b")
    ds.explain()
    assert capsys.readouterr().out.splitlines() == [
        "MapBatches(Identity) -> Drop [1 to 2 actors]",
        "  ReadParquet(4 files) -> Map(same) -> Filter(same)",
    ]
    stats = ds.materialize().stats()
    assert "Stage 1 ReadParquet->Map(same)->Filter(same): 400 rows in 4 blocks" in stats
    assert "Stage 2 MapBatches(Identity)->Drop: 400 rows" in stats and "400 rows out" in stats and "Total: " in stats


def test_columns_are_pushed_into_the_read(tmp_path, capsys):
    pq.write_table(pa.table({"a": [2, 1], "b": [3, 4], "c": ["x" * 500, "y"]}), path := tmp_path / "t.parquet")
    start = pq.read_metadata(path).row_group(0).column(2).dictionary_page_offset
    with open(path, "r+b") as file:
        file.seek(start)
        file.write(b"\xff" * 20)
    ds = data.read_parquet(path)
    narrow = ds.filter(expr=col("b") > 0).sort("a").select_columns("a")
    assert column(narrow, "a") == [1, 2] and ds.groupby("a").sum("b").count() == 2
    narrow.explain()
    assert "columns=['a', 'b']" in capsys.readouterr().out
    with pytest.raises(ValueError, match=r"Cannot read .*t\.parquet"):
        ds.take_all()
    with pytest.raises(KeyError, match=r"no column 'aa'.*\['a', 'b', 'c'\].*Did you mean 'a'"):
        ds.select_columns("aa").schema()


def test_a_limit_is_pushed_into_the_read(files):
    def only_the_first(row):
        assert row["id"] < 3
        return row

    ds = data.read_parquet(files)
    (files / "3.parquet").unlink()
    assert len(ds.map(only_the_first).map(only_the_first, num_cpus=2).take(3)) == 3
    assert ds.count() == 400
    assert data.range(10**13).map_batches(same).take(2) == [{"id": 0}, {"id": 1}]


def test_one_file_keeps_every_cpu_busy(files):
    ds = data.read_parquet(files / "0.parquet").map(same).materialize()
    assert "Map(same): 100 rows in 8 blocks" in ds.stats() and column(ds) == list(range(100))
    assert data.read_parquet(files, override_num_blocks=7).materialize().num_blocks() == 7
    assert data.read_parquet(files, override_num_blocks=3).materialize().num_blocks() == 3


def test_batches_are_full_where_they_can_be():
    def size(batch):
        return {"size": [len(batch["id"])]}

    assert column(data.range(100).map_batches(size, batch_size=30), "size") == [30, 30, 30, 10]
    assert column(data.range(100, override_num_blocks=2).map_batches(size), "size") == [50, 50]


def test_a_class_is_made_once_for_each_actor_with_its_arguments():
    class Add:
        def __init__(self, first, second):
            self.amount, self.mark = first + second, os.urandom(8)

        def __call__(self, row, times, plus):
            return {"id": (row["id"] + self.amount) * times + plus, "mark": self.mark}

    arguments = {"fn_args": [2], "fn_kwargs": {"plus": 1}, "fn_constructor_args": [1]}
    pool = data.ActorPoolStrategy(size=2)
    ds = data.range(40).map(Add, compute=pool, fn_constructor_kwargs={"second": 2}, **arguments).materialize()
    assert column(ds) == [2 * at + 7 for at in range(40)] and len(ds.unique("mark")) <= 2


def test_functions_may_yield_and_be_async():
    def halves(batch):
        yield {"id": batch["id"][:1]}
        yield {"id": batch["id"][1:]}

    class Slow:
        async def __call__(self, batch):
            await asyncio.sleep(0)
            yield batch

    assert column(data.range(30).map_batches(halves).map_batches(Slow, compute="actors")) == list(range(30))


def test_an_error_keeps_its_class_and_names_the_stage_and_the_file(files):
    def invert(row):
        return {"inverse": 1 / (row["id"] - 250)}

    for ds in (data.read_parquet(files), data.read_parquet(files).map_batches(Identity)):
        with pytest.raises(ZeroDivisionError, match=r"stage Map\(invert\), on rows from \S+/2\.parquet"):
            ds.map(invert).materialize()

    class Broken(Identity):
        def __init__(self):
            raise OSError("no weights")

    with pytest.raises(OSError, match=r"no weights[\s\S]*MapBatches\(Broken\)"):
        data.range(3).map_batches(Broken).count()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda ds: ds.map_batches(lambda batch: [1]).count(), ValueError, "not list"),
        (lambda ds: ds.map(lambda row: 1).count(), ValueError, "must be a dict"),
        (lambda ds: ds.map_batches(lambda batch: {"a": [1], "b": []}).count(), ValueError, "equally long"),
        (lambda ds: ds.map_batches(same, num_gpus=1), ValueError, "batch_size"),
        (lambda ds: ds.map_batches(same, batch_size=0), ValueError, "batch_size must be at least 1"),
        (lambda ds: ds.map_batches(same, batch_format="torch"), ValueError, "batch_format"),
        (lambda ds: ds.map(same, num_cpu=1), TypeError, "'num_cpu'"),
        (lambda ds: ds.map(same, num_cpus=-1), ValueError, "num_cpus"),
        (lambda ds: ds.map(same, concurrency=(1, 2)), ValueError, "for a class"),
        (lambda ds: ds.map(Identity, concurrency=(3, 2)), ValueError, "above max_size"),
        (lambda ds: ds.map(same, num_cpus=64).count(), Exception, "CPU"),
        (lambda ds: ds.map(Identity, num_gpus=1).count(), Exception, "GPU"),
        (lambda ds: ds.filter(expr="print('x')"), ValueError, "Cannot read the expression"),
        (lambda ds: ds.sort("di").take(), KeyError, "no column 'di'"),
        (lambda ds: ds.map(lambda row: {"k": (1, 2)}).sort("k").count(), TypeError, "'k' cannot be a key"),
        (lambda ds: ds.map(lambda row: {"s": "a"}).sum("s"), TypeError, "'s' holds string"),
        (lambda ds: ds.map_reduce(lambda row: ["ab"], same).count(), TypeError, r"\(key, value\) pairs"),
        (lambda ds: ds.map_reduce(lambda row: [(object(), 1)], same).count(), TypeError, "A key must be"),
        (lambda ds: ds.zip(ds.limit(1)).count(), ValueError, "3 rows with one of 1"),
        (lambda ds: ds.take_all(limit=2), ValueError, "more than the limit"),
        (lambda ds: ds.train_test_split(3), ValueError, "only 3 rows"),
        (len, TypeError, r"count\(\)"),
        (iter, TypeError, r"iter_rows\(\)"),
        (lambda ds: ds.iter_tf_batches(), NotImplementedError, "TensorFlow"),
        (lambda ds: data.read_sql("x"), NotImplementedError, "connectors"),
    ],
)
def test_misuse_is_explained(call, error, message):
    with pytest.raises(error, match=message):
        call(data.range(3))


def test_what_a_dataset_shows(files, capsys):
    ds = data.read_parquet(files)
    assert repr(ds) == "Dataset(num_rows=400, schema={id: int64, b: int64})"
    assert repr(ds.schema()) == "Column  Type\n------  ----\nid      int64\nb       int64"
    assert ds.map(lambda row: {"a": "x"}).columns() == ["a"] and len(ds.input_files()) == 4
    assert repr(data.range_tensor(2, shape=(2, 2)).materialize()).splitlines() == [
        "MaterializedDataset(",
        "   num_blocks=2,",
        "   num_rows=2,",
        "   schema={",
        "      data: tensor(int64, (2, 2))",
        "   }",
        ")",
    ]
    ds.show(1)
    assert capsys.readouterr().out == "{'id': 0, 'b': 1}\n"


def test_a_terminal_gets_progress_bars(tmp_path):
    program = """
        import time
        from skate import data

        def dawdle(batch):
            time.sleep(0.25)
            return batch

        print("rows", data.range(8, override_num_blocks=8).map_batches(dawdle, concurrency=1).count())
    """
    on_terminal = (sys.executable, "-c", "import pty, sys; pty.spawn([sys.executable, sys.argv[1]])")
    shown = run_script(tmp_path, program, command=on_terminal, env={"TERM": "xterm"}).stdout
    assert "MapBatches(dawdle)" in shown and "━" in shown and "rows 8" in shown
