import time

import pytest

import skate
from clusters import Log, here, meet, run, where
from skate.exceptions import ActorDiedError, TaskPlacementGroupRemoved, TaskUnschedulableError
from skate.util import placement_group, placement_group_table, remove_placement_group
from skate.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from support import until


def within(group, index=-1, **more):
    return {"scheduling_strategy": PlacementGroupSchedulingStrategy(group, index, **more)}


def homes(group):
    assert group.wait(20)
    ask = [where.options(num_cpus=0, **within(group, index)) for index in range(group.bundle_count)]
    found = skate.get([task.remote() for task in ask])
    assert found == list(placement_group_table(group)["bundles_to_node_id"].values())
    return found


@pytest.mark.parametrize(
    ("strategy", "share", "nodes_used"),
    [("PACK", 0.3, 1), ("PACK", 0.5, 2), ("STRICT_PACK", 0.3, 1), ("SPREAD", 0.3, 3), ("STRICT_SPREAD", 0.3, 3)],
)
def test_each_strategy(nodes, strategy, share, nodes_used):
    assert len(set(homes(placement_group([{"CPU": share}] * 3, strategy)))) == nodes_used


@pytest.mark.parametrize(("strategy", "share", "count"), [("STRICT_PACK", 1, 2), ("STRICT_SPREAD", 0.1, 4)])
def test_a_group_that_does_not_fit_holds_nothing_and_waits_for_a_node(nodes, strategy, share, count):
    group = placement_group([{"CPU": share}] * count, strategy)
    task = where.options(num_cpus=0.1, **within(group)).remote()
    assert not group.wait(0.5)
    assert skate.available_resources()["CPU"] == 3
    late = nodes.add_node(num_cpus=2)
    assert late.node_id in homes(group)
    assert skate.get(task) in homes(group)


def test_work_finds_whichever_bundle_is_free(nodes, tmp_path):
    group = placement_group([{"CPU": 1}] * 3, "STRICT_SPREAD")
    assert len(set(skate.get([meet.options(**within(group)).remote(tmp_path, 3) for _ in range(3)]))) == 3
    holders = [Log.options(num_cpus=1, **within(group, index)).remote() for index in (0, 2)]
    skate.get([holder.read.remote() for holder in holders])
    assert set(skate.get([where.options(**within(group)).remote() for _ in range(6)])) == {homes(group)[1]}


def test_children_are_captured_on_other_nodes(nodes):
    group = placement_group([{"CPU": 1, "a": 1}])
    parent = run.options(**within(group, placement_group_capture_child_tasks=True))
    assert skate.get(parent.remote(lambda: skate.get([where.remote() for _ in range(4)]))) == [nodes.a.node_id] * 4


def test_a_captured_child_that_fits_no_bundle_is_refused(nodes):
    parent = run.options(**within(placement_group([{"CPU": 1}]), placement_group_capture_child_tasks=True))
    for _ in range(2):  # the second time, the node already knows the group
        with pytest.raises(TaskUnschedulableError, match="no bundle"):
            skate.get(parent.remote(lambda: skate.get(where.options(num_cpus=2).remote())))


def test_removal_ends_the_work_and_frees_every_node(nodes):
    group = placement_group([{"CPU": 1}] * 3, "SPREAD")
    actor = Log.options(num_cpus=1, **within(group, 2)).remote()
    skate.get(actor.read.remote())
    stuck = where.options(**within(group, 2)).remote()
    remove_placement_group(group)
    until(lambda: skate.available_resources().get("CPU") == 3)
    with pytest.raises(ActorDiedError):
        skate.get(actor.read.remote())
    for task in (stuck, where.options(**within(group)).remote()):
        with pytest.raises(TaskPlacementGroupRemoved):
            skate.get(task)


def test_a_stream_of_tasks_does_not_keep_a_group_out(nodes):
    stream = [run.remote(time.sleep, 0.05) for _ in range(3000)]
    assert placement_group([{"CPU": 1}] * 3).wait(30)
    assert len(skate.wait(stream, num_returns=3000, timeout=0)[1]) > 0


def test_a_lost_bundle_is_placed_again_and_its_actor_follows(nodes):
    group = placement_group([{"CPU": 1, "a": 1}, {"CPU": 1, "b": 1}], "STRICT_SPREAD")
    actor = Log.options(num_cpus=1, max_restarts=1, max_task_retries=1, **within(group, 0)).remote()
    assert skate.get(actor.run.remote(here)) == nodes.a.node_id
    nodes.remove_node(nodes.a)
    until(lambda: placement_group_table(group)["state"] == "RESCHEDULING")
    late = nodes.add_node(resources={"a": 1})
    assert skate.get(actor.run.remote(here)) == late.node_id
    assert homes(group) == [late.node_id, nodes.b.node_id]
