import collections
import os
import time

import pytest

import skate
from clusters import Log, array, here, meet, on, run, wait_for, where
from skate.exceptions import ActorUnschedulableError, TaskCancelledError, TaskTimeoutError, TaskUnschedulableError
from skate.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from support import until


def test_work_stays_at_home_while_it_fits_and_spills_over_when_it_does_not(nodes, tmp_path):
    assert {skate.get(where.remote()) for _ in range(5)} == {nodes.head_node.node_id}
    assert len(set(skate.get([meet.remote(tmp_path, 3) for _ in range(3)]))) == 3


def test_the_cluster_lists_its_nodes_and_sums_their_resources(nodes):
    assert {node["NodeID"] for node in skate.nodes()} == {node.node_id for node in nodes.list_all_nodes()}
    total = skate.cluster_resources()
    assert (total["CPU"], total["a"], total["node:__internal_head__"]) == (3, 100, 1)
    actor = Log.options(resources={"a": 40}).remote()
    until(lambda: skate.available_resources()["a"] == 60)
    del actor
    until(lambda: skate.available_resources()["a"] == 100)


def test_a_task_goes_to_its_large_input(nodes):
    made = array.options(resources={"b": 1}).remote(1)
    assert skate.get(where.remote(made)) == nodes.b.node_id


def test_tasks_leave_their_input_behind_rather_than_wait_while_others_are_idle(nodes, tmp_path):
    made = array.options(resources={"b": 1}).remote(1)
    refs = [run.remote(lambda _: meet._function(tmp_path, 3), made) for _ in range(3)]
    assert len(set(skate.get(refs))) == 3


def test_a_task_does_not_wait_at_a_busy_node_once_another_is_free(nodes, tmp_path):
    holders = {node: Log.options(num_cpus=1, **on(node)).remote() for node in nodes.list_all_nodes()}
    skate.get([holder.read.remote() for holder in holders.values()])
    waiting = where.remote()
    assert not skate.wait([waiting], timeout=0.5)[0]
    for node in (nodes.a, nodes.b):
        skate.kill(holders[node])
        assert skate.get(waiting) == node.node_id
        holders[node] = Log.options(num_cpus=1, **on(node)).remote()
        skate.get(holders[node].read.remote())
        waiting = where.remote()


def test_spread_uses_every_node_in_turn(nodes):
    spread = where.options(scheduling_strategy="SPREAD", num_cpus=0)
    assert set(collections.Counter(skate.get([spread.remote() for _ in range(9)])).values()) == {3}


def test_actors_that_ask_for_nothing_are_spread(nodes):
    assert len(set(skate.get([Log.remote().run.remote(here) for _ in range(3)]))) == 3


def test_node_affinity(nodes):
    for node in nodes.list_all_nodes():
        assert skate.get(where.options(**on(node)).remote()) == node.node_id
        assert skate.get(Log.options(**on(node)).remote().run.remote(here)) == node.node_id
    with pytest.raises(TaskUnschedulableError, match="cannot hold"):
        skate.get(where.options(**on(nodes.a), resources={"b": 1}).remote())
    assert skate.get(where.options(**on(nodes.a, soft=True), resources={"b": 1}).remote()) == nodes.b.node_id
    nowhere = NodeAffinitySchedulingStrategy("ab" * 6, soft=False)
    with pytest.raises(ActorUnschedulableError, match=r"not in skate\.nodes"):
        skate.get(Log.options(scheduling_strategy=nowhere).remote().read.remote())


def test_what_fits_nowhere_warns_and_waits_for_a_node(nodes, caplog, capfd):
    task, actor = where.options(num_gpus=0.5).remote(), Log.options(num_gpus=0.5).remote()
    seen = []
    until(lambda: seen.append(capfd.readouterr().err) or (caplog.text + "".join(seen)).count("which no node has") == 2)
    late = nodes.add_node(num_cpus=2, num_gpus=1)  # the actor keeps one CPU, and may come first
    assert skate.get([task, actor.run.remote(here)]) == [late.node_id] * 2
    assert skate.get(actor.run.remote(lambda: os.environ["CUDA_VISIBLE_DEVICES"])) == "0"


def test_nested_tasks_across_nodes(nodes):
    @skate.remote
    def count(depth):
        return 1 if depth == 0 else 1 + sum(skate.get([count.remote(depth - 1) for _ in range(3)]))

    assert skate.get(count.remote(3)) == 40


def test_many_tasks_each_run_once(nodes):
    log = Log.remote()
    skate.get(skate.get([run.remote(lambda n: log.add.remote(n), n) for n in range(2000)]))
    assert sorted(skate.get(log.read.remote())) == list(range(2000))


@pytest.mark.parametrize("force", [False, True])
def test_cancel_reaches_another_node_even_from_a_third(nodes, tmp_path, force):
    running = run.options(**on(nodes.a)).remote(lambda: ((tmp_path / "begun").touch(), time.sleep(100)))
    queued = where.options(**on(nodes.a)).remote()
    wait_for(tmp_path / "begun")
    skate.cancel(queued)
    skate.get(run.options(**on(nodes.b)).remote(lambda refs: skate.cancel(refs[0], force=force), [running]))
    for ref in (running, queued):
        with pytest.raises(TaskCancelledError):
            skate.get(ref)


def test_errors_and_time_limits_come_back(nodes):
    with pytest.raises(ZeroDivisionError):
        skate.get(where.options(**on(nodes.b)).remote(run.options(**on(nodes.a)).remote(lambda: 1 / 0)))
    with pytest.raises(TaskTimeoutError):
        skate.get(run.options(**on(nodes.a), timeout_s=0.2).remote(time.sleep, 100))


def test_a_generator_on_another_node_is_held_back_by_its_reader(nodes):
    log = Log.remote()

    @skate.remote(resources={"a": 1}, _generator_backpressure_num_objects=2)
    def items():
        for number in range(6):
            skate.get(log.add.remote(number))
            yield array._function(number) if number % 2 else number

    for number, item in enumerate(items.remote()):
        value = skate.get(item)
        assert (value[0] if number % 2 else value) == number
        assert len(skate.get(log.read.remote())) <= number + 4
    assert number == 5
