import os

import pytest
import threadpoolctl

import skate
from probes import Counter, MiB, call, echo, free, held, stays_pending
from support import until

pytestmark = pytest.mark.conformance
WHOLE = pytest.mark.not_on_ray("its nodes have whole amounts")


@pytest.mark.parametrize(
    ("cluster_options", "task_options", "at_once"),
    [
        ({}, {}, 2),
        ({"num_cpus": 5}, {}, 5),
        ({"num_cpus": 3}, {"num_cpus": 2}, 1),
        ({"num_cpus": 1}, {"num_cpus": 0.25}, 4),
        ({"resources": {"licence": 1}}, {"resources": {"licence": 1}}, 1),
        pytest.param({"resources": {"licence": 0.3}}, {"num_cpus": 0, "resources": {"licence": 0.1}}, 3, marks=WHOLE),
        pytest.param({"resources": {"licence": 2e-4}}, {"num_cpus": 0, "resources": {"licence": 1e-4}}, 2, marks=WHOLE),
        ({"_memory": 300 * MiB}, {"num_cpus": 0, "memory": 100 * MiB}, 3),
        ({"num_gpus": 1}, {"num_cpus": 0, "num_gpus": 0.2}, 5),
    ],
)
def test_exactly_as_many_tasks_run_as_fit(no_history, start, gate, cluster_options, task_options, at_once):
    start(**cluster_options)
    refs = [held.options(**task_options).remote(gate) for _ in range(at_once + 2)]
    gate.arrivals(at_once)
    assert stays_pending(*refs)
    assert len(gate.arrivals()) == at_once
    gate.open()
    skate.get(refs)
    until(lambda: skate.available_resources() == skate.cluster_resources())


@pytest.fixture
def holds(ray_cluster):
    """Skate's view of free resources is exact at once. Ray's lags, and so is waited for."""
    return (lambda condition: condition()) if ray_cluster is None else until


def test_used_up_resources_are_absent(start, gate, holds):
    start(resources={"licence": 1})
    held.options(num_cpus=0.5, resources={"licence": 1}).remote(gate)
    gate.arrivals(1)
    assert holds(lambda: free("CPU") == 1.5)
    assert "licence" not in skate.available_resources()


def test_task_that_needs_no_cpu_runs_on_a_full_node(cluster, gate):
    held.options(num_cpus=2).remote(gate)
    gate.arrivals(1)
    assert skate.get(echo.options(num_cpus=0).remote(1), timeout=20) == 1


def test_task_waiting_for_one_resource_does_not_block_the_others(start, gate):
    start(resources={"licence": 1})
    licensed = [held.options(resources={"licence": 1}).remote(gate) for _ in range(3)]
    assert skate.get(echo.remote(1), timeout=20) == 1
    assert stays_pending(*licensed)


@pytest.mark.parametrize(
    ("options", "cpus_held"),
    [
        ({}, 0),
        ({"memory": MiB}, 0),
        ({"num_gpus": 1}, 1),
        ({"resources": {"licence": 1}}, 1),
        ({"num_gpus": 1, "num_cpus": 0}, 0),
        ({"num_cpus": 2}, 2),
    ],
)
def test_actor_holds_a_cpu_only_if_it_names_a_resource(start, holds, options, cpus_held):
    start(num_gpus=1, resources={"licence": 1})
    actor = Counter.options(**options).remote()
    skate.get(actor.pid.remote())
    assert holds(lambda: free("CPU") == 2 - cpus_held)
    skate.kill(actor)
    until(lambda: skate.available_resources() == skate.cluster_resources())


def test_plain_actors_outnumber_the_cpus_and_start_on_a_full_node(cluster, gate):
    held.options(num_cpus=2).remote(gate)
    gate.arrivals(1)
    actors = [Counter.remote() for _ in range(10)]
    assert skate.get([actor.add.remote() for actor in actors], timeout=30) == [1] * 10


def test_actor_waits_for_its_resources(cluster):
    first = Counter.options(num_cpus=2).remote()
    skate.get(first.pid.remote())
    ref = Counter.options(num_cpus=1).remote().add.remote()
    assert stays_pending(ref)
    del first
    assert skate.get(ref, timeout=20) == 1


@pytest.mark.parametrize(
    "block",
    [skate.get, skate.wait, lambda refs: list(skate.as_completed(refs))],
    ids=["get", "wait", "as_completed"],
)
def test_blocked_task_gives_back_its_cpus_and_nothing_else(start, gate, holds, block):
    start(num_gpus=1, resources={"licence": 1})
    parent = call.options(num_cpus=2, num_gpus=1, resources={"licence": 1})
    ref = parent.remote(lambda: len(block([held.remote(gate)])))
    gate.arrivals(1)
    assert holds(lambda: (free("CPU"), free("GPU"), free("licence")) == (1, 0, 0))
    gate.open()
    skate.get(ref)
    until(lambda: skate.available_resources() == skate.cluster_resources())


def test_task_takes_its_cpus_again_after_get(cluster, gate):
    def parent():
        skate.get(echo.remote())
        gate.hold()

    call.options(num_cpus=2).remote(parent)
    gate.arrivals(1)
    until(lambda: free("CPU") == 0)


@pytest.mark.parametrize("strategy", ["DEFAULT", "SPREAD"])
def test_strategies_and_the_nodes_own_resource_fit_one_node(cluster, strategy):
    resources = {f"node:{skate.nodes()[0]['NodeManagerAddress']}": 0.01}
    assert skate.get(echo.options(scheduling_strategy=strategy, resources=resources).remote(1)) == 1


@pytest.mark.not_on_ray("what cannot fit waits for more nodes")
def test_accelerator_type_asks_for_that_resource(start):
    start(resources={"accelerator_type:A100": 1})
    assert skate.get(echo.options(accelerator_type="A100").remote(1)) == 1
    with pytest.raises(skate.exceptions.TaskUnschedulableError, match="T4"):
        skate.get(echo.options(accelerator_type="T4").remote(1))


@pytest.fixture
def no_thread_settings(monkeypatch):
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.usefixtures("no_thread_settings")
def test_omp_num_threads_follows_the_assigned_cpus(start):
    start(num_cpus=4)
    for cpus, expected in [(1, "1"), (3, "3"), (0, "1"), (2.5, "2"), (0.5, "1")]:
        assert skate.get(call.options(num_cpus=cpus).remote(os.getenv, "OMP_NUM_THREADS")) == expected
    assert skate.get(Counter.options(num_cpus=2).remote().call.remote(os.getenv, "OMP_NUM_THREADS")) == "2"
    assert "OMP_NUM_THREADS" not in os.environ


@pytest.mark.not_on_ray("workers have their node's environment")
def test_omp_num_threads_set_by_the_user_is_kept(start, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    start()
    assert skate.get(call.remote(os.getenv, "OMP_NUM_THREADS")) == "3"
    special = call.options(runtime_env={"env_vars": {"OMP_NUM_THREADS": "5"}})
    assert skate.get(special.remote(os.getenv, "OMP_NUM_THREADS")) == "5"


@pytest.mark.skipif(os.cpu_count() < 2, reason="libraries cap their threads at the number of cores")
@pytest.mark.usefixtures("no_thread_settings")
@pytest.mark.not_on_ray("a worker keeps the thread pools of its first task")
def test_libraries_really_use_that_many_threads(start):
    pytest.importorskip("torch")

    def thread_counts():
        import numpy  # noqa: F401
        import pyarrow
        import torch

        pools = {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
        return {torch.get_num_threads(), pyarrow.cpu_count(), *pools}

    start()
    for cpus in (1, 2, 1):
        assert skate.get(call.options(num_cpus=cpus).remote(thread_counts)) == {cpus}
