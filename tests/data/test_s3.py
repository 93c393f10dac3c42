"""S3, against a server on loopback."""

import os

import pyarrow.fs
import pytest

import skate
from data.datasets import column
from skate import data
from skate.data._files import commits, storage

boto3 = pytest.importorskip("boto3")
moto_server = pytest.importorskip("moto.server")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A client of it. The cluster starts afterwards, so that its workers have the settings too."""
    running = moto_server.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    running.start()
    endpoint, nowhere = (
        "http://{}:{}".format(*running.get_host_and_port()),
        str(tmp_path_factory.mktemp("aws") / "none"),
    )
    settings = {"ENDPOINT_URL": endpoint, "ENDPOINT_URL_S3": endpoint, "REGION": "us-east-1"}
    settings |= {"ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test"}
    settings |= {"CONFIG_FILE": nowhere, "SHARED_CREDENTIALS_FILE": nowhere}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in settings.items():
            patch.setenv(f"AWS_{name}", value)
        patch.setenv("NO_PROXY", "127.0.0.1")
        skate.init(num_cpus=2, num_gpus=0)
        yield boto3.client("s3", endpoint_url=endpoint, region_name="us-east-1")
        skate.shutdown()
    running.stop()


def keys(server, bucket):
    return [one["Key"] for one in server.list_objects_v2(Bucket=bucket).get("Contents", []) if one["Size"]]


@pytest.mark.parametrize("kind", ["parquet", "csv", "json"])
def test_write_overwrite_and_read(server, kind):
    server.create_bucket(Bucket=(bucket := f"sales-{kind}"))
    uri = f"s3://{bucket}/my data?endpoint_override={server.meta.endpoint_url}&region=us-east-1"
    rows = [{"id": at, "half": str(at // 3)} for at in range(6)]
    getattr(data.range(2), f"write_{kind}")(uri)
    getattr(data.from_items(rows, override_num_blocks=2), f"write_{kind}")(uri, mode="overwrite", partition_cols="half")
    assert [key.rpartition("/")[0] for key in keys(server, bucket)] == ["my data/half=0", "my data/half=1"]
    read = getattr(data, f"read_{kind}")
    assert read(uri).take_all() == rows and column(read(uri.replace("?", f"/*=1/*.{kind}?"))) == [3, 4, 5]
    with pytest.raises(ZeroDivisionError):
        getattr(data.range(1).map(lambda row: 1 / 0), f"write_{kind}")(uri, mode="overwrite")
    assert len(keys(server, bucket)) == 2


def test_a_write_needs_no_copy_on_the_server_and_survives_a_kill(server, monkeypatch):
    """S3 refuses to copy or move an object of over 5 GiB."""
    server.create_bucket(Bucket="large")
    copies = []
    monkeypatch.setattr("moto.s3.models.S3Backend.copy_object", lambda *args, **options: copies.append(args))
    data.range(2).write_parquet(uri := "s3://large/t?region=us-east-1")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="do not append them again"):
        patch.setattr(commits.Commit, "clear", lambda commit: 1 / 0)
        data.range(3, override_num_blocks=2).write_parquet(uri, mode="overwrite")
    assert column(data.read_parquet(uri)) == [0, 1, 2] and data.spreadsheets.file_format(uri) == "parquet"
    data.range(1).write_parquet(uri)
    assert column(data.read_parquet(uri)) == [0, 1, 2, 0] and not copies
    assert [key for key in keys(server, "large") if "/." in key] == []
    data.range(2).write_excel(book := "s3://large/t.xlsx?region=us-east-1")
    assert column(data.read_excel(book)) == [0, 1]


def test_anonymous_requests_are_unsigned(server):
    server.create_bucket(Bucket="open", ACL="public-read")
    server.put_object(Bucket="open", Key="public.csv", Body=b"id\n1\n", ACL="public-read")
    server.put_object(Bucket="open", Key="private.csv", Body=b"id\n2\n", ACL="private")
    assert column(data.read_csv("s3://anonymous@open/public.csv")) == [1]
    with pytest.raises((OSError, ValueError), match=r"private\.csv"):
        data.read_csv("s3://anonymous@open/private.csv")
    files = pyarrow.fs.S3FileSystem(
        access_key="test", secret_key="test", region="us-east-1", endpoint_override=server.meta.endpoint_url
    )
    assert column(data.read_csv(["s3://open/private.csv", "open/public.csv"], filesystem=files)) == [2, 1]


def test_an_anonymous_client_is_made_with_the_metadata_service_off(monkeypatch):
    """No real client is made here, since the setting that protects the other tests is removed."""
    monkeypatch.delenv(setting := "AWS_EC2_METADATA_DISABLED")
    monkeypatch.setattr(storage.arrow, "S3FileSystem", lambda **options: (os.environ.get(setting), options))
    monkeypatch.setattr(storage, "_anonymous_s3", storage._anonymous_s3.__wrapped__)
    found, path = storage.locate("s3://anonymous@bucket/a b.csv?endpoint_override=127.0.0.1:1&region=here")
    assert found.files == ("true", {"anonymous": True, "endpoint_override": "127.0.0.1:1", "region": "here"})
    assert path == "bucket/a b.csv" and setting not in os.environ
