"""Runs reach any PyArrow file system, whether or not the workers can."""

import threading
import uuid

import fsspec
import pytest
from pyarrow import fs

from skate import train
from skate.train import Checkpoint, CheckpointConfig, Result, _delivery, _storage
from skate.train._delivery import Inbox, recover
from skate.train._storage import Folder
from train.training import column, contents, die, first_time, rank, report_files


class DriverOnly(fs.FSSpecHandler):
    def __init__(self):
        super().__init__(fsspec.filesystem("memory"))
        self.lock = threading.Lock()


@pytest.fixture(params=["seen by workers", "empty for workers", "cannot be pickled"])
def place(request, tmp_path):
    """The options of a `RunConfig`."""
    filesystem = {
        "seen by workers": lambda: fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem()),
        "empty for workers": lambda: fs.PyFileSystem(fs.FSSpecHandler(fsspec.filesystem("memory"))),
        "cannot be pickled": lambda: fs.PyFileSystem(DriverOnly()),
    }[request.param]()
    return {"storage_filesystem": filesystem, "storage_path": f"bucket-{uuid.uuid4().hex}/runs"}


@pytest.mark.parametrize("name", [None, "latest", "epoch {}"])
def test_checkpoints_are_stored_merged_pruned_and_resumed(shared, fit, tmp_path, place, name):
    def loop():
        checkpoint = train.get_checkpoint()
        for epoch in range(int(contents(checkpoint)["1.gz"]) + 1 if checkpoint else 0, 4):
            if (epoch, rank()) == (2, 1) and first_time(tmp_path / "failed"):
                die()
            files = {f"{rank()}.gz": str(epoch), "deep/down/model": f"of {rank()}"}
            report_files({"epoch": epoch}, files, name and name.format(epoch))

    result = fit(loop, max_failures=1, checkpoint_config=CheckpointConfig(1), **place)
    for each in (result, Result.from_path(result.path, result.filesystem)):
        assert contents(each.checkpoint) == {"0.gz": "3", "1.gz": "3", "deep/down/model": "of 0"}
        assert column(each, "epoch") == [0, 1, 2, 3]
    names = [each for each in Folder(result.path, result.filesystem).names() if not each.startswith("events.")]
    assert names == [(name or "checkpoint_000003").format(3), "params.json", "result.json", "run.json"]


def test_a_half_uploaded_checkpoint_is_deleted(shared, fit, tmp_path):
    def loop():
        if not train.get_checkpoint():
            report_files({}, {"a": ""}, "whole")
            _storage.Folder.read_chunks = lambda *args: iter(die, 0)
            report_files({}, {"a": ""}, "half")
        return (tmp_path / "runs/run/half").exists()

    filesystem = fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())
    assert fit(loop, 1, max_failures=1, storage_filesystem=filesystem, storage_path="runs").return_value is False


def test_a_file_larger_than_a_chunk_travels_through_the_object_store(shared, tmp_path, monkeypatch):
    monkeypatch.setattr(_storage, "CHUNK_BYTES", 1000)
    source = Folder.at(tmp_path / "source").make()
    source.write("big", b"0123456789" * 250)
    source.write("empty", b"")
    parcel = _delivery.pack(Checkpoint(source.path))
    assert [len(chunks) for chunks in parcel.files.values()] == [3, 0]
    assert contents(parcel.unpack(Folder.at(tmp_path / "copy"))) == {"big": "0123456789" * 250, "empty": ""}


def test_a_uri_names_the_storage(shared, fit, tmp_path):
    assert fit(lambda: report_files({}, {}), 1, storage_path=tmp_path.as_uri()).path == str(tmp_path / "run")


class Crash(BaseException):
    pass


def test_a_crash_at_any_moment_of_a_replacement_leaves_one_whole_checkpoint(tmp_path, monkeypatch):
    def counted(method):
        def call(*args, **kwargs):
            if next(calls) == 0:
                raise Crash
            return method(*args, **kwargs)

        return call

    versions = [{"a": "old", "b": "old"}, {"a": "new", "c": "new"}]
    outcomes = []
    for moment in range(1000):
        root = Folder.at(tmp_path / str(moment)).make()
        for name, files in zip(("latest", "next"), versions, strict=True):
            for file, text in files.items():
                (root / name).make().write(file, text.encode(), durable=False)
        inbox = Inbox.open(root)
        parcel, calls = inbox.send(Checkpoint((root / "next").path)), iter(range(moment, -10_000, -1))
        with monkeypatch.context() as patch:
            for method in ("_join", "make", "delete"):
                patch.setattr(Folder, method, counted(getattr(Folder, method)))
            try:
                inbox.deliver([parcel], root / "latest", durable=False)
                break
            except Crash:
                pass
        recover(root / "latest")
        outcomes.append(versions.index(contents(Checkpoint((root / "latest").path))))
    assert outcomes == sorted(outcomes)
    assert set(outcomes) == {0, 1}
