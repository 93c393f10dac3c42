"""Declared GPUs, two nodes, S3, and either engine."""

import os

import httpx
import pytest

import skate
from fleet.shops import Drift, Troubled, sales
from skate import data, serve
from skate.cluster_utils import Cluster


class Device(Drift):
    """Forecasts its share of a GPU, and that GPU's number."""

    def fit(self, y, X):
        self.seen = [
            skate.get_runtime_context().get_assigned_resources()["GPU"],
            int(os.environ["CUDA_VISIBLE_DEVICES"]),
        ]

    def predict(self, horizon, X):
        return self.seen


@pytest.mark.conformance
@pytest.mark.parametrize("share", [1, 0.25])
def test_models_get_their_share_of_a_gpu(start, fit, share):
    start(num_gpus=1)
    assert fit(sales(8), models=Device(), horizon=2, num_gpus=share).predict()["forecast"].tolist() == [share, 0] * 8


@pytest.mark.conformance
def test_a_fleet_is_fitted_and_served_on_either_engine(cluster, fit, tmp_path):
    sales(9).to_csv(tmp_path / "sales.csv", index=False)
    fleet = fit(tmp_path / "sales.csv", models=Troubled(raises=1, crashes=2))
    assert fleet.status().states == {"fitted": 7, "failed": 2}
    try:
        reply = httpx.get(f"{fleet.serve(port=0)}/forecast?id=005&horizon=5").json()
    finally:
        serve.shutdown()
    assert reply["forecast"] == fleet.predict(["005"], horizon=5)["forecast"].tolist()


def test_a_parquet_folder_on_s3(start, fit, monkeypatch):
    # Without these, Arrow would ask a cloud's metadata service for credentials and a region.
    settings = {"EC2_METADATA_DISABLED": "true", "REGION": "us-east-1", "ACCESS_KEY_ID": "a", "SECRET_ACCESS_KEY": "b"}
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        start()
        endpoint = "http://{}:{}".format(*server.get_host_and_port())
        httpx.put(f"{endpoint}/shops").raise_for_status()
        uri = f"s3://shops/sales?endpoint_override={endpoint}&region=us-east-1"
        data.from_pandas(sales()).write_parquet(uri, partition_cols="shop")
        assert fit(uri).predict().equals(fit(sales()).predict())
    finally:
        server.stop()


def test_a_node_dies_and_no_series_is_blamed(fit, tmp_path):
    class Fatal(Drift):
        def fit(self, y, X):
            super().fit(y, X)
            if skate.get_runtime_context().get_node_id() == far_id:
                (tmp_path / "killed").touch()
                os.kill(far_pid, 9)

    with Cluster(initialize_head=True, head_node_args={"num_cpus": 1}) as nodes:
        far = nodes.add_node(num_cpus=2)
        far_id, far_pid = far.node_id, far.pid
        with skate.init(nodes.address):
            assert fit(sales(40), models=Fatal()).status().states == {"fitted": 40}
    assert (tmp_path / "killed").exists()
