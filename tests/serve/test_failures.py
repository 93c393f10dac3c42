"""Replicas, proxies and controllers that die or hang."""

import concurrent.futures
import gc
import hashlib
import os
import signal
import socket
import stat
import time
from pathlib import Path

import psutil
import pytest

import skate
from serve.harness import Load, actor_names, deployment_status, fetch, metric, pid_of, running
from skate import serve
from skate.exceptions import ActorDiedError
from skate.serve.exceptions import DeploymentUnavailableError
from support import is_gone, until

WATCHFUL = {"health_check_period_s": 0.1, "health_check_timeout_s": 1}


@serve.deployment
class Worker:
    def __init__(self, notes):
        self.notes = notes
        if notes["unable"]:
            raise OSError("no disk")
        notes.add("born")

    async def __call__(self, request):
        name = request if isinstance(request, str) else request.url.query
        if name:
            self.notes.add("began", name)
        if name == "block" and len(self.notes["born"]) == 1:
            self.notes.wait("unblock")
        elif name == "wait":
            await self.notes.arrival("go")
        elif name == "work":
            time.sleep(0.1)
        return os.getpid()

    async def compute(self, seconds):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            hashlib.sha256(bytes(2**16))
        return os.getpid()

    async def stick_on_loop(self):
        time.sleep(1000)

    def stick(self):
        self.notes.add("began", "stick")
        time.sleep(1000)

    def check_health(self):
        assert str(os.getpid()) not in self.notes["sick"], "the database is away"


def born(notes, number=1):
    return int(notes.wait("born", number)[number - 1])


@pytest.mark.parametrize("retries", [0, 1])
def test_when_a_replica_dies_only_what_it_had_begun_fails(url, notes, later, retries):
    handle = serve.run(Worker.options(max_request_retries=retries).bind(notes))
    assert handle.remote("").result() == born(notes)
    waiting = handle.remote("wait")
    notes.wait("began")
    blocking = later(fetch, "/?block")
    notes.wait("began", 2)
    calls, replies = [handle.remote(f"call{n}") for n in range(7)], [later(fetch, f"/?get{n}") for n in range(7)]
    until(lambda: metric("skate_serve_queued_requests") == 3)
    os.kill(born(notes), signal.SIGKILL)
    notes.add("go")
    assert skate.get(calls) == [born(notes, 2)] * 7
    assert [reply.result() for reply in replies] == [(200, str(born(notes, 2)))] * 7
    if retries:
        assert (waiting.result(), blocking.result()[0]) == (born(notes, 2), 200)
    else:
        assert blocking.result() == (500, "Internal Server Error")
        with pytest.raises(ActorDiedError, match="lost the replica"):
            waiting.result()
    assert len(notes["began"]) == 16 + 2 * retries


def test_kills_under_load_fail_nothing_that_may_be_repeated(url, notes):
    serve.run(Worker.options(num_replicas=2, max_request_retries=3).bind(notes))
    with Load(clients=8) as load:
        for number in range(1, 4):
            until(lambda: running("Worker") == 2)
            os.kill(born(notes, number), signal.SIGKILL)
            until(lambda number=number: str(born(notes, number + 2)) in load.go_on())
    assert list(load.statuses) == [200]


@pytest.mark.parametrize("how", ["blocked loop", "stopped process"])
def test_a_stuck_replica_is_replaced_and_still_finishes_what_a_client_waits_for(url, notes, later, how):
    serve.run(Worker.options(**WATCHFUL).bind(notes))
    begun = later(fetch, "/?block" if how == "blocked loop" else "/?wait")
    notes.wait("began")
    if how == "stopped process":
        os.kill(born(notes), signal.SIGSTOP)
    assert fetch("/?behind") == (200, str(born(notes, 2)))
    assert not concurrent.futures.wait([begun], timeout=3.5).done  # longer than one that nobody waits for is kept
    os.kill(born(notes), signal.SIGCONT)
    notes.add("unblock" if how == "blocked loop" else "go")
    assert begun.result() == (200, str(born(notes)))
    until(lambda: is_gone(born(notes)))
    assert notes["began"][1:] == ["behind"]


@pytest.mark.parametrize("limit_s", [None, 0], ids=["client leaves", "stated limit"])
def test_a_stuck_replica_is_not_kept_for_ever(url, notes, limit_s):
    handle = serve.run(Worker.options(graceful_shutdown_timeout_s=limit_s, **WATCHFUL).bind(notes))
    blocked = handle.stick_on_loop.remote()
    born(notes, 2)
    if limit_s is None:
        blocked.cancel()
    until(lambda: is_gone(born(notes)))


def test_a_replica_whose_threads_are_all_stuck_for_nobody_is_replaced(url, notes):
    handle = serve.run(Worker.options(max_ongoing_requests=1, **WATCHFUL).bind(notes))
    stuck = handle.stick.remote()
    notes.wait("began")
    stuck.cancel()
    assert handle.remote("").result() == born(notes, 2)


def test_a_busy_replica_is_left_alone(url, notes):
    handle = serve.run(Worker.options(max_ongoing_requests=50, **WATCHFUL).bind(notes))
    held = [handle.stick.remote() for _ in range(5)]
    assert set(skate.get([handle.remote("work") for _ in range(30)])) == {born(notes)}
    assert len(notes["born"]) == 1
    os.kill(born(notes), signal.SIGKILL)
    with pytest.raises(ActorDiedError):
        skate.get(held)


def test_a_computation_that_blocks_the_loop_gets_longer_but_not_for_ever(url, notes):
    handle = serve.run(Worker.options(health_check_timeout_s=1).bind(notes))
    assert handle.compute.remote(3).result() == born(notes)
    assert len(notes["born"]) == 1
    endless = handle.compute.remote(1000)
    assert handle.remote("").result() == born(notes, 2)
    os.kill(born(notes), signal.SIGKILL)
    with pytest.raises(ActorDiedError):
        endless.result()


def test_a_replica_that_fails_its_health_check_drains_and_is_replaced(url, notes):
    handle = serve.run(Worker.options(**WATCHFUL).bind(notes))
    held = handle.remote("wait")
    notes.wait("began")
    notes.add("sick", born(notes))
    until(lambda: handle.remote("").result() == born(notes, 2))
    notes.add("go")
    assert held.result() == born(notes)


def test_sigterm_drains_a_replica(url, notes):
    handle = serve.run(Worker.options(num_replicas=2).bind(notes))
    with Load() as load:
        held = [handle.remote("wait") for _ in range(2)]
        notes.wait("began", 2)
        os.kill(born(notes), signal.SIGTERM)
        until(lambda: str(born(notes)) not in load.go_on())
        notes.add("go")
        assert set(skate.get(held)) <= {born(notes), born(notes, 2)}
        until(lambda: str(born(notes, 3)) in load.go_on())
    assert list(load.statuses) == [200]


def test_a_deployment_that_cannot_restart_says_so_and_recovers(url, notes):
    handle = serve.run(Worker.bind(notes))
    notes.add("unable")
    os.kill(born(notes), signal.SIGKILL)
    until(lambda: is_gone(born(notes)))
    assert fetch()[0] == 503
    with pytest.raises(DeploymentUnavailableError, match="OSError: no disk"):
        handle.remote("").result()
    assert serve.status().applications["default"].status == "UNHEALTHY"
    assert "no disk" in deployment_status("Worker").message
    notes.clear("unable")
    until(lambda: fetch()[0] == 200)
    assert serve.status().applications["default"].status == "RUNNING"


def test_a_killed_proxy_comes_back_on_its_port(url, notes, later):
    serve.run(Worker.bind(notes))
    cut = later(fetch, "/?wait")
    notes.wait("began")
    with Load(url=url) as load:
        os.kill(pid_of("proxy"), signal.SIGKILL)
        assert isinstance(cut.exception(), OSError)
        until(lambda: load.go_on() == {str(born(notes))})
    assert 404 not in load.statuses
    assert serve.get_url() == url
    until(lambda: metric("skate_serve_ongoing_requests") == 0)


def test_sigterm_drains_a_proxy(url, notes, later):
    serve.run(Worker.options(max_ongoing_requests=1).bind(notes))
    replies = [later(fetch, "/?wait") for _ in range(2)]
    until(lambda: metric("skate_serve_queued_requests") == 1)
    proxy = psutil.Process(pid_of("proxy"))
    proxy.terminate()
    until(lambda: all(one.status != psutil.CONN_LISTEN for one in proxy.net_connections()))
    notes.add("go")
    assert [reply.result()[0] for reply in replies] == [200, 200]
    with Load(url=url) as load:
        until(lambda: load.go_on() == {str(born(notes))})


@serve.deployment
class Relay:
    def __init__(self, worker):
        self.worker = worker

    async def __call__(self):
        return await self.worker.remote("")


@pytest.mark.parametrize("how", ["crash", "kill for good"])
def test_traffic_flows_without_the_controller_and_it_comes_back_with_its_state(url, notes, how):
    handle = serve.run(Relay.bind(Worker.options(num_replicas=2).bind(notes)))
    before, controller = serve.status(), pid_of("controller")
    os.kill(controller, signal.SIGSTOP)
    with Load(url=url) as load:
        assert handle.remote().result() in (born(notes), born(notes, 2))
        if how == "crash":
            os.kill(controller, signal.SIGKILL)
        else:
            skate.kill(skate.get_actor("controller", "serve"))
            until(lambda: is_gone(controller) and "controller" in actor_names())
        until(lambda: serve.status() == before)
        assert load.go_on() == set(notes["born"])
    assert list(load.statuses) == [200]
    os.kill(pid_of("launcher"), signal.SIGKILL)
    os.kill(born(notes), signal.SIGKILL)
    born(notes, 3)
    until(lambda: handle.remote().result() == born(notes, 3))


def test_an_update_survives_its_controller(url, notes, later):
    @serve.deployment
    class Slow:
        async def __init__(self):
            notes.add("loading")
            await notes.arrival("go")

        def __call__(self, request):
            return "new"

    serve.run(Worker.bind(notes))
    with Load() as load:
        update = later(serve.run, Slow.bind())
        notes.wait("loading")
        proxy = psutil.Process(pid_of("proxy"))
        proxy.suspend()  # so that it is the last to hear of anything
        os.kill(pid_of("controller"), signal.SIGKILL)
        notes.add("go")
        until(lambda: serve.status().applications["default"].status == "RUNNING")
        returned_early = concurrent.futures.wait([update], timeout=0.2).done
        proxy.resume()
        assert not returned_early
        update.result()
        assert load.go_on() == {"new"}
    assert list(load.statuses) == [200]
    assert len(notes["loading"]) == 1
    until(lambda: is_gone(born(notes)))


def folder_of(replica):
    (folder,) = {Path(one.path).parent for one in replica.memory_maps() if one.path.endswith("/load")}
    return folder


def test_a_replica_that_collects_garbage_before_its_first_caller_still_listens(url, notes):
    @serve.deployment(health_check_period_s=0.01)
    class Tidy:
        def __init__(self):
            notes.add("born")

        def check_health(self):
            gc.collect()
            notes.add("collected")

    serve.run(Tidy.bind(), route_prefix=None)
    notes.wait("collected", 3)
    with socket.socket(socket.AF_UNIX) as caller:
        assert caller.connect_ex(str(folder_of(psutil.Process(born(notes))) / "socket")) == 0


def test_only_the_proxy_has_a_port_and_sockets_are_the_owners_alone(url, notes):
    serve.run(Worker.bind(notes))
    replica = psutil.Process(born(notes))
    assert replica.net_connections("inet") == []
    listening = [one for one in psutil.Process(pid_of("proxy")).net_connections() if one.status == psutil.CONN_LISTEN]
    assert [one.laddr.ip for one in listening] == ["127.0.0.1"]
    folder = folder_of(replica)
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert (folder / "socket").is_socket()
    serve.delete("default")
    assert not folder.exists()
