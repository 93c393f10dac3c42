"""GPUs are declared here, so none of this needs hardware."""

import os

import pytest

import skate
from probes import Counter, call, stays_pending
from support import is_gone, until

pytestmark = pytest.mark.conformance


@pytest.fixture(autouse=True)
def no_outer_setting(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def assignment():
    return skate.get_gpu_ids(), os.environ.get("CUDA_VISIBLE_DEVICES")


def actor_with(gpus):
    actor = Counter.options(num_gpus=gpus, num_cpus=0).remote()
    return actor, skate.get(actor.call.remote(skate.get_gpu_ids), timeout=20)


def test_task_sees_exactly_its_gpus(start):
    start(num_gpus=2)
    assert skate.get(call.options(num_gpus=2).remote(assignment)) == ([0, 1], "0,1")
    assert skate.get(call.options(num_gpus=1).remote(assignment)) in [([0], "0"), ([1], "1")]
    assert skate.get_gpu_ids() == []
    assert "CUDA_VISIBLE_DEVICES" not in os.environ


@pytest.mark.not_on_ray("Ray sets CUDA_VISIBLE_DEVICES by its own rules")
def test_task_without_gpus_sees_none(start):
    start(num_gpus=2)
    assert skate.get(call.remote(assignment)) == ([], "")


@pytest.mark.not_on_ray("Ray sets CUDA_VISIBLE_DEVICES by its own rules")
def test_node_without_gpus_leaves_the_variable_alone(start, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    start(num_gpus=0)
    assert skate.get(call.remote(assignment)) == ([], "3")


def test_whole_gpus_are_never_shared(start):
    start(num_gpus=3)
    (_first, one), (_second, two) = actor_with(1), actor_with(2)
    assert sorted(one + two) == [0, 1, 2]


def test_fractions_are_packed_to_leave_whole_gpus(start):
    start(num_gpus=2)
    (_first, half), (_second, other_half), (_third, whole) = actor_with(0.5), actor_with(0.5), actor_with(1)
    assert half == other_half != whole


def test_a_share_is_never_split_across_gpus(start):
    start(num_gpus=2)
    (first, freed), _second = actor_with(0.6), actor_with(0.6)
    ref = call.options(num_gpus=0.6).remote(skate.get_gpu_ids)
    assert stays_pending(ref)
    skate.kill(first)
    assert skate.get(ref, timeout=20) == freed


@pytest.mark.parametrize(("outer", "ids"), [("4,6", [4, 6]), ("GPU-aa,GPU-bb", ["GPU-aa", "GPU-bb"])])
@pytest.mark.not_on_ray("Ray sets CUDA_VISIBLE_DEVICES by its own rules")
def test_outer_visible_devices_are_honoured(start, monkeypatch, outer, ids):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", outer)
    start(num_gpus=2)
    assert skate.get(call.options(num_gpus=2).remote(assignment)) == (ids, outer)


@pytest.mark.not_on_ray("Ray sets CUDA_VISIBLE_DEVICES by its own rules")
def test_empty_visible_devices_means_no_gpus(start, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    start(num_gpus=None)
    assert "GPU" not in skate.cluster_resources()


@pytest.mark.not_on_ray("Ray sets CUDA_VISIBLE_DEVICES by its own rules")
def test_setting_the_variable_can_be_turned_off(start, monkeypatch):
    monkeypatch.setenv("RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES", "1")
    start(num_gpus=1)
    assert skate.get(call.options(num_gpus=1).remote(assignment)) == ([0], None)


def test_gpu_task_gets_a_fresh_process_unless_max_calls_says_otherwise(start):
    start(num_gpus=1)
    pids = {skate.get(call.options(num_gpus=1).remote(os.getpid)) for _ in range(3)}
    assert len(pids) == 3
    until(lambda: all(map(is_gone, pids)))
    reusing = skate.remote(num_gpus=1, max_calls=0)(lambda: os.getpid())
    assert len({skate.get(reusing.remote()) for _ in range(3)}) == 1


@pytest.mark.torch
def test_memory_that_was_saved_on_a_gpu_loads_where_there_is_none(monkeypatch):
    import torch

    from skate._wire.arrays import _rebuild_storage

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:1")
        stock, arguments = torch.arange(4.0)._typed_storage().__reduce__()
    with pytest.raises(RuntimeError, match="CUDA"):
        stock(*arguments)
    assert torch.empty(0).set_(_rebuild_storage(*arguments)).tolist() == [0, 1, 2, 3]
