"""The deciding parts of many nodes, with no processes or sockets."""

import itertools
import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from simulate import World
from skate._head.placement import plan
from skate._node.cluster.channels import Channel
from skate._node.cluster.objects import GRACE_S
from skate._node.resources import Pool


@pytest.mark.parametrize(("seed", "task_s"), [(1, 1.0), (2, 0.05), (3, 0.001)])
def test_every_task_finishes_despite_deaths_and_nothing_is_left_over(seed, task_s):
    world = World(nodes=25, cpus=2, seed=seed)
    world.run_tasks(tasks=3000, drivers=3, task_s=task_s, deaths=4)
    assert world.counts["runs"] < 3000 + 4 * 2 * 2 * 20
    for driver in world.drivers:
        driver.node.later(0, driver.node.core.on_driver_gone, driver)
    end = world.now + 2 * GRACE_S
    world.run_until(lambda: world.now > end)
    for core in (node.core for node in world.nodes.values() if node.is_alive):
        assert core.pool.free == core.pool.total
        assert not (core.objects.entries or core.tasks.unfinished or core.definitions or core.guests.lessons)
        assert not (core.dispatcher.backlogs or core.jobs.parts)


def test_work_from_one_node_fills_the_cluster_without_troubling_the_head_for_each_task():
    world = World(nodes=21, cpus=4, seed=0)
    seconds, ideal_s = world.run_tasks(tasks=8000, drivers=1, task_s=0.1, deaths=0)
    assert seconds < 1.15 * ideal_s  # on the simulated clock
    assert world.head.scheduler.decisions < 8000 / 20


@given(st.integers(0, 10**6), st.booleans())
def test_a_channel_delivers_once_and_in_order_over_any_network(seed, is_direct_path_dead):
    rng, wire, now = random.Random(seed), [], 0.0
    ends = [Channel(lambda *frame, to=to: wire.append((to, frame))) for to in (1, 0)]
    sent, received = ([], []), ([], [])
    for step in range(400):
        now += 0.1
        is_stormy = step < 150
        if is_stormy and rng.random() < 0.5:
            sent[side := rng.randrange(2)].append(str(step).encode())
            ends[side].send(sent[side][-1], now)
        arriving, wire[:] = rng.sample(wire, len(wire)), []
        for to, frame in arriving:
            if is_stormy and rng.random() < 0.3:
                wire.append((to, frame))  # late, and perhaps twice
            if not (is_stormy and rng.random() < 0.4) and (frame[-1] or not is_direct_path_dead):
                received[1 - to].extend(ends[to].receive(*frame, now))
        for end in ends:
            end.tick(now)
    assert received == sent
    assert not any(end.unacknowledged for end in ends)
    assert is_direct_path_dead or not any(end.is_relayed for end in ends)


amounts = st.dictionaries(st.sampled_from("xy"), st.integers(1, 3), min_size=1)


@given(
    st.sampled_from(["PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"]),
    st.lists(amounts, min_size=1, max_size=4),
    st.lists(amounts, min_size=1, max_size=4),
)
def test_a_layout_fits_and_a_strict_one_is_found_whenever_there_is_one(strategy, bundles, nodes):
    def is_valid(layout):
        for node, room in enumerate(nodes):
            taken = sum((Counter(bundle) for bundle, at in zip(bundles, layout, strict=True) if at == node), Counter())
            if taken - Counter(room):
                return False
        return len(set(layout)) == {"STRICT_PACK": 1, "STRICT_SPREAD": len(layout)}.get(strategy, len(set(layout)))

    pools = {bytes([node + 1]): Pool(room, {}) for node, room in enumerate(nodes)}
    found = plan(strategy, {index: tuple(bundle.items()) for index, bundle in enumerate(bundles)}, pools, [])
    if found is not None:
        assert is_valid([found[index][0] - 1 for index in range(len(bundles))])
    elif strategy.startswith("STRICT"):
        assert not any(map(is_valid, itertools.product(range(len(nodes)), repeat=len(bundles))))
