import os
import signal
import time

import numpy as np
import pytest

import skate
from clusters import Log, array, here, on, run, store_used, wait_for, where
from skate.exceptions import ActorDiedError, ActorUnavailableError, NodeDiedError, ObjectLostError, OwnerDiedError
from support import is_gone, until


def alive():
    return {node["NodeID"] for node in skate.nodes() if node["Alive"]}


def stuck_on(node, folder):
    """It says that it has begun, and goes on only if it is on some other node."""
    node_id = node.node_id
    return lambda: (folder / str(os.getpid())).touch() or (time.sleep(100) if here() == node_id else here())


def ready_at(node, task, *args):
    ref = task.options(**on(node, soft=True)).remote(*args)
    skate.wait([ref], fetch_local=False)
    return ref


def test_killed_and_frozen_nodes_are_declared_dead_and_a_busy_one_is_not(nodes, tmp_path):
    busy = nodes.add_node()
    spinning = run.options(**on(busy)).remote(lambda: sum(range(10**12)))  # it never lets go of the GIL
    tasks = [run.options(**on(node, soft=True)).remote(stuck_on(node, tmp_path)) for node in (nodes.a, nodes.b)]
    workers = until(lambda: len(pids := os.listdir(tmp_path)) == 2 and pids)
    os.kill(nodes.b.pid, signal.SIGSTOP)
    nodes.remove_node(nodes.a, allow_graceful=False)
    assert set(skate.get(tasks)) == {nodes.head_node.node_id}
    assert alive() == {nodes.head_node.node_id, busy.node_id}
    assert not skate.wait([spinning], timeout=0)[0]

    os.kill(nodes.b.pid, signal.SIGCONT)
    assert nodes.b._process.wait(20) == 1
    until(lambda: all(is_gone(int(pid)) for pid in workers))
    assert nodes.b.node_id not in alive()


def test_a_short_freeze_loses_and_repeats_nothing(nodes):
    log = Log.options(**on(nodes.a)).remote()
    skate.get(log.read.remote())
    os.kill(nodes.a.pid, signal.SIGSTOP)
    calls = [log.add.remote(number) for number in range(1000)]
    assert not skate.wait(calls, timeout=3)[0]
    os.kill(nodes.a.pid, signal.SIGCONT)
    assert skate.get(log.read.remote()) == list(range(1000))


def test_a_task_without_retries_names_the_node_that_it_was_lost_with(nodes, tmp_path):
    task = run.options(max_retries=0, **on(nodes.a)).remote(stuck_on(nodes.a, tmp_path))
    until(lambda: os.listdir(tmp_path))
    nodes.remove_node(nodes.a)
    with pytest.raises(NodeDiedError, match=nodes.a.node_id):
        skate.get(task)


def test_an_actor_restarts_elsewhere_or_says_why_it_died(nodes, tmp_path):
    lasting = Log.options(max_restarts=1, **on(nodes.a, soft=True)).remote(np.ones(100_000))
    mortal = Log.options(**on(nodes.a)).remote()
    skate.get(mortal.read.remote())
    interrupted = lasting.run.remote(stuck_on(nodes.a, tmp_path))
    retried = [lasting.add.options(max_task_retries=1).remote(number) for number in range(50)]
    until(lambda: os.listdir(tmp_path))
    nodes.remove_node(nodes.a)
    with pytest.raises(ActorUnavailableError) as caught:
        skate.get(interrupted)
    assert caught.value.may_have_started
    skate.get(retried)
    state, *added = skate.get(lasting.read.remote())
    assert (state.sum(), added) == (100_000, list(range(50)))
    with pytest.raises(ActorDiedError, match=nodes.a.node_id):
        skate.get(mortal.read.remote())


def test_an_interrupted_call_fails_without_waiting_for_its_actor_to_find_a_node(nodes, tmp_path):
    actor = Log.options(max_restarts=1, resources={"a": 1}).remote()
    interrupted = actor.run.remote(stuck_on(nodes.a, tmp_path))
    retried = actor.run.options(max_task_retries=1).remote(here)
    until(lambda: os.listdir(tmp_path))
    nodes.remove_node(nodes.a)
    with pytest.raises(ActorUnavailableError):
        skate.get(interrupted)
    assert nodes.add_node(resources={"a": 1}).node_id == skate.get(retried)


def test_lost_objects_are_made_again_from_inputs_that_were_dropped_long_ago(nodes):
    last = ready_at(nodes.a, array, 1, skate.put(1))
    for _ in range(30):
        last = ready_at(nodes.a, array, 1, last)
    reader = Log.options(**on(nodes.b)).remote()
    skate.get(reader.add.remote([last]))
    nodes.remove_node(nodes.a)
    assert skate.get(reader.run.remote(lambda refs: skate.get(refs[0])[0], [last])) == 32
    assert skate.get(last)[0] == 32
    del last, reader
    until(lambda: store_used() == 0)


def test_one_death_costs_a_shared_input_one_retry(nodes):
    shared = ready_at(nodes.a, array.options(max_retries=1), 1)
    parts = [ready_at(nodes.a, array, number, shared) for number in range(5)]
    del shared
    nodes.remove_node(nodes.a)
    assert [skate.get(part)[0] for part in parts] == [1, 2, 3, 4, 5]


def test_refs_inside_arguments_are_made_again_too(nodes):
    parts = [ready_at(nodes.a, array, 1), ready_at(nodes.a, array, 2), skate.put(3)]
    merged = ready_at(nodes.a, run, lambda refs: sum(skate.get(refs)), parts)
    del parts
    until(lambda: store_used() < 4_000_000)
    nodes.remove_node(nodes.a)
    assert skate.get(merged)[0] == 6


def test_a_result_whose_task_used_an_actor_that_has_been_dropped_is_lost(nodes):
    helper = Log.options(**on(nodes.b)).remote()
    pid = skate.get(helper.run.remote(os.getpid))
    result = ready_at(nodes.a, run, lambda actor: np.ones(400_000) + len(skate.get(actor.read.remote())), helper)
    del helper
    until(lambda: is_gone(pid))
    nodes.remove_node(nodes.a)
    with pytest.raises(ObjectLostError, match="cannot be made again"):
        skate.get(result)


def test_a_retried_task_waits_for_an_input_that_is_being_made_again(nodes, tmp_path):
    def make():
        if here() != first:
            (tmp_path / "again").touch()
            wait_for(tmp_path / "open")
        return np.ones(400_000)

    def use(value):
        if here() == second:
            (tmp_path / "begun").touch()
            time.sleep(100)
        return value.sum()

    first, second = nodes.a.node_id, nodes.b.node_id
    value = ready_at(nodes.a, run.options(num_cpus=0), make)
    total = run.options(**on(nodes.b, soft=True)).remote(use, value)
    until((tmp_path / "begun").exists)
    nodes.remove_node(nodes.a)
    nodes.wait_for_nodes()
    skate.wait([value], timeout=0)
    until((tmp_path / "again").exists)
    nodes.remove_node(nodes.b)
    nodes.wait_for_nodes()
    (tmp_path / "open").touch()
    assert skate.get(total) == 400_000


def test_work_that_only_waited_on_a_stopped_node_needs_no_retry(nodes, tmp_path):
    actor = Log.options(max_restarts=1, **on(nodes.a, soft=True)).remote()
    skate.get(actor.read.remote())
    once = run.options(max_retries=0, **on(nodes.a, soft=True))
    begun = once.remote(stuck_on(nodes.a, tmp_path))
    until(lambda: os.listdir(tmp_path))
    late = run.options(**on(nodes.b)).remote(wait_for, tmp_path / "open")
    queued, call = [once.remote(here) for _ in range(20)], actor.add.remote(late)
    skate.get(where.options(num_cpus=0, **on(nodes.a)).remote())
    nodes.remove_node(nodes.a)
    (tmp_path / "open").touch()
    assert nodes.a.node_id not in skate.get(queued)
    assert skate.get([call, actor.read.remote()]) == [None, [None]]
    with pytest.raises(NodeDiedError):
        skate.get(begun)


def test_an_object_that_cannot_be_made_again_raises_and_one_with_a_copy_survives(nodes):
    actor = Log.options(**on(nodes.a)).remote()
    of_actor, copied = actor.run.remote(np.ones, 100_000), actor.run.remote(np.ones, 100_000)
    without_retries = ready_at(nodes.a, array.options(max_retries=0), 1)
    first_of_two = run.options(num_returns=2, **on(nodes.a)).remote(lambda: np.ones((2, 100_000)))[0]
    skate.wait([first_of_two], fetch_local=False)
    skate.get(copied)
    nodes.remove_node(nodes.a)
    for ref in (of_actor, without_retries, first_of_two):
        with pytest.raises(ObjectLostError, match=nodes.a.node_id):
            skate.get(ref)
    assert skate.get(run.options(**on(nodes.b)).remote(np.sum, copied)) == 100_000


def test_what_a_dead_node_owned_raises(nodes, tmp_path):
    def make():
        return run.options(resources={"b": 1}).remote(wait_for, tmp_path / "never"), Log.options(**there).remote()

    there = on(nodes.b)
    maker = Log.options(**on(nodes.a)).remote()
    ref, actor = skate.get(maker.run.remote(make))
    pid = skate.get(actor.run.remote(os.getpid))
    nodes.remove_node(nodes.a)
    with pytest.raises(OwnerDiedError):
        skate.get(ref)
    with pytest.raises(ActorDiedError):
        skate.get(actor.read.remote())
    until(lambda: is_gone(pid))
    assert skate.get(where.options(**there).remote()) == nodes.b.node_id  # the orphaned task has freed its CPU


def test_a_ref_outlives_the_node_that_passed_it_on(nodes):
    keeper = Log.options(**on(nodes.b)).remote()
    skate.get(run.options(**on(nodes.a)).remote(lambda refs: skate.get(keeper.add.remote(refs)), [skate.put("kept")]))
    nodes.remove_node(nodes.a)
    nodes.wait_for_nodes()
    assert skate.get(skate.get(keeper.read.remote())[0]) == ["kept"]


@pytest.mark.parametrize("gracefully", [True, False])
def test_when_the_head_goes_drivers_are_told_and_nodes_fail(nodes, gracefully):
    pid = skate.get(run.options(**on(nodes.a)).remote(os.getpid))
    waiting = run.options(**on(nodes.a)).remote(time.sleep, 100)
    nodes.remove_node(nodes.head_node, allow_graceful=gracefully)
    with pytest.raises(NodeDiedError):
        skate.get(waiting)
    assert [node._process.wait(20) for node in (nodes.a, nodes.b)] == [1, 1]
    until(lambda: is_gone(pid))
