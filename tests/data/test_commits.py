"""What is written reads back the same, and a reader sees all of a write or none."""

import datetime
import decimal
import math
import os
import shutil

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from data.datasets import column, whole
from skate import data
from skate.data._files import commits, listing, storage, writing

pytestmark = pytest.mark.usefixtures("shared")


def days(**values):
    rows = [{"day": int(day[1:]), "id": one} for day, some in values.items() for one in some]
    return data.from_items(rows, override_num_blocks=1)


@pytest.mark.parametrize("kind", ["parquet", "csv", "json"])
def test_rows_of_nulls_and_infinities_read_back(tmp_path, kind):
    table = pa.table(
        {"x": [1.5, None, math.inf, -math.inf], "s": ["12", None, "", "13"], " t": [" $1", None, "NA", "Infinity"]}
    )
    for names in (table.column_names, ["x"], ["s"]):
        getattr(data.from_arrow(table.select(names)), f"write_{kind}")(tmp_path, mode="overwrite")
        assert whole(getattr(data, f"read_{kind}")(tmp_path)) == table.select(names)


def test_json_keeps_inner_infinities_and_text_that_looks_like_dates(tmp_path):
    rows = [{"a": a, "code": "2024-01-02"} for a in ({"b": [1.5, -math.inf]}, None, {"b": None})]
    data.from_items(rows, override_num_blocks=1).write_json(tmp_path)
    assert data.read_json(tmp_path).take_all() == rows


@pytest.mark.parametrize("kind", ["parquet", "csv", "json"])
def test_partition_columns_keep_their_types(tmp_path, kind):
    keys = {
        "month": pa.array([9, None], pa.int8()),
        "rate": [0.5, 2.0],
        "ok": [True, False],
        ".code": ["007", "8"],
        "day": [datetime.date(2024, 1, 2), None],
        "at": pa.array([10**6 + 1, 0], pa.timestamp("us", "America/New_York")),
        "time": [datetime.time(8), None],
        "price": [decimal.Decimal("1.50"), None],
    }
    table = pa.table({"id": [0, 1], **keys})
    getattr(data.from_arrow(table), f"write_{kind}")(tmp_path, partition_cols=list(keys))
    assert whole(getattr(data, f"read_{kind}")(tmp_path).sort("id")) == table


def test_folders_without_types_stay_text(tmp_path):
    days(d9=[1], d10=[2]).write_parquet(tmp_path, partition_cols="day")
    assert data.read_parquet(tmp_path, filter=pc.field("day") > 9, columns=["id"]).take_all() == [{"id": 2}]
    pq.write_table(pa.table({"id": [0]}), tmp_path / "day=9/1700000000000000-0123abcd-000000.parquet")
    assert data.read_parquet(tmp_path).unique("day") == ["10", "9"]


def test_only_the_written_partitions_are_replaced(tmp_path):
    days(d1=[1], d2=[2], d10=[3]).write_parquet(tmp_path, partition_cols="day")
    (tmp_path / "day=1").rename(tmp_path / "day=01")
    days(d1=[4, 5], d3=[6]).write_parquet(tmp_path, partition_cols="day", mode="overwrite_partitions")
    days(d2=[7]).limit(0).write_parquet(tmp_path, partition_cols="day", mode="overwrite_partitions")
    assert column(data.read_parquet(tmp_path)) == [4, 5, 2, 6, 3]
    assert sorted(os.listdir(tmp_path)) == ["day=1", "day=10", "day=2", "day=3"]
    with pytest.raises(ValueError, match="needs partition_cols"):
        days(d1=[8]).write_parquet(tmp_path, mode="overwrite_partitions")
    with pytest.raises(ValueError, match=r"not partitioned by \['id'\]"):
        days(d1=[8]).write_parquet(tmp_path, partition_cols="id", mode="overwrite_partitions")
    assert sorted(pd.read_parquet(tmp_path)["id"]) == [2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("mode", "new"), [("overwrite", [4, 5]), ("overwrite_partitions", [4, 2, 5]), ("append", [1, 4, 2, 5])]
)
def test_a_kill_at_any_step_leaves_all_of_the_old_or_all_of_the_new(tmp_path, monkeypatch, mode, new):
    """A copy of the folder before each step is what a kill there would leave."""
    folder, copies = tmp_path / "out", []
    days(d1=[1], d2=[2]).write_parquet(folder, partition_cols="day")

    def copying(step):
        def copied(*args, **options):
            copies.append(shutil.copytree(folder, tmp_path / str(len(copies))))
            return step(*args, **options)

        return copied

    with monkeypatch.context() as patch:
        for owner, name in ((commits.Commit, "publish"), (writing, "place"), (commits.Commit, "_delete")):
            patch.setattr(owner, name, copying(getattr(owner, name)))
        days(d1=[4], d3=[5]).write_parquet(folder, partition_cols="day", mode=mode)
    assert len(copies) >= 4
    for at, copy in enumerate([*copies, folder]):
        expected = new if at else [1, 2]
        assert column(data.read_parquet(copy)) == column(data.read_parquet(f"{copy}/*/*.parquet")) == expected
        assert column(data.read_parquet(copy / "day=1")) == [one for one in expected if one in (1, 4)]
        days(d4=[6]).write_parquet(copy, partition_cols="day")
        assert list(pd.read_parquet(copy)["id"]) == [*expected, 6] and not list(copy.glob(".skate-commit-*"))


def test_a_listing_that_a_commit_disturbs_is_repeated(tmp_path, monkeypatch):
    data.range(1).write_parquet(tmp_path)
    old = list(listing._walk(storage.Storage(), str(tmp_path), ["**"]))
    data.range(2).write_parquet(tmp_path, mode="overwrite")
    walk, stale = listing._walk, [old]
    monkeypatch.setattr(listing, "_walk", lambda *args: [*(stale.pop() if stale else ()), *walk(*args)])
    assert column(data.read_parquet(tmp_path)) == [0, 1]


def test_a_record_cannot_reach_outside_its_folder(tmp_path):
    (tmp_path / "kept").touch(), (tmp_path / "out").mkdir()
    (tmp_path / "out/.skate-commit-1").write_text('{"new": [], "old": ["../kept"]}')
    with pytest.raises(ValueError, match="did not make"):
        data.range(1).write_parquet(tmp_path / "out")
    assert (tmp_path / "kept").exists()
