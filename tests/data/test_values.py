"""Values survive every batch format."""

import dataclasses
import datetime
import decimal
import zoneinfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from data.datasets import column
from skate import data

pytestmark = pytest.mark.usefixtures("shared")


@dataclasses.dataclass
class Point:
    x: int


TOKYO = zoneinfo.ZoneInfo("Asia/Tokyo")
VALUES = {
    "integers with gaps": [1, None, 3, None],
    "large integers with gaps": [2**62 + 1, None, -(2**62) - 1, 0],
    "unsigned": [2**64 - 1, 0, None, 1],
    "huge": [2**100, 1, None, 2],
    "floats": [0.5, None, 2.0, -1e300],
    "booleans": [True, None, False, True],
    "text": ["007", "", None, "é\0"],
    "bytes": [b"\0", b"", None, b"a\0"],
    "zones": [datetime.datetime(2020, 1, day, 3, tzinfo=TOKYO) for day in (1, 2, 3)] + [None],
    "nanoseconds": [pd.Timestamp(10**18 + at, tz="UTC") for at in range(4)],
    "dates": [datetime.date(2020, 2, 29), None, datetime.date(1, 1, 1), datetime.date(9999, 1, 1)],
    "durations": [datetime.timedelta(seconds=1.5), None, datetime.timedelta(0), datetime.timedelta(days=-1)],
    "decimals": [decimal.Decimal("1.10"), None, decimal.Decimal("22.25"), decimal.Decimal("0.00")],
    "lists": [[1, 2], [], None, [3]],
    "lists with gaps": [[1, None], [], None, [2**62 + 1]],
    "lists of text": [["a"], [], None, ["b", "c"]],
    "records": [{"a": 1, "b": "x"}, {"a": None, "b": "y"}, None, {"a": 2, "b": None}],
    "uneven dicts": [{"a": 1}, {"b": 2}, {}, {1: 2}],
    "objects": [Point(1), (1, 2), {3}, None],
    "mixed": [1, "1", 1.5, None],
    "tensors": [np.full((2, 3), at, np.float32) for at in range(4)],
    "ragged": [np.ones((1, 2), np.uint8), np.ones((3, 1), np.uint8), None, np.ones((0, 2), np.uint8)],
    "ragged vectors": [np.arange(at) for at in range(4)],
    "nulls": [None] * 4,
}


def described(value):
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tolist()
    if isinstance(value, datetime.datetime):
        return value, value.utcoffset()
    return type(value).__name__, value


@pytest.mark.parametrize("name", VALUES)
def test_values_survive(name):
    ds = data.from_items([{"id": at, "v": value} for at, value in enumerate(VALUES[name])], override_num_blocks=1)
    ways = {"rows": ds.map(lambda row: row), "shuffled": ds.repartition(3).random_shuffle().sort("id")}
    for batch_format in ("numpy", "pandas", "pyarrow"):
        for size in (None, 1):
            ways[batch_format, size] = ds.map_batches(lambda batch: batch, batch_format=batch_format, batch_size=size)
    for way, made in ways.items():
        assert list(map(described, column(made, "v"))) == list(map(described, VALUES[name])), way


def test_a_pandas_batch_has_ordinary_dtypes_and_can_be_changed():
    frame = pd.DataFrame(
        {
            "n": [1, 2],
            "x": [0.5, np.nan],
            "s": ["a", "b"],
            "t": pd.to_datetime(["2020-01-01", "2021-01-01"]).tz_localize("Europe/Paris"),
            "c": pd.Categorical(["u", "v"]),
        }
    )
    pd.testing.assert_frame_equal(data.from_pandas(frame).to_pandas(), frame)

    def edit(batch):
        batch.loc[batch["n"] > 1, "x"] = 9
        batch.loc[0, "n"] = 7
        return batch.assign(s=batch["s"].str.upper(), t=batch["t"].dt.year)

    edited = data.from_pandas(frame).map_batches(edit, batch_format="pandas").take_all()
    assert [tuple(row.values()) for row in edited] == [(7, 0.5, "A", 2020, "u"), (2, 9, "B", 2021, "v")]


def test_changing_a_batch_in_place_leaves_the_dataset_alone():
    def double(batch):
        batch["data"] *= 2
        return batch

    ds = data.from_numpy(np.ones((300_000, 2)))
    assert ds.map_batches(double).take(1)[0]["data"].tolist() == [2, 2] and ds.take(1)[0]["data"].tolist() == [1, 1]


def test_the_makers_name_their_columns():
    assert data.range(3).take_all() == [{"id": 0}, {"id": 1}, {"id": 2}]
    assert data.from_items(["a"]).take_all() == [{"item": "a"}]
    assert data.range_tensor(5, shape=(2, 1)).take_batch(3)["data"].tolist() == [[[0], [0]], [[1], [1]], [[2], [2]]]
    assert data.from_numpy([np.zeros((2, 4)), np.zeros((1, 4))]).take_batch()["data"].shape == (3, 4)
    assert data.from_pandas(pd.DataFrame({"a": [1]}, pd.Index(["x"], name="key"))).take_all() == [{"key": "x", "a": 1}]
    assert data.from_arrow_refs(data.range(4).to_arrow_refs()).sum() == 6
    assert data.from_pandas_refs(data.range(4).to_pandas_refs()).schema().types == [pa.int64()]
    assert data.range(10, parallelism=3).materialize().num_blocks() == 3


@pytest.mark.parametrize("make", [lambda: data.from_items([]), lambda: data.range(5).flat_map(lambda row: [])])
def test_a_dataset_without_rows_or_columns(make, tmp_path):
    ds = make()
    assert (ds.count(), ds.take_all(), ds.schema(), ds.sum("x"), ds.unique("x"), ds.sum()) == (
        0,
        [],
        None,
        None,
        [],
        None,
    )
    for made in (
        ds.sort("x"),
        ds.random_shuffle(),
        ds.repartition(2),
        ds.zip(ds),
        ds.join(ds),
        ds.groupby("x").count(),
    ):
        assert made.take_all() == []
    assert ds.groupby("x").map_groups(lambda group: group).to_pandas().empty
    assert [list(shard.iter_rows()) for shard in ds.streaming_split(2)] == [[], []]
    ds.write_parquet(tmp_path)
    assert not list(tmp_path.iterdir())
