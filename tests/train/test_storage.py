"""Runs reach any PyArrow file system, whether or not the workers can."""

import json
import subprocess
import sys
import threading
import time
import uuid

import fsspec
import pytest
from pyarrow import fs

from skate import train
from skate.train import Checkpoint, CheckpointConfig, Result, _delivery, _lease, _storage
from skate.train._delivery import Inbox, recover
from skate.train._lease import LEASE_FILE, Lease
from skate.train._manifest import Manifest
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
        assert not checkpoint or contents(checkpoint)["deep/down/model"] == f"of {rank()}"
        for epoch in range(int(contents(checkpoint)["1.gz"]) + 1 if checkpoint else 0, 4):
            if (epoch, rank()) == (2, 1) and first_time(tmp_path / "failed"):
                die()
            files = {f"{rank()}.gz": str(epoch), "deep/down/model": f"of {rank()}"}
            report_files({"epoch": epoch}, files, name and name.format(epoch))

    result = fit(loop, max_failures=1, checkpoint_config=CheckpointConfig(1), **place)
    for each in (result, Result.from_path(result.path, result.filesystem)):
        assert contents(each.checkpoint) == {
            "0.gz": "3",
            "1.gz": "3",
            "deep/down/model": "of 0",
            ".ranks/1/deep/down/model": "of 1",
        }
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


def test_a_replaced_checkpoint_comes_back_if_the_manifest_never_got_the_new_one(shared, fit, monkeypatch):
    def loop():
        if checkpoint := train.get_checkpoint():
            return contents(checkpoint)
        for epoch in range(2):
            report_files({"epoch": epoch}, {"epoch": str(epoch)}, "latest")

    def write(manifest, folder, write=Manifest.write):
        if manifest.checkpoints_made == 2:
            raise Crash
        write(manifest, folder)

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(Manifest, "write", write)
        fit(loop, 1)
    result = fit(loop, 1)
    assert (result.metrics, result.return_value) == ({"epoch": 0}, {"epoch": "0"})


def test_a_second_driver_on_remote_storage_is_refused(shared, fit, tmp_path):
    class Second(train.UserCallback):
        def after_report(self, run_context, metrics, checkpoint):
            with pytest.raises(RuntimeError, match=r"Another driver, on .*, is running the run in"):
                fit(lambda: None, 1, **place)

    place = {"storage_filesystem": fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem()), "storage_path": "runs"}
    assert contents(fit(lambda: report_files({}, {"a": "b"}), 1, callbacks=[Second()], **place).checkpoint) == {
        "a": "b"
    }


def test_a_lease_is_taken_from_the_dead_and_not_from_the_living(tmp_path, monkeypatch):
    monkeypatch.setattr(_lease, "LEASE_S", 0.5)
    monkeypatch.setattr(_lease, "_RENEWAL_S", 0.05)
    folder, elsewhere = Folder.at(tmp_path), {"token": "other", "host": "far"}
    folder.write(LEASE_FILE, json.dumps(elsewhere | {"time": time.time()}).encode())
    with Lease(folder) as lease:
        lease._ended.set()
        lease._thread.join()
        folder.write(LEASE_FILE, json.dumps(elsewhere | {"time": 0}).encode())
        with pytest.raises(RuntimeError, match="taken over"):
            lease.verify()

    monkeypatch.setattr(_lease, "LEASE_S", 1000)
    program = f"from skate.train._lease import *; Lease(Folder({folder.path!r})).__enter__()"
    subprocess.run([sys.executable, "-c", program], check=True)
    with Lease(folder), monkeypatch.context() as patch:
        patch.setattr(_lease, "_machine", lambda: uuid.uuid4().hex)
        with pytest.raises(RuntimeError, match="Another driver"):
            Lease(folder).__enter__()
    assert folder.names() == []
