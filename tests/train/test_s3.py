"""Runs on S3, against a server on loopback that refuses to copy, as S3 does for a file over 5 GiB."""

import pytest
from pyarrow import fs

from skate import train
from skate.train import CheckpointConfig, Result
from skate.train._storage import Folder
from train.training import contents, rank, report_files

moto_server = pytest.importorskip("moto.server")
moto_s3 = pytest.importorskip("moto.s3.responses")


@pytest.fixture(scope="module", autouse=True)
def _only_loopback():
    """This comes before the cluster starts, so that its workers have the settings too."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_REGION": "us-east-1",
            "NO_PROXY": "127.0.0.1",
        }.items():
            patch.setenv(name, value)
        yield


@pytest.fixture
def s3(monkeypatch):
    """The file system, and the paths to which a copy was asked for."""

    def key_response(self, request, *args):
        if "x-amz-copy-source" in request.headers:
            copies.append(request.path)
            return 400, {}, "<Error><Code>InvalidRequest</Code></Error>"
        return original(self, request, *args)

    copies, original = [], moto_s3.S3Response.key_response
    monkeypatch.setattr(moto_s3.S3Response, "key_response", key_response)
    server = moto_server.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = "http://{}:{}".format(*server.get_host_and_port())
    keys = {"access_key": "test", "secret_key": "test", "region": "us-east-1"}
    yield fs.S3FileSystem(**keys, endpoint_override=endpoint, allow_bucket_creation=True), copies
    server.stop()


def test_checkpoints_are_stored_replaced_and_resumed_without_a_move(shared, fit, s3):
    def loop():
        if checkpoint := train.get_checkpoint():
            assert contents(checkpoint)["state"] == f"{rank()} in 2"
            return
        for epoch, name in enumerate([None, "latest", "latest"]):
            report_files({"epoch": epoch}, {"state": f"{rank()} in {epoch}"}, name)

    filesystem, copies = s3
    for _ in range(2):
        fit(loop, storage_filesystem=filesystem, storage_path="runs", checkpoint_config=CheckpointConfig(1))
    result, folder = Result.from_path("runs/run", filesystem), Folder("runs/run", filesystem)
    assert (result.metrics, contents(result.checkpoint)) == (
        {"epoch": 2},
        {"state": "0 in 2", ".ranks/1/state": "1 in 2"},
    )
    names = [name for name in folder.names() if not name.startswith("events.")]
    assert (names, copies) == (["latest", "params.json", "result.json", "run.json"], [])
    with pytest.raises(OSError, match="CopyObject"):
        filesystem.move("runs/run/run.json", "runs/moved")


def test_a_file_is_not_replaced_by_part_of_one(s3):
    def chunks():
        yield b"half"
        raise KeyboardInterrupt

    folder = Folder("", fs.SubTreeFileSystem("bucket", s3[0])) / "folder"
    folder.make().write("file", b"whole")
    with pytest.raises(KeyboardInterrupt):
        folder.write("file", chunks())
    assert (folder.read("file"), folder.names()) == (b"whole", ["file"])
