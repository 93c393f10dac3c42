"""Each kind of wait, followed to its root."""

import re
import signal

import pytest

import skate
from skate.cluster_utils import Cluster
from skate.util import placement_group
from skate.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from support import until


@skate.remote
def pause():
    signal.pause()


@skate.remote
def add(*numbers):
    return sum(numbers)


@skate.remote
class Peer:
    def __init__(self, *inputs):
        pass

    def ping(self, *inputs):
        return 1

    def pause(self):
        signal.pause()

    def call(self, other, timeout=None):
        return skate.get(other.call.remote(skate.get_runtime_context().current_actor, timeout), timeout=timeout)

    def add(self):
        return skate.get(add.remote())


def says(subject, pattern):
    pattern = (
        pattern.replace("()", r"\(\)").replace("{", r"\{").replace("RUNS", r"has been running for [^(]+ \(pid [^)]+\)")
    )
    try:
        until(lambda: re.fullmatch(pattern, skate.explain(subject)), 10)
    except AssertionError:
        pytest.fail(f"It says: {skate.explain(subject)}")


def test_an_argument(anywhere):
    ref = add.remote(done := add.remote(), add.remote(pause.remote()))
    inner = "add(), which is waiting for its argument, the result of pause(), which RUNS."
    says(ref, f"add() is waiting for its ref argument 2, the result of {inner}")
    says(done, r"The object \w+ is ready.")
    says(add.remote(None), r"The object \w+ is an error: TypeError.*")
    says("00" * 16, "0+ is not known.*")


def test_a_long_chain_is_followed_to_its_end_and_told_briefly(cluster):
    ref = pause.remote()
    for _ in range(500):
        ref = add.remote(ref)
    says(ref, "add().*a chain of 494 more that leads to .*pause(), which RUNS.")


def test_a_resource_and_its_holders(anywhere):
    holder = Peer.options(num_cpus=1).remote()
    skate.get(holder.ping.remote())
    says(pause.remote(), "pause() RUNS.")
    held = (
        "needs {CPU: 1}, which is held by the actor Peer {CPU: 1}, pause() {CPU: 1}. One holder is pause(), which RUNS."
    )
    says(add.remote(), f"add() {held}")
    starting = Peer.options(num_cpus=1).remote()
    says(starting.ping.remote(), f"Peer.ping() is waiting for the start of the actor Peer, which {held}")


def test_a_busy_actor_and_the_order_of_calls(anywhere):
    busy, idle = Peer.remote(), Peer.remote()
    first = busy.pause.remote()
    says(busy.ping.remote(), "Peer.ping() is queued at the actor Peer, which is busy with Peer.pause(), which RUNS.")
    says(busy, "The actor Peer is busy with Peer.pause(), which RUNS.")
    says(idle, "The actor Peer is alive and idle.")
    idle.ping.remote(first)
    says(
        idle.ping.remote(),
        "Peer.ping() must keep its caller's order, behind Peer.ping(), which is waiting for its .*RUNS.",
    )


def test_a_placement_group(anywhere):
    skate.get(placement_group([{"CPU": 2}], name="first").ready())
    second = placement_group([{"CPU": 1}], name="second")
    ref = add.options(scheduling_strategy=PlacementGroupSchedulingStrategy(second)).remote()
    needs = r"needs {CPU: 1} at once \(PACK\), and the nodes have .*{CPU: 0} free."
    needs += " Resources are held by the placement group first."
    says(ref, f"add() is waiting for the placement group second, which {needs}")
    says(add.remote(), "add() needs {CPU: 1}, which is held by the placement group first.")


@pytest.mark.parametrize("timeout", [None, 600])
def test_two_actors_that_wait_on_each_other(anywhere, timeout):
    ref = Peer.remote().call.remote(Peer.remote(), timeout)
    waits = "RUNS and is waiting for Peer.call(), which"
    circle = f"Peer.call() {waits} {waits} is queued at the actor Peer, which is busy with Peer.call() again."
    says(ref, f"Deadlock: {circle}" if timeout is None else circle)
    assert skate.explain().count("again") == 1


def test_an_actor_that_waits_for_a_task_that_needs_its_cpus(cluster):
    says(
        Peer.options(num_cpus=2).remote().add.remote(),
        "Deadlock: Peer.add() .*held by the actor Peer {CPU: 2}.* again.",
    )


def test_an_await_and_a_generator(cluster):
    @skate.remote
    class Waiter:
        async def items(self):
            yield await pause.remote()

    says(Waiter.remote().items.remote(), "Waiter.items() RUNS and is waiting for pause(), which RUNS.")


def test_what_no_node_has():
    with Cluster(initialize_head=True, head_node_args={"num_cpus": 1}) as nodes, skate.init(nodes.address):
        assert skate.explain() == "Nothing is waiting."
        says(
            add.options(num_gpus=1).remote(),
            "add() needs {CPU: 1, GPU: 1}, which no node has. It will wait until one joins.",
        )
        says(Peer.options(num_cpus=9).remote(), "The start of the actor Peer needs {CPU: 9}, which no node has.*")
