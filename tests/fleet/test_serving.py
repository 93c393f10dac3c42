"""Forecasts over real HTTP."""

import collections
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
from sklearn.linear_model import LinearRegression

from fleet.shops import Echo, one, sales
from skate import serve
from skate.fleet.models import Lags
from support import until

pytestmark = pytest.mark.usefixtures("shared")


@pytest.fixture
def served():
    with httpx.Client() as client:

        def served(fleet, **options):
            client.base_url = fleet.serve(port=0, **options)
            return client

        yield served
    serve.delete("fleet")


def test_single_and_batch_requests(fit, served):
    client = served(fleet := fit(sales()), route_prefix="/shops")
    expected = fleet.predict(["001"], horizon=4, level=95)
    assert client.get("/forecast?id=001&horizon=4&level=95").json() == {
        "id": {"shop": "001"},
        "version": 1,
        "model": "Drift",
        "time": ["2024-02-05", "2024-02-06", "2024-02-07", "2024-02-08"],
        **{name: expected[name].tolist() for name in ("forecast", "lower", "upper")},
    }
    batch = client.post("/forecast", json=[{"id": "002"}, {"id": {"shop": "000"}}]).json()
    assert [value for reply in batch for value in reply["forecast"]] == [*fleet.predict(["002", "000"])["forecast"]]
    assert client.get("").json()["series"] == 3
    for status, message, reply in [
        (404, "no series shop='1'", client.get("/forecast?id=1")),
        (404, "no series", client.post("/forecast", json=[{"id": "000"}, {"id": "' OR 1 --"}])),
        (404, "Use GET", client.get("/forecasts")),
        (405, "Use GET", client.put("/forecast")),
        (400, "Name the series", client.get("/forecast")),
        (400, "horizon must be from 1", client.get("/forecast?id=001&horizon=0")),
        (400, "horzon", client.get("/forecast?id=001&horzon=1")),
        (400, "one value for each", client.get("/forecast?id=001&id=2")),
        (400, "malformed", client.post("/forecast", content="{id")),
        (400, "no regressors", client.post("/forecast", json={"id": "001", "future": [{"day": "2024-02-05"}]})),
        (400, "'soon'", client.post("/forecast", json={"id": "001", "observations": [{"day": "soon", "units": 1}]})),
        (413, "add up", client.post("/forecast", json=[{"id": "001", "horizon": 10**4}] * 101)),
        (413, "bytes", client.post("/forecast", content=bytes(2**24 + 1))),
    ]:
        assert (reply.status_code, message in reply.json()["error"]) == (status, True), reply.text


def test_observations_and_regressors_count_for_one_request(fit, served):
    price = np.random.default_rng(0).random(20)
    table = one(range(20), 2 * price).assign(price=price)
    client = served(fit(table, regressors="price", models=Lags(LinearRegression(), 1), horizon=1))
    future = [{"day": 20, "price": 1}, {"day": 21, "price": 4.5}]
    observed = {"id": "a", "future": future, "observations": [{"day": 20, "units": 2, "price": 1}]}
    replies = client.post("/forecast", json=[observed, {"id": "a", "future": future}]).json()
    assert [(*reply["time"], round(*reply["forecast"], 6)) for reply in replies] == [(21, 9), (20, 2)]
    assert "needs the regressor 'price' at 20" in client.get("/forecast?id=a").json()["error"]


def test_models_are_kept_within_the_bound(fit, served):
    client = served(fit(sales(40, 500), models=Echo()), cache_bytes=50_000)
    assert client.post("/forecast", json=[{"id": f"{n:03}", "horizon": 9} for n in range(40)] * 2).is_success
    assert 25_000 < client.get("/").json()["cached_bytes"] <= 50_000


def test_publishing_rolling_back_and_pruning_fail_no_request(fit, served):
    client, stop, replies = served(fleet := fit(sales())), threading.Event(), collections.Counter()
    expected = {}

    def load():
        while not stop.is_set():
            first, second = client.post("/forecast", json=[{"id": "001"}, {"id": "002"}]).raise_for_status().json()
            replies[first["version"], second["version"], first["forecast"][0]] += 1

    def is_served(version):
        expected[version] = fleet.predict(["001"])["forecast"][0]
        before = replies[(reply := (version, version, expected[version]))]
        until(lambda: replies[reply] > before or loading.done())

    with ThreadPoolExecutor(1) as threads:
        loading = threads.submit(load)
        try:
            is_served(1)
            for version in (2, 3, 4):
                fit(sales(seed=version))
                is_served(version)
            is_served(fleet.rollback())
            fleet.prune(1)
            is_served(3)
        finally:
            stop.set()
        loading.result()
    assert replies.keys() == {(version, version, value) for version, value in expected.items()}
