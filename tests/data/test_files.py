"""Finding files, Parquet, the other formats, and writing safely."""

import datetime
import os

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from data.datasets import column, die_once
from skate import data
from skate.data._extensions import pack_objects
from skate.data._files.storage import Storage
from skate.data._files.writing import Destination
from skate.data.datasource import Partitioning

pytestmark = pytest.mark.usefixtures("shared")


def names(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def test_folders_globs_and_lists(tmp_path, monkeypatch):
    for name in ("a/10.txt", "a/2.txt", "a/b/3.log", "a/.hidden", "a/_meta/4.txt", "c [1].txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    monkeypatch.chdir(tmp_path)

    def found(paths, **options):
        return column(data.read_text(paths, **options), "text")

    assert found("a") == found(f"file://{tmp_path}/a/") == ["a/2.txt", "a/10.txt", "a/b/3.log"]
    assert found("**/*.txt") == ["a/2.txt", "a/10.txt", "c [1].txt"] and found("a/?.*") == ["a/2.txt"]
    assert found(["c [1].txt", "gone", tmp_path / "a/b"], ignore_missing_paths=True) == ["c [1].txt", "a/b/3.log"]
    assert found(f"local://{tmp_path}", file_extensions=["log"]) == ["a/b/3.log"]
    assert sorted(found("a", shuffle="files")) == sorted(found("a"))
    row = {"bytes": b"a/2.txt", "path": str(tmp_path / "a/2.txt")}
    assert data.read_binary_files("a", include_paths=True).take(1) == [row]
    with pytest.raises(FileNotFoundError, match="no file or folder gone"):
        found("gone")
    with pytest.raises(ValueError, match=r"no files in 'a' with the extensions.*file_extensions"):
        data.read_parquet("a")


def test_parquet_keeps_types_and_order(tmp_path):
    when = datetime.datetime(2020, 1, 1, tzinfo=datetime.timezone.utc)
    rows = [{"id": at, "t": when, "fixed": np.eye(2) * at, "ragged": np.arange(at + 1)} for at in range(30)]
    data.from_items(rows[:20]).write_parquet(tmp_path, compression="zstd", row_group_size=2)
    data.from_items(rows[20:]).write_parquet(tmp_path)
    np.testing.assert_equal(data.read_parquet(tmp_path).take_all(), rows)
    assert pq.read_metadata(min(tmp_path.iterdir())).row_group(0).column(0).compression == "ZSTD"
    assert data.read_parquet(tmp_path, columns=["id"], filter=pc.field("id") > 27).take_all() == [
        {"id": 28},
        {"id": 29},
    ]


def test_parquet_files_are_unified_or_refused_by_name(tmp_path):
    pq.write_table(pa.table({"a": pa.array([1], pa.int8()), "b": [None]}), tmp_path / "1.parquet")
    pq.write_table(pa.table({"c": [True], "b": ["x"], "a": [2.5]}), tmp_path / "2.parquet")
    pq.write_table(pa.table({"a": pa.array([], pa.int8())}), tmp_path / "3.parquet")
    (tmp_path / "4.parquet").touch()
    ds = data.read_parquet(tmp_path)
    assert ds.take_all() == [{"a": 1.0, "b": None, "c": None}, {"a": 2.5, "b": "x", "c": True}]
    assert column(ds.select_columns("c"), "c") == [None, True]
    pq.write_table(pa.table({"a": ["x"]}), tmp_path / "5.parquet")
    with pytest.raises(ValueError, match=r"5\.parquet: its column 'a' is string, but in \S+2\.parquet it is double"):
        data.read_parquet(tmp_path)
    assert column(data.read_parquet(tmp_path, schema=pa.schema({"a": pa.string()})), "a") == ["1", "2.5", "x"]
    (tmp_path / "5.parquet").write_text("a,b")
    with pytest.raises(ValueError, match=r"Cannot read \S+5\.parquet"):
        data.read_parquet(tmp_path)


def test_pickles_are_neither_written_nor_read(tmp_path):
    with pytest.raises(TypeError, match="'item', which holds Python objects"):
        data.from_items([{1, 2}]).write_parquet(tmp_path)
    pq.write_table(pa.table({"item": pack_objects([1])}), tmp_path / "t.parquet")
    np.save(tmp_path / "t.npy", np.array([{}]))
    for read in (data.read_parquet, data.read_numpy):
        with pytest.raises(ValueError, match=r"Cannot read .*pickle"):
            read(tmp_path).take_all()


@pytest.mark.parametrize("kind", ["parquet", "csv", "json"])
def test_hive_partitions(tmp_path, kind):
    cities = ["../a/b=c", "São Paulo", None, "..", "007"]
    rows = [{"id": at, "city": cities[at % 5], "year": 2020 + at % 2} for at in range(20)]
    getattr(data.from_items(rows), f"write_{kind}")(tmp_path / "out", partition_cols=["city", "year"])
    read = getattr(data, f"read_{kind}")
    assert os.listdir(tmp_path) == ["out"] and len(os.listdir(tmp_path / "out")) == 5
    assert read(tmp_path / "out").sort("id").take_all() == rows
    as_text = Partitioning("hive", field_types={"year": str})
    assert read(tmp_path / "out", partitioning=as_text).unique("year") == ["2020", "2021"]
    assert read(tmp_path / "out", partitioning=None).columns() == ["id"]


def test_images_with_their_folders_as_labels(tmp_path):
    pillow = pytest.importorskip("PIL.Image")
    for label, size in {"cat": (4, 2), "dog": (3, 5)}.items():
        (tmp_path / label).mkdir()
        pillow.new("RGB", size, (9, 9, 9)).save(tmp_path / label / "1.png")
    ds = data.read_images(tmp_path, partitioning=Partitioning("dir", tmp_path, ["label"]))
    assert [(row["image"].shape, row["label"]) for row in ds.take_all()] == [((2, 4, 3), "cat"), ((5, 3, 3), "dog")]
    assert data.read_images(tmp_path, size=(6, 7), mode="L").take_batch()["image"].tolist() == [[[9] * 7] * 6] * 2
    (tmp_path / "bad.jpg").write_text("text")
    with pytest.raises(ValueError, match=r"bad\.jpg: it is not an image"):
        data.read_images(tmp_path).materialize()


def test_numpy_files(tmp_path, context):
    context.target_max_block_size = 1000
    np.save(tmp_path / "1.npy", first := np.arange(600).reshape(100, 2, 3))
    np.save(tmp_path / "2.npy", first[:0])
    assert np.array_equal(data.read_numpy(tmp_path).take_batch(1000)["data"], first)


def test_audio(tmp_path):
    pytest.importorskip("soundfile").write(tmp_path / "t.wav", np.full((50, 2), 0.5), 8000)
    (row,) = data.read_audio(tmp_path).take_all()
    assert (row["amplitude"].tolist(), row["sample_rate"]) == ([[0.5] * 50] * 2, 8000)


def test_video(tmp_path):
    av = pytest.importorskip("av")
    with av.open(str(tmp_path / "t.mp4"), "w") as video:
        stream = video.add_stream("mpeg4", 10, width=32, height=16)
        frames = [av.VideoFrame.from_ndarray(np.full((16, 32, 3), 50 * at, np.uint8), "rgb24") for at in range(4)]
        for frame in [*frames, None]:
            video.mux(stream.encode(frame))
    batch = data.read_videos(tmp_path, include_timestamps=True).take_batch()
    assert batch["frame"].shape == (4, 16, 32, 3) and batch["frame_index"].tolist() == [0, 1, 2, 3]
    assert batch["frame"].mean((1, 2, 3)) == pytest.approx([0, 50, 100, 150], abs=4)
    assert batch["frame_timestamp"] == pytest.approx([0, 0.1, 0.2, 0.3])


def test_lance(tmp_path):
    lance = pytest.importorskip("lance")
    lance.write_dataset(pa.table({"id": range(10), "s": ["x"] * 10}), tmp_path / "t", max_rows_per_file=4)
    assert data.read_lance(tmp_path / "t").count() == 10
    assert data.read_lance(tmp_path / "t", columns=["id"], filter="id % 4 = 1").take_all() == [
        {"id": at} for at in (1, 5, 9)
    ]


def test_hugging_face_datasets():
    rows = pytest.importorskip("datasets").Dataset.from_dict({"id": [1, 2, 3]}).select([2, 0])
    assert column(data.from_huggingface(rows)) == [3, 1]


def test_modes(tmp_path):
    data.range(2).write_parquet(tmp_path, mode="error")
    data.range(3).write_parquet(tmp_path)
    data.range(9).write_parquet(tmp_path, mode="ignore")
    with pytest.raises(FileExistsError, match="not empty"):
        data.range(9).write_parquet(tmp_path, mode="error")
    assert column(data.read_parquet(tmp_path)) == [0, 1, 0, 1, 2]
    data.read_parquet(tmp_path).sort("id").write_parquet(tmp_path, mode="overwrite")
    assert column(data.read_parquet(tmp_path)) == [0, 0, 1, 1, 2]
    data.range(0).write_parquet(tmp_path, mode="overwrite")
    assert repr(data.read_parquet(tmp_path)) == "Dataset(num_rows=0, schema={id: int64})" and len(names(tmp_path)) == 1


def test_overwriting_removes_old_folders_but_not_what_links_lead_to(tmp_path):
    data.range(2).write_csv(tmp_path / "elsewhere")
    data.from_items([{"k": "old", "v": 1}]).write_csv(tmp_path / "out", partition_cols="k")
    (tmp_path / "out/link").symlink_to(tmp_path / "elsewhere")
    data.from_items([{"k": "new", "v": 2}]).write_csv(tmp_path / "out", partition_cols="k", mode="overwrite")
    assert os.listdir(tmp_path / "out") == ["k=new"] and data.read_csv(tmp_path / "elsewhere").count() == 2


def test_a_write_that_fails_changes_nothing(tmp_path):
    data.range(5).write_parquet(tmp_path)
    before = names(tmp_path)

    def fail_last(row):
        assert [name for name in sorted(os.listdir(tmp_path)) if name[0] != "."] == before
        return {"id": 1 / (row["id"] - 99)}

    with pytest.raises(ZeroDivisionError):
        data.range(100).map(fail_last).write_parquet(tmp_path, mode="overwrite")
    assert names(tmp_path) == before


def test_a_commit_that_lacks_a_file_changes_nothing(tmp_path):
    (tmp_path / "old").touch()
    destination = Destination(Storage(), str(tmp_path), "overwrite")
    with pytest.raises(FileNotFoundError), destination.opened():
        open(f"{destination.staging}/here", "w").close()
        destination.commit(
            [{"name": name, "folder": "", "types": "", "exact": "", "size": 0, "rows": 1} for name in ("here", "gone")],
            "csv",
        )
    assert names(tmp_path) == ["old"]


def test_a_worker_that_dies_after_writing_a_file_duplicates_nothing(tmp_path, context):
    context.target_max_block_size = 80

    def crash(batch):
        if batch["id"][0] == 30:
            die_once(tmp_path / "died")
        return batch

    data.range(100, override_num_blocks=2).map_batches(crash, batch_size=10).write_csv(tmp_path / "out")
    assert (tmp_path / "died").exists() and column(data.read_csv(tmp_path / "out")) == list(range(100))
    assert all(name.endswith(".csv") for name in names(tmp_path / "out"))


def test_the_sizes_of_files_can_be_chosen(tmp_path):
    def sizes(ds, **options):
        ds.write_parquet(tmp_path, mode="overwrite", **options)
        return [pq.read_metadata(tmp_path / name).num_rows for name in names(tmp_path)]

    ds = data.range(100, override_num_blocks=10)
    assert sizes(ds.repartition(1)) == [100] and sizes(ds, min_rows_per_file=35) == [40, 40, 20]
    assert sizes(ds.repartition(1), max_rows_per_file=45) == [45, 45, 10]
