"""Changing an application while requests flow."""

import asyncio
import os
import re
import time
from pathlib import Path

import pytest

import skate
from serve.harness import Load, actor_names, deployment_status, fetch, running, shorten_grace
from skate import serve
from skate.serve.exceptions import RayServeException
from support import is_gone, until


@serve.deployment(num_replicas=2, max_ongoing_requests=2)
class Versioned:
    def __init__(self, label, notes):
        self.label, self.notes = label, notes
        notes.add("life", f"+{label}")
        if label == "broken":
            raise ValueError("the weights are missing")
        if label == "slow":
            notes.wait("load")

    async def __call__(self, request):
        await asyncio.sleep(0.002)
        return self.label

    async def hold(self):
        self.notes.add("held")
        await self.notes.arrival("release")
        return self.label

    def __del__(self):
        self.notes.add("life", f"-{self.label}")


@serve.deployment
class Front:
    def __init__(self, label, back):
        self.label, self.back = label, back

    async def __call__(self, request):
        await asyncio.sleep(0.01)
        return f"{self.label} {await self.back.remote(None)}"


WHOLE_CPU = {"ray_actor_options": {"num_cpus": 1}}


def test_with_room_new_replicas_are_ready_before_old_ones_leave(url, notes, later):
    handle = serve.run(Versioned.bind("old", notes))
    with Load(clients=8) as load:
        update = later(serve.run, Versioned.bind("slow", notes))
        notes.wait("life", 4)
        assert load.go_on() == {"old"}
        assert serve.status().applications["default"].status == "DEPLOYING"
        notes.add("load")
        update.result()
        assert handle.remote(None).result() == fetch()[1] == "slow"
        assert notes.wait("life", 6) == ["+old", "+old", "+slow", "+slow", "-old", "-old"]
        assert load.go_on() == {"slow"}
    assert list(load.statuses) == [200]


def test_without_room_replicas_are_replaced_one_at_a_time(url, notes):
    serve.run(Versioned.options(**WHOLE_CPU).bind("old", notes))
    with Load() as load:
        serve.run(Versioned.options(**WHOLE_CPU).bind("new", notes))
        assert load.go_on() == {"new"}
    assert list(load.statuses) == [200]
    assert notes["life"][2:] == ["-old", "+new", "-old", "+new"]


def test_requests_queue_while_the_only_replica_is_replaced(url, notes):
    only = Versioned.options(num_replicas=1, ray_actor_options={"num_cpus": 2})
    serve.run(only.bind("old", notes))
    with Load() as load:
        serve.run(only.bind("new", notes))
        assert load.go_on() == {"new"}
    assert list(load.statuses) == [200]


@pytest.mark.parametrize("options", [{}, WHOLE_CPU], ids=["room", "no room"])
def test_after_a_broken_update_the_old_version_is_serving(url, notes, options):
    serve.run(Front.bind("old", Versioned.options(**options).bind("old", notes)))
    with Load() as load:
        with pytest.raises(RuntimeError, match=r'(?s)in __init__.*raise ValueError\("the.*ValueError: the weights'):
            serve.run(Front.bind("new", Versioned.options(**options).bind("broken", notes)))
        load.go_on()
        status = serve.status().applications["default"]
        assert status.status == "DEPLOY_FAILED"
        assert "the weights are missing" in status.message
        until(lambda: deployment_status("Versioned").replica_states == {"RUNNING": 2})
    assert set(load.replies) == {(200, "old old")}
    until(lambda: sum(name.startswith("launcher") for name in actor_names()) == 1)


def test_deployments_call_only_their_own_release_even_when_renamed(url, notes):
    serve.run(Front.bind("0", Versioned.bind("0", notes)))
    with Load(clients=12) as load:
        for label, suffix in (("1", ""), ("2", "2")):
            back = Versioned.options(name=f"Versioned{suffix}").bind(label, notes)
            serve.run(Front.options(name=f"Front{suffix}").bind(label, back))
            load.go_on()
    assert set(load.replies) == {(200, "0 0"), (200, "1 1"), (200, "2 2")}


def test_an_old_replica_finishes_its_request_or_runs_out_of_time(url, notes):
    held = serve.run(Versioned.bind("old", notes)).hold.remote()
    notes.wait("held")
    hasty = serve.run(Versioned.options(graceful_shutdown_timeout_s=0.1).bind("new", notes))
    notes.wait("life", 5)
    cut = hasty.hold.remote()
    notes.wait("held", 2)
    serve.delete("default", _blocking=False)
    with pytest.raises(skate.exceptions.ActorDiedError):
        cut.result()
    assert serve.status().applications["default"].status == "DELETING"
    notes.add("release")
    assert held.result() == "old"


@serve.deployment(user_config={"threshold": 1})
class Tuned:
    def reconfigure(self, config):
        self.threshold = config["threshold"]
        assert self.threshold > 0, "too low"

    def __call__(self, request=None):
        return [self.threshold, os.getpid()]


def test_with_a_version_user_config_and_size_change_without_a_restart(url):
    tuned = Tuned.options(version="1")
    handle = serve.run(tuned.bind())
    _, pid = handle.remote().result()
    serve.run(tuned.options(user_config={"threshold": 2}).bind())
    assert handle.remote().result() == [2, pid]
    with pytest.raises(RuntimeError, match="AssertionError: too low"):
        serve.run(tuned.options(user_config={"threshold": 0}).bind())
    until(lambda: handle.remote().result() == [2, pid])
    serve.run(tuned.options(user_config={"threshold": 3}, num_replicas=2).bind())
    until(lambda: len({handle.remote().result()[1] for _ in range(4)} - {pid}) == 1)
    assert {handle.remote().result()[0] for _ in range(4)} == {3}
    assert not is_gone(pid)


def test_the_same_application_again_restarts_unless_it_has_a_version(url, capsys):
    def pid(deployment):
        return serve.run(deployment.bind()).remote().result()[1]

    assert pid(Tuned) != pid(Tuned) != pid(Tuned.options(user_config={"threshold": 2}))
    assert pid(Tuned.options(version="1")) == pid(Tuned.options(version="1")) != pid(Tuned.options(version="2"))
    said = re.findall(r"Updated the application 'default': (\w+) the replicas of Tuned", capsys.readouterr().err)
    assert said == ["replaced"] * 3 + ["kept", "replaced"]


def test_running_again_ships_the_folder_as_it_is(url, tmp_path):
    reader = serve.deployment(lambda: Path("weights").read_text(), name="reader")
    reader = reader.options(ray_actor_options={"runtime_env": {"working_dir": str(tmp_path)}})
    for weights in ("old", "new"):
        (tmp_path / "weights").write_text(weights)
        assert serve.run(reader.bind()).remote().result() == weights


@serve.deployment(ray_actor_options={"num_cpus": 2}, user_config="", health_check_period_s=0.02)
class Faulty:
    def __init__(self, fault):
        self.fault, self.checks = fault, 0
        if fault == "hangs":
            time.sleep(1000)

    def reconfigure(self, config):
        if config == "hang":
            time.sleep(1000)

    def check_health(self):
        self.checks += 1
        assert self.fault != "sickens" or self.checks < 5, "the database is lost"

    def __call__(self, request):
        return self.fault or "old"


@pytest.mark.parametrize(
    ("fault", "options", "step"),
    [
        ("hangs", {}, "finish starting"),
        (None, {"user_config": "hang"}, "finish starting"),
        (None, {"user_config": "hang", "version": "1"}, "finish reconfigure"),
    ],
)
def test_a_release_that_hangs_is_given_up_and_the_old_one_comes_back(url, fault, options, step):
    serve.run(Faulty.options(version="1").bind(None))
    with pytest.raises(RayServeException, match=f"did not ({step}|get a process).* within 2 s"):
        serve.run(Faulty.options(startup_timeout_s=2, **options).bind(fault))
    assert fetch() == (200, "old")
    until(lambda: deployment_status("Faulty").replica_states == {"RUNNING": 1})


def test_a_release_that_keeps_turning_unhealthy_is_rolled_back(url):
    serve.run(Faulty.bind(None))
    serve.run(Faulty.bind("sickens"))
    until(lambda: fetch() == (200, "old"))
    status = serve.status().applications["default"]
    assert status.status == "DEPLOY_FAILED"
    assert re.search("(?s)rolled back.*the database is lost", status.message)


@serve.deployment(ray_actor_options={"num_cpus": 2})
class Patient:
    def __init__(self, notes):
        self.notes = notes
        shorten_grace(long_s=0.2)

    async def hold(self):
        self.notes.add("held")
        await self.notes.arrival("release")
        return "finished"

    async def endless(self):
        while True:
            yield await asyncio.sleep(0.01)


def test_without_room_an_update_waits_for_a_request_but_not_for_an_endless_stream(url, notes, later):
    handle = serve.run(Patient.bind(notes))
    held, stream = handle.hold.remote(), handle.options(stream=True).endless.remote()
    next(stream)
    notes.wait("held")
    update = later(serve.run, Patient.bind(notes))
    until(lambda: "leaving replicas" in deployment_status("Patient").message)
    with pytest.raises(TimeoutError):
        held.result(timeout_s=1)
    notes.add("release")
    assert held.result() == "finished"
    update.result()
    with pytest.raises(skate.exceptions.ActorDiedError):
        list(stream)


def test_a_later_run_overtakes_one_that_is_stuck(url, notes, later):
    stuck = later(serve.run, Versioned.bind("slow", notes))
    notes.wait("life")
    assert serve.run(Versioned.bind("new", notes)).remote(None).result() == "new"
    with pytest.raises(RuntimeError, match="deployed again"):
        stuck.result()


def test_deleting_leaves_no_actor_and_fails_later_calls(url, notes):
    handle = serve.run(Front.bind("a", Versioned.bind("b", notes)))
    serve.delete("default")
    assert fetch()[0] == 404
    with pytest.raises(RayServeException, match="does not exist"):
        handle.remote(None).result()
    until(lambda: [name.split("/")[0] for name in actor_names()] == ["controller", "proxy"])
    serve.run(Front.bind("c", Versioned.bind("d", notes)))
    assert handle.remote(None).result() == "c d"


def test_what_can_never_fit_is_refused_at_once(url, notes):
    with pytest.raises(RayServeException, match="ask for 3 CPU together, and this cluster has 2"):
        serve.run(Versioned.options(num_replicas=3, **WHOLE_CPU).bind("a", notes))
    until(lambda: len(actor_names()) == 2)


SCALING = {"target_ongoing_requests": 1, "upscale_delay_s": 0, "downscale_delay_s": 0.2, "look_back_period_s": 0.2}


def test_replicas_follow_the_load_down_to_zero_and_back(url, notes):
    config = {"min_replicas": 0, "max_replicas": 3, "metrics_interval_s": 0.05, **SCALING}
    handle = serve.run(Versioned.options(num_replicas="auto", autoscaling_config=config).bind("a", notes))
    assert running("Versioned") == 0
    held = [handle.hold.remote() for _ in range(6)]
    notes.wait("held", 6)
    assert running("Versioned") == 3
    notes.add("release")
    assert skate.get(held) == ["a"] * 6
    until(lambda: deployment_status("Versioned").replica_states == {})
    assert fetch() == (200, "a")


def test_scaling_fails_no_request(url, notes):
    config = {"min_replicas": 1, "max_replicas": 3, "initial_replicas": 3, **SCALING, "target_ongoing_requests": 50}
    serve.run(Versioned.options(autoscaling_config=config).bind("a", notes))
    with Load() as load:
        until(lambda: time.sleep(0.05) or deployment_status("Versioned").replica_states == {"RUNNING": 1})
        load.go_on()
    assert list(load.statuses) == [200]
