import importlib
import os
import pickle
import time

import pytest

import skate
from skate import exceptions
from skate.util import (
    get_current_placement_group,
    get_placement_group,
    placement_group,
    placement_group_table,
    remove_placement_group,
)
from skate.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy
from support import until

pytestmark = pytest.mark.conformance


@skate.remote
def own_group():
    return skate.util.get_current_placement_group()


@skate.remote
class Member:
    def gpus(self):
        return os.environ.get("CUDA_VISIBLE_DEVICES")


def inside(target, group, index=-1, capture=None, **options):
    return target.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, index, capture), **options)


def free_cpus():
    return skate.available_resources().get("CPU", 0)


def test_the_name_is_both_a_function_and_a_module():
    module = importlib.import_module("skate.util.placement_group")
    assert skate.util.placement_group is module.placement_group


def test_a_group_describes_itself(no_history, either):
    group = placement_group([{"CPU": 1}, {"CPU": 0.5}], strategy="STRICT_PACK", name="team")
    assert skate.get(group.ready()) == group
    assert group.wait()
    assert (group.bundle_specs, group.bundle_count) == ([{"CPU": 1}, {"CPU": 0.5}], 2)
    assert {group, pickle.loads(pickle.dumps(group)), get_placement_group("team")} == {group}
    node = skate.get_runtime_context().get_node_id()
    assert placement_group_table() == {
        group.id.hex(): {
            "placement_group_id": group.id.binary().hex(),
            "name": "team",
            "bundles": {0: {"CPU": 1}, 1: {"CPU": 0.5}},
            "bundles_to_node_id": {0: node, 1: node},
            "strategy": "STRICT_PACK",
            "state": "CREATED",
            "stats": {"scheduling_state": "FINISHED"},
        }
    }


def test_a_group_reserves_all_of_its_bundles_or_none(either):
    first = placement_group([{"CPU": 1}])
    assert first.wait()
    second = placement_group([{"CPU": 1}, {"CPU": 1}])
    queued = inside(own_group, second).remote()
    assert not second.wait(0.05)
    assert placement_group_table(second)["state"] == "PENDING"
    assert free_cpus() == 1
    assert skate.get(own_group.remote()) is None
    remove_placement_group(first)
    assert skate.get(queued) == second
    assert free_cpus() == 0


@pytest.mark.parametrize(
    ("bundles", "strategy"), [([{"CPU": 2}, {"CPU": 1}], "PACK"), ([{"CPU": 1}] * 2, "STRICT_SPREAD")]
)
@pytest.mark.not_on_ray("what cannot fit waits for more nodes")
def test_a_group_that_can_never_fit_raises(either, bundles, strategy):
    with pytest.raises(exceptions.TaskUnschedulableError, match="CPU"):
        placement_group(bundles, strategy)


def test_a_request_must_fit_its_bundle(either):
    group = placement_group([{"CPU": 0.5}, {"CPU": 1}])
    assert skate.get(inside(own_group, group).remote()) == group
    with pytest.raises(ValueError, match="CPU"):
        inside(own_group, group, index=0).remote()


def test_a_bundle_runs_only_what_it_holds(cluster):
    group = placement_group([{"CPU": 1}])
    holder = inside(Member, group, num_cpus=1).remote()
    skate.get(holder.gpus.remote())
    queued = inside(own_group, group).remote()
    assert skate.get(own_group.remote()) is None
    assert not skate.wait([queued], timeout=0.1)[0]
    skate.kill(holder)
    assert skate.get(queued) == group


@pytest.mark.parametrize("capture", [True, False, None])
def test_children_join_the_group_only_if_it_captures_them(either, capture):
    @skate.remote(num_cpus=0.5)
    def parent():
        child = own_group.options(num_cpus=0.5)
        return skate.get([child.remote(), inside(child, None).remote()])

    group = placement_group([{"CPU": 1}])
    assert skate.get(inside(parent, group, capture=capture).remote()) == [group if capture else None, None]
    assert get_current_placement_group() is None


def test_the_group_can_be_given_as_direct_options(either):
    group = placement_group([{"CPU": 1}])
    assert skate.get(own_group.options(placement_group=group, placement_group_bundle_index=0).remote()) == group


def test_removal_ends_actors_and_frees_the_name_and_resources(either):
    group = placement_group([{"CPU": 2}], name="team")
    member = inside(Member, group, num_cpus=1, max_restarts=-1).remote()
    skate.get(member.gpus.remote())
    with pytest.raises(ValueError, match="team"):
        placement_group([{"CPU": 1}], name="team")
    remove_placement_group(group)
    with pytest.raises(exceptions.ActorPlacementGroupRemoved):
        skate.get(member.gpus.remote())
    with pytest.raises(exceptions.TaskPlacementGroupRemoved):
        skate.get(inside(own_group, group).remote())
    assert placement_group_table(group)["state"] == "REMOVED"
    assert not group.wait()
    with pytest.raises(ValueError, match="team"):
        get_placement_group("team")
    until(lambda: free_cpus() == 2)
    assert placement_group([{"CPU": 2}], name="team").wait()


def test_removal_fails_running_and_queued_tasks(cluster, tmp_path):
    @skate.remote
    def linger():
        (tmp_path / "started").touch()
        time.sleep(100)

    group = placement_group([{"CPU": 1}])
    refs = [inside(linger, group).remote() for _ in range(2)]
    until((tmp_path / "started").exists)
    remove_placement_group(group)
    for ref in refs:
        with pytest.raises(exceptions.TaskPlacementGroupRemoved):
            skate.get(ref)


def test_removing_a_pending_group_fails_its_waiters(either):
    assert placement_group([{"CPU": 2}]).wait()
    pending = placement_group([{"CPU": 1}])
    refs = [pending.ready(), inside(own_group, pending).remote()]
    remove_placement_group(pending)
    for ref in refs:
        with pytest.raises(exceptions.TaskPlacementGroupRemoved):
            skate.get(ref)


def test_each_bundle_keeps_its_own_gpu(start):
    start(num_gpus=2)
    group = placement_group([{"CPU": 1, "GPU": 1}] * 2)
    members = [inside(Member, group, index, num_cpus=0.5, num_gpus=0.5).remote() for index in (0, 1, 0, 1)]
    first, second, *again = skate.get([member.gpus.remote() for member in members])
    assert {first, second} == {"0", "1"}
    assert again == [first, second]


@pytest.mark.not_on_ray("an actor's group lasts as long as its job")
def test_only_a_detached_group_outlives_the_actor_that_made_it(cluster):
    def make(_):
        return [placement_group([{"CPU": 0.5}], lifetime=lifetime) for lifetime in (None, "detached")]

    maker = Member.remote()
    owned, detached = skate.get(maker.__ray_call__.remote(make))
    skate.kill(maker)
    until(lambda: placement_group_table(owned)["state"] == "REMOVED")
    assert detached.wait()


def test_node_affinity(either):
    def on(node, soft):
        return own_group.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft)).remote()

    here = skate.get_runtime_context().get_node_id()
    nowhere = "0" * len(here)
    assert skate.get([on(here, False), on(nowhere, True)]) == [None, None]
    with pytest.raises(exceptions.TaskUnschedulableError):
        skate.get(on(nowhere, False))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"bundles": []}, "at least one"),
        ({"bundles": {"CPU": 1}}, "list of dicts"),
        ({"bundles": [{"CPU": 0}]}, "more than 0"),
        ({"bundles": [{"CPU": -1}]}, r"bundles\[0\]\['CPU'\]"),
        ({"bundles": [{"GPU": 1.5}]}, "whole number"),
        ({"bundles": [{"CPU": 1}], "strategy": "spread"}, "Did you mean 'SPREAD'"),
        ({"bundles": [{"CPU": 1}], "lifetime": "forever"}, "lifetime"),
    ],
)
def test_a_bad_group_is_refused_before_skate_starts(arguments, message):
    with pytest.raises(ValueError, match=message):
        placement_group(**arguments)
    assert not skate.is_initialized()


def test_a_bad_strategy_is_refused(start):
    start(local_mode=True)
    group = placement_group([{"CPU": 1}])
    with pytest.raises(ValueError, match="last bundle is 0"):
        PlacementGroupSchedulingStrategy(group, 1)
    with pytest.raises(ValueError, match="no placement_group"):
        PlacementGroupSchedulingStrategy(None, 0)
    with pytest.raises(TypeError, match="placement_group must"):
        PlacementGroupSchedulingStrategy(group.ready())
    with pytest.raises(TypeError, match="capture_child_tasks"):
        PlacementGroupSchedulingStrategy(group, 0, "yes")
