"""GPUs, several nodes, and either engine."""

import asyncio
import hashlib
import os
import signal

import httpx
import pytest
from websockets.sync.client import connect

import skate
from serve.harness import QUIET, Load, actor_names, fetch, running
from skate import serve
from skate.cluster_utils import Cluster
from support import is_gone, until


@serve.deployment
class Probe:
    def __init__(self, label="", notes=None):
        self.label, self.notes = label, notes

    async def __call__(self, request):
        if request.scope["type"] == "websocket":
            await request.accept()
            await request.send_text((await request.receive_text()).upper())
        elif body := await request.body():
            return (piece for piece in [body, hashlib.sha256(body).hexdigest()])
        else:
            await asyncio.sleep(0.001)
            return self.label

    def where(self):
        return skate.get_runtime_context().get_node_id(), os.getpid(), os.environ.get("CUDA_VISIBLE_DEVICES")

    def echo(self, value):
        return value

    def count(self, limit):
        yield from range(limit)

    async def block(self):
        self.notes.add("blocked")
        self.notes.wait("unblock")
        return os.getpid()

    async def hold(self):
        self.notes.add("held")
        try:
            await self.notes.arrival("never")
        finally:
            self.notes.add("let go")


@serve.deployment
class Front:
    def __init__(self, back):
        self.back = back

    async def __call__(self, request):
        return [number async for number in self.back.options(stream=True).count.remote(3)]


def everywhere(handle, count):
    """What each of this many replicas says of itself."""
    found = set()
    until(lambda: found.add(handle.where.remote().result()) or len(found) == count)
    return found


@pytest.fixture
def stopping(start):
    yield
    serve.shutdown()


@pytest.mark.conformance
@pytest.mark.parametrize(("share", "devices"), [(1, "01"), (0.5, "0011")])
def test_replicas_get_whole_or_fractional_gpus_and_are_updated_on_them(start, stopping, share, devices):
    start(num_gpus=2)
    on_gpus = Probe.options(num_replicas=len(devices), ray_actor_options={"num_gpus": share})
    for label in ("old", "new") if share == 1 else ("only",):
        handle = serve.run(on_gpus.bind(label), port=0)
        assert fetch() == (200, label)
        assert "".join(sorted(gpus for *_, gpus in everywhere(handle, len(devices)))) == devices


@pytest.mark.conformance
def test_composing_updating_and_replacing_work_on_either_engine(cluster, stopping):
    serve.run(Front.bind(Probe.bind()), name="front", route_prefix="/front", port=0)
    assert fetch("/front") == (200, "[0,1,2]")
    serve.run(Probe.bind("old"), logging_config=QUIET)
    with Load() as load:
        handle = serve.run(Probe.bind("new"), logging_config=QUIET)
        assert load.go_on() == {"new"}
    assert list(load.statuses) == [200]
    assert handle.echo.remote(handle.echo.remote(bytes(2**21))).result() == bytes(2**21)
    _, pid, _ = skate.get(skate.remote(lambda: handle.where.remote().result()).remote())
    until(lambda: sum(name.startswith("default/") for name in actor_names()) == 1)  # the old replica has drained
    skate.kill(skate.get_actor(next(name for name in actor_names() if name.startswith("default/")), "serve"))
    until(lambda: is_gone(pid))
    until(lambda: fetch() == (200, "new"))
    assert handle.where.remote().result()[1] != pid


@pytest.fixture(scope="class")
def nodes():
    with Cluster(initialize_head=True, head_node_args={"num_cpus": 1}, connect=True) as cluster:
        cluster.add_node(num_cpus=2, resources={"far": 4})
        serve.start(http_options={"port": 0}, logging_config=QUIET)
        yield cluster


FAR = Probe.options(num_replicas=2, ray_actor_options={"resources": {"far": 1}})


class TestTwoNodes:
    def test_each_node_takes_traffic_of_every_kind_for_replicas_on_one(self, nodes, notes):
        handle = serve.run(FAR.bind("a", notes))
        assert {node for node, *_ in everywhere(handle, 2)} == {node.node_id for node in nodes.worker_nodes}
        assert list(handle.options(stream=True).count.remote(5000)) == list(range(5000))
        urls, body = serve.status().urls, os.urandom(2**23)
        assert list(urls) == [node.node_id for node in nodes.list_all_nodes()]
        assert handle.echo.remote(body).result() == body
        for url in urls.values():
            assert httpx.post(url, content=body).content == body + hashlib.sha256(body).hexdigest().encode()
            with connect(url.replace("http", "ws")) as socket:
                socket.send("hi")
                assert socket.recv() == "HI"
        held = handle.hold.remote()
        notes.wait("held")
        held.cancel()
        notes.wait("let go")

    def test_replicas_are_spread_though_one_node_could_hold_them(self, nodes):
        handle = serve.run(Probe.options(num_replicas=2, ray_actor_options={"num_cpus": 0.25}).bind())
        assert {node for node, *_ in everywhere(handle, 2)} == {node.node_id for node in nodes.list_all_nodes()}

    def test_an_update_of_distant_replicas_fails_no_request(self, nodes):
        serve.run(FAR.bind("a"))
        with Load(clients=12) as load:
            for label in "bc":
                serve.run(FAR.bind(label))
                assert load.go_on() == {label}
        assert list(load.statuses) == [200]

    def test_a_distant_replica_that_dies_fails_its_request_promptly(self, nodes, notes):
        handle = serve.run(FAR.bind("a", notes))
        held = handle.hold.remote()
        os.kill(int(notes.wait("held")[0]), signal.SIGKILL)
        with pytest.raises(skate.exceptions.ActorDiedError):
            held.result()
        assert fetch() == (200, "a")

    def test_a_distant_replica_that_is_stuck_finishes_its_request_and_gives_up_the_rest(self, nodes, notes):
        handle = serve.run(FAR.options(num_replicas=1, health_check_timeout_s=1).bind("a", notes))
        blocked = handle.block.remote()
        pid = int(notes.wait("blocked")[0])
        assert handle.where.remote().result()[1] != pid
        notes.add("unblock")
        assert blocked.result() == pid

    def test_a_lost_node_takes_its_proxy_and_its_replicas_move(self, nodes):
        serve.run(FAR.options(max_request_retries=2).bind("a"))
        (doomed,) = nodes.worker_nodes
        with Load() as load:
            spare = nodes.add_node(num_cpus=2, resources={"far": 4})
            nodes.remove_node(doomed)
            until(lambda: list(serve.status().urls) == [nodes.head_node.node_id, spare.node_id])
            until(lambda: running("Probe") == 2)
            load.go_on()
        assert list(load.statuses) == [200]
        assert fetch(url=serve.status().urls[spare.node_id]) == (200, "a")
