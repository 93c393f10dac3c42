"""Nested work needs few processes, and a free CPU is never left idle while a task waits."""

import os

import pytest

import skate
from probes import call, descendants, node_process

CPUS = 2


@skate.remote
def family(generations):
    """Return the processes that this task and all below it ran in."""
    children = [family.remote(generations - 1) for _ in range(2 if generations > 1 else 0)]
    return {os.getpid()}.union(*skate.get(children))


@pytest.mark.parametrize("depth", [2, 3])
def test_500_waiting_parents_need_processes_only_for_cpus_and_depth(cluster, depth):
    node = node_process()
    refs, most = [family.remote(depth) for _ in range(500)], 0
    while skate.wait(refs, num_returns=len(refs), timeout=0.05)[1]:
        most = max(most, len(descendants(node.pid)))
    assert max(most, len(set().union(*skate.get(refs)))) <= 4 * CPUS * depth


@pytest.mark.parametrize("position", [0, 1, 150])
def test_short_tasks_never_wait_behind_a_long_one(cluster, gate, position):
    # The function has only ever been quick, so the scheduler cannot tell which call will be long.
    skate.get([call.remote(int) for _ in range(2000)])
    refs = [call.remote(gate.hold if number == position else int) for number in range(300)]
    long = refs.pop(position)
    assert skate.get(refs, timeout=20) == [0] * 299
    gate.open()
    assert skate.get(long) is None
    assert len(gate.arrivals()) == 1


def test_short_tasks_never_wait_behind_one_that_keeps_the_gil(cluster):
    skate.get([call.remote(sum, range(0)) for _ in range(2000)])
    refs = [call.remote(sum, range(10**15 if number == 20 else 0)) for number in range(300)]
    del refs[20]
    assert skate.get(refs, timeout=20) == [0] * 299


def test_tasks_taken_back_from_a_busy_worker_run_once(cluster, gate, journal):
    skate.get([call.remote(int) for _ in range(2000)])
    long = call.remote(gate.hold)
    refs = [call.remote(journal.write, number) for number in range(300)]
    skate.get(refs, timeout=20)
    gate.open()
    skate.get([long, call.options(num_cpus=CPUS).remote(int)])
    assert sorted(journal.read()) == list(range(300))
