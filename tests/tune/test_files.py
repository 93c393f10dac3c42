"""The files that trials write in their own folders, wherever the storage is."""

import os
import tempfile
import threading
from pathlib import Path

import pyarrow.fs
import pytest

from skate import train, tune
from skate.train._delivery import Inbox
from skate.tune.schedulers import FIFOScheduler

pytestmark = pytest.mark.usefixtures("shared_cluster")


@pytest.fixture(params=["local", "remote", "local, unseen by workers", "remote, unseen by workers"])
def storage(request, tmp_path, monkeypatch, own_temp):
    """Options for an experiment that ends up in `tmp_path/"far/experiment"`."""
    if "unseen" in request.param:
        monkeypatch.setattr(Inbox, "__reduce__", lambda inbox: (Inbox, (None,)))
    if "local" in request.param:
        return {"storage_path": tmp_path / "far"}
    filesystem = pyarrow.fs.SubTreeFileSystem(str(tmp_path), pyarrow.fs.LocalFileSystem())
    return {"storage_path": "far", "storage_filesystem": filesystem}


def write(config):
    step = tune.get_checkpoint().to_dict()["step"] if tune.get_checkpoint() else 0
    Path("logs").mkdir(exist_ok=True)
    try:
        if not step:
            Path("scratch").write_text("removed later")
            tune.report({}, checkpoint=tune.Checkpoint.from_dict({"step": 1}))
        Path("scratch").unlink()
        Path("model.pkl").write_text("weights")
        Path("result.json").write_text("mine")
        if config["end"] == "trial_timeout_s":
            with open("logs/turns", "a") as log:
                log.write("1")
            threading.Event().wait()
        if config["end"] == "stop":
            tune.report({"enough": 1})
        return {"folder": os.getcwd(), "ratio": 1 / (config["end"] == "finished")}
    finally:
        with open("logs/turns", "a") as log:
            log.write(str(step))


class Pausing(FIFOScheduler):
    def on_trial_result(self, tune_controller, trial, result):
        return self.PAUSE


def test_they_outlast_a_pause_and_every_kind_of_end(fit, storage, tmp_path):
    ends = ["trial_timeout_s", "finished", "stop", "failed"]
    options = {"scheduler": Pausing(), "stop": {"enough": 1}, "trial_timeout_s": 2}
    grid = fit(write, {"end": tune.grid_search(ends)}, **options, **storage)
    assert [result.end_reason for result in grid] == ends, grid.errors
    for result in grid:
        stored = tmp_path / "far/experiment" / Path(result.path).name
        texts = [(stored / name).read_text() for name in ("model.pkl", "logs/turns", "result.json")]
        assert texts == ["weights", "01", "mine"]
        assert result.end_reason == "trial_timeout_s" or not (stored / "scratch").exists()
        assert result.checkpoint.to_dict() == {"step": 1} and (stored / "progress.csv").exists()
    assert os.path.exists(grid[1].metrics["folder"]) == (grid[1].metrics["folder"] == grid[1].path)


def test_a_process_that_dies_keeps_what_it_had_at_its_checkpoint(fit, storage):
    def trainable(config):
        if tune.get_checkpoint():
            return {"found": Path("checkpoint_000007/notes").read_text()}
        tune.report({})
        Path("checkpoint_000007").mkdir()
        Path("checkpoint_000007/notes").write_text("kept")
        tune.report({}, checkpoint=tune.Checkpoint.from_dict({}))
        os._exit(1)

    (result,) = fit(trainable, failure_config=tune.FailureConfig(max_failures=1), **storage)
    assert result.metrics.get("found") == "kept", result.error


def test_s3_gets_every_file_in_place(fit, tmp_path, own_temp):
    """S3 moves a file by copying it in one request, which it refuses above 5 GiB."""
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    application, copies = server._server.app, []

    def watch(environ, start_response):
        copies.extend([environ["PATH_INFO"]] if "HTTP_X_AMZ_COPY_SOURCE" in environ else [])
        return application(environ, start_response)

    def trainable(config):
        Path("model.pkl").write_text("weights")
        for step, name in enumerate([None, "best", "best"]):
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "step").write_text(str(step))
                train.report({"step": step}, train.Checkpoint(folder), name)

    server._server.app = watch
    try:
        place = {"endpoint_override": "http://{}:{}".format(*server.get_host_and_port()), "region": "us-east-1"}
        s3 = pyarrow.fs.S3FileSystem(access_key="test", secret_key="test", allow_bucket_creation=True, **place)
        s3.create_dir("sweeps")
        fit(trainable, storage_path="sweeps", storage_filesystem=s3)
        (result,) = tune.Tuner.restore("sweeps/experiment", trainable, storage_filesystem=s3).get_results()
        names = "checkpoint_000000/step", "best/step", "model.pkl"
        assert [s3.open_input_stream(f"{result.path}/{name}").read() for name in names] == [b"0", b"2", b"weights"]
        assert result.checkpoint.path == f"{result.path}/best" and not copies
    finally:
        server.stop()
