import os
import re
import signal
import sys

import pytest

import skate
from probes import Counter, call, free, held, stays_pending
from skate.actor import exit_actor
from skate.exceptions import ActorAlreadyExistsError, ActorDiedError, RayActorError
from support import is_gone, until

pytestmark = pytest.mark.conformance


def death_seen_by(ref):
    with pytest.raises(ActorDiedError) as caught:
        skate.get(ref, timeout=20)
    return caught.value


def is_named(name, namespace=None):
    try:
        skate.get_actor(name, namespace)
    except ValueError:
        return False
    return True


def test_actor_ends_after_its_last_handle_and_its_queued_calls(cluster, gate):
    counter = Counter.options(num_cpus=1, max_restarts=-1).remote()
    refs = [counter.hold.remote(gate), counter.add.remote(), counter.add.remote()]
    del counter
    (pid,) = gate.arrivals(1)
    assert stays_pending(*refs)
    gate.open()
    assert skate.get(refs) == [0, 1, 2]
    until(lambda: is_gone(pid) and free("CPU") == 2)


def test_handle_inside_an_object_keeps_the_actor(cluster, gate):
    counter = Counter.remote()
    pid = skate.get(counter.pid.remote())
    box = skate.put([counter])
    del counter
    assert stays_pending(held.remote(gate))
    assert skate.get(skate.get(box)[0].pid.remote()) == pid
    del box
    until(lambda: is_gone(pid))


def test_handle_held_by_an_actor_goes_with_that_actor(cluster):
    inner = Counter.remote()
    pid = skate.get(inner.pid.remote())
    outer = Counter.remote(inner)
    del inner
    assert skate.get(outer.__ray_call__.remote(lambda self: skate.get(self.value.pid.remote()))) == pid
    skate.kill(outer)
    until(lambda: is_gone(pid))


def test_actor_made_by_a_task_outlives_the_task(cluster):
    counter = skate.get(call.remote(lambda: Counter.remote(5)))
    assert skate.get(counter.add.remote()) == 6


def test_actor_dies_with_its_creator_unless_detached(cluster):
    creator = Counter.remote()
    owned = skate.get(creator.call.remote(lambda: Counter.options(max_restarts=-1).remote()))
    detached = skate.get(creator.call.remote(lambda: Counter.options(lifetime="detached").remote()))
    owned_pid, detached_pid = skate.get([owned.pid.remote(), detached.pid.remote()])
    skate.kill(creator)
    until(lambda: is_gone(owned_pid))
    assert "Counter" in str(death_seen_by(owned.add.remote()))
    assert skate.get(detached.pid.remote()) == detached_pid


def test_kill_fails_running_queued_and_later_calls(cluster, gate):
    counter = Counter.options(max_restarts=-1, max_task_retries=-1).remote()
    running, queued = counter.hold.remote(gate), counter.add.remote()
    (pid,) = gate.arrivals(1)
    skate.kill(counter)
    assert all("kill" in str(death_seen_by(ref)) for ref in (running, queued, counter.add.remote()))
    until(lambda: is_gone(pid))


@pytest.mark.not_on_ray("may_have_started is always true")
def test_kill_reaches_an_actor_that_has_not_started(cluster, gate):
    counter = Counter.remote(held.remote(gate))
    ref = counter.add.remote()
    skate.kill(counter)
    skate.kill(counter)
    assert death_seen_by(ref).may_have_started is False


def test_kill_may_allow_a_restart(cluster):
    counter = Counter.options(max_restarts=1, max_task_retries=1).remote(10)
    pid, value = skate.get([counter.pid.remote(), counter.add.remote()])
    skate.kill(counter, no_restart=False)
    until(lambda: is_gone(pid))
    assert skate.get(counter.add.remote()) == value == 11


@pytest.mark.not_on_ray("may_have_started is always true")
def test_may_have_started_is_false_only_for_calls_that_never_began(cluster, gate):
    counter = Counter.remote()
    running = counter.hold.remote(gate)
    (pid,) = gate.arrivals(1)
    without_input = counter.add.remote(held.remote(gate))
    os.kill(pid, signal.SIGKILL)
    assert death_seen_by(running).may_have_started is True
    assert death_seen_by(without_input).may_have_started is False
    assert death_seen_by(counter.add.remote()).may_have_started is False
    assert RayActorError("unknown").may_have_started is True


@pytest.mark.parametrize("mode", ["serial", "threaded", "async"])
def test_exit_actor_ends_it_for_good(cluster, journal, mode):
    class Leaver:
        def leave(self):
            try:
                exit_actor()
            finally:
                journal.write(os.getpid())

    class AsyncLeaver(Leaver):
        async def leave(self):
            super().leave()

    options = {"max_restarts": -1, "max_task_retries": -1, "max_concurrency": 1 if mode == "serial" else 2}
    actor = skate.remote(AsyncLeaver if mode == "async" else Leaver, **options).remote()
    assert re.search("exit_actor|INTENDED_USER_EXIT", str(death_seen_by(actor.leave.remote())))
    death_seen_by(actor.leave.remote())
    (pid,) = journal.read()
    until(lambda: is_gone(pid))


def test_terminate_comes_after_the_calls_before_it(cluster):
    counter = Counter.remote()
    before, _, after = counter.add.remote(), counter.__ray_terminate__.remote(), counter.add.remote()
    assert skate.get(before) == 1
    death_seen_by(after)


def test_system_exit_in_a_method_ends_the_actor(cluster):
    counter = Counter.remote()
    assert "Counter" in str(death_seen_by(counter.call.remote(sys.exit, 3)))
    death_seen_by(counter.add.remote())


def test_exit_actor_is_refused_outside_an_actor(cluster):
    with pytest.raises(TypeError, match="inside an actor"):
        exit_actor()
    with pytest.raises(TypeError, match="inside an actor"):
        skate.get(call.remote(exit_actor))


def test_name_finds_the_actor_from_anywhere(cluster):
    counter = Counter.options(name="tally").remote()
    assert skate.get_actor("tally") == counter
    assert skate.get(call.remote(lambda: skate.get(skate.get_actor("tally").add.remote(2)))) == 2
    with pytest.raises(ValueError, match="Did you mean 'tally'"):
        skate.get_actor("taly")


def test_name_is_taken_until_the_actor_dies(cluster):
    first = Counter.options(name="tally").remote(1)
    with pytest.raises(ActorAlreadyExistsError, match="tally"):
        Counter.options(name="tally").remote()
    skate.kill(first)
    assert skate.get(Counter.options(name="tally").remote(5).add.remote()) == 6


def test_name_alone_keeps_only_a_detached_actor(cluster):
    skate.get(Counter.options(name="kept", lifetime="detached").remote().add.remote())
    skate.get(Counter.options(name="dropped").remote().add.remote())
    until(lambda: not is_named("dropped"))
    assert skate.get(skate.get_actor("kept").add.remote()) == 2


def test_racing_get_if_exists_makes_one_actor(cluster):
    shared = Counter.options(name="shared", get_if_exists=True, lifetime="detached")
    counts = skate.get([call.remote(lambda: skate.get(shared.remote().add.remote())) for _ in range(20)])
    assert sorted(counts) == list(range(1, 21))


def test_names_are_per_namespace(start):
    start(namespace="home")
    home, away = Counter.options(name="tally").remote(), Counter.options(name="tally", namespace="away").remote()
    assert skate.get_actor("tally") == skate.get_actor("tally", "home") == home
    assert skate.get(call.remote(skate.get_actor, "tally")) == home
    assert skate.get_actor("tally", namespace="away") == away != home
    assert not is_named("tally", "elsewhere")


def test_default_namespace_is_private_to_each_driver(start):
    start()
    first = skate.get_runtime_context().namespace
    skate.shutdown()
    start()
    assert skate.get_runtime_context().namespace != first
