"""What happens when the network fails: for a moment, for good, and at the head."""

import socket
import time

import pytest

import skate
from network.work import Log, call, digest, hang_on, living, noise, on, prefer
from support import until

BREAK_S = 3
DECLARED_DEAD_S = 10


def drop_connections(machine):
    """As a firewall does when it forgets them. What was on its way is lost."""
    machine.run("ss", "--kill", "--tcp", "state", "established")
    if machine.peers():
        pytest.skip("this kernel cannot close another process's connections")


@pytest.mark.parametrize(
    ("victim", "fault", "connections"),
    [
        ("left", "cut_off", "kept"),
        ("left", "cut_off", "dropped"),
        ("left", "mute", "dropped"),  # calls arrive and run, and their sender never hears so
        ("head", "cut_off", "dropped"),
    ],
)
def test_a_short_break_loses_and_repeats_nothing(network, three, victim, fault, connections):
    def program():
        skate.init("auto")
        calls, effects = Log.options(**on("left")).remote(), Log.options(**on("head")).remote()
        task = call.options(**on("left"))
        array = task.remote(noise, 1)
        skate.wait([array], fetch_local=False)
        counts, results = [], []
        for batch in (range(300), range(300, 600), range(600, 900)):
            counts += [calls.add.remote(number) for number in batch]
            results += [task.remote(lambda number: [effects.add.remote(number)], number) for number in batch]
            skate.get([counts[0], results[0]])
            if batch.start == 300:
                copied = call.options(**on("head")).remote(digest, array)
            yield "sent"
        assert skate.get(counts) == list(range(1, 901))
        assert sorted(skate.get([added for (added,) in skate.get(results)])) == list(range(1, 901))
        assert skate.get(calls.read.remote()) == sorted(skate.get(effects.read.remote())) == list(range(900))
        assert skate.get(copied) == digest(noise(1))
        yield living()

    steps = three.right.drive(program)
    next(steps)
    with getattr(network, fault)(getattr(three, victim)):
        mended = time.monotonic() + BREAK_S
        next(steps)
        if connections == "dropped":
            drop_connections(getattr(three, victim))
        time.sleep(max(0, mended - time.monotonic()))
    assert list(steps) == ["sent", ["head", "left", "right"]]


def test_a_node_that_is_cut_off_is_declared_dead_and_its_work_moves(network, three):
    def program():
        skate.init("auto")
        log = Log.options(**on("head")).remote()
        actor = Log.options(max_restarts=1, max_task_retries=-1, **prefer("left")).remote()
        assert skate.get(actor.host.remote()) == "left"
        array = call.options(**prefer("left")).remote(lambda: (socket.gethostname(), noise(1)))
        assert skate.get(call.options(**on("left")).remote(lambda made: made[0], array)) == "left"
        task = call.options(**prefer("left")).remote(hang_on, "left", log)
        yield until(lambda: skate.get(log.read.remote()))

        until(lambda: "left" not in living())
        yield living()

        maker, values = skate.get(array)
        assert digest(values) == digest(noise(1))
        yield {maker, skate.get(task), skate.get(actor.host.remote())}
        yield living(), len(skate.get(log.read.remote()))

    steps = three.head.drive(program)
    assert next(steps) == ["left"]
    with network.cut_off(three.left):
        began = time.monotonic()
        assert next(steps) == ["head", "right"]
        assert time.monotonic() - began < DECLARED_DEAD_S
        assert next(steps) <= {"head", "right"}
    assert three.left.node.wait(30) == 1
    until(lambda: not three.left.pythons())
    assert next(steps) == (["head", "right"], 2)

    three.left.start_node(f"--address={three.address}")
    assert "3 alive, 1 dead" in three.head.skate("status")


def test_nodes_that_lose_each_other_carry_on_through_the_head(network, three):
    def program():
        skate.init("auto")
        log = Log.options(**on("right")).remote()
        for seed in (1, 2):
            array = call.options(**on("right")).remote(noise, seed)
            counts = skate.get([log.add.remote(seed) for _ in range(100)])
            assert digest(skate.get(array)) == digest(noise(seed))
            yield counts, living()

    steps = three.left.drive(program)
    next(steps)
    until(lambda: three.right.ip in three.left.peers())
    network.keep_apart(three.left, three.right)
    assert next(steps) == (list(range(101, 201)), ["head", "left", "right"])


def test_a_transfer_that_fills_a_slow_link_is_not_taken_for_a_death(network, three):
    def program():
        skate.init("auto")
        log, array = Log.options(**on("head")).remote(), call.options(**on("head")).remote(noise, 1)
        fetched, calls = array.future(), 0
        while not fetched.done():
            calls = skate.get(log.add.remote(None), timeout=DECLARED_DEAD_S / 2)
        assert digest(fetched.result()) == digest(noise(1))
        yield calls, living()

    network.slow_down(three.left, "16mbit")  # the array takes 13 s, and a node is dead after 8 s of silence
    calls, alive = next(three.left.drive(program))
    assert calls > 5
    assert alive == ["head", "left", "right"]


def test_a_program_that_vanishes_leaves_nothing_held(network, three):
    def program(address):
        skate.init(address)
        log = Log.options(num_cpus=2, **on("left")).remote()
        yield skate.get(log.host.remote())

    laptop = network.add("laptop")
    steps = laptop.drive(program, three.address)
    assert next(steps) == "left"
    until(lambda: " 2/6\n" in three.head.skate("status"))
    with network.cut_off(laptop):
        until(lambda: " 0/6\n" in three.head.skate("status"), timeout=30)


def test_the_heads_death_ends_the_cluster_with_clear_errors(network, three):
    def program(address):
        skate.init(address)
        log = Log.options(num_cpus=0, **on("right")).remote()
        task = call.options(**on("right")).remote(hang_on, "right", log)
        yield until(lambda: skate.get(log.read.remote()))
        try:
            skate.get(task, timeout=30)
        except skate.exceptions.RayError as error:
            yield str(error)

    programs = [machine.drive(program, three.address) for machine in (three.left, network.add("laptop"))]
    assert [next(steps) for steps in programs] == [["right"]] * 2
    three.head.power_off()
    for steps in programs:
        (message,) = steps
        assert "head" in message and three.address in message
    for machine in (three.left, three.right):
        assert machine.node.wait(30) == 1
        until(lambda machine=machine: not machine.pythons())
