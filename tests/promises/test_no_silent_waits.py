"""What can never run fails at once, and what is starved says so."""

import logging
import time

import pytest

import skate
from probes import Counter, MiB, echo, held, stays_pending
from skate.exceptions import ActorUnschedulableError, TaskUnschedulableError
from support import until


@pytest.mark.parametrize(
    ("options", "parts"),
    [
        ({"num_cpus": 64}, ["CPU", "64", "3"]),
        ({"num_gpus": 1}, ["GPU", "1"]),
        ({"resources": {"licence": 8}}, ["licence", "8", "5"]),
        ({"resources": {"license": 1}}, ["license", "licence"]),
        ({"memory": 900 * MiB}, ["memory"]),
    ],
    ids=["cpus", "gpus", "custom", "misspelt", "memory"],
)
def test_impossible_request_names_what_was_asked_and_what_exists(start, options, parts):
    start(num_cpus=3, resources={"licence": 5}, _memory=500 * MiB)
    with pytest.raises(TaskUnschedulableError, match="echo") as task:
        skate.get(echo.options(**options).remote(), timeout=5)
    with pytest.raises(ActorUnschedulableError, match="Counter") as actor:
        skate.get(Counter.options(**options).remote().add.remote(), timeout=5)
    assert all(part in str(caught.value) for part in parts for caught in (task, actor))
    assert skate.get(echo.remote(1)) == 1


def test_impossible_task_fails_without_waiting_for_its_input(cluster, gate):
    with pytest.raises(TaskUnschedulableError):
        skate.get(echo.options(num_cpus=64).remote(held.remote(gate)), timeout=5)


def test_impossible_child_fails_its_parent(cluster):
    parent = skate.remote(lambda: skate.get(echo.options(num_gpus=1).remote()))
    with pytest.raises(TaskUnschedulableError, match="GPU"):
        skate.get(parent.remote(), timeout=10)


def test_plain_actor_needs_a_node_with_a_cpu(start):
    start(num_cpus=0)
    with pytest.raises(ActorUnschedulableError, match="CPU"):
        skate.get(Counter.remote().add.remote(), timeout=5)
    assert skate.get(Counter.options(num_cpus=0).remote().add.remote()) == 1


def warnings_of(caplog):
    records = [record for record in caplog.records if record.name.startswith("skate")]
    return "\n".join(record.getMessage() for record in records if record.levelno >= logging.WARNING)


@pytest.mark.parametrize("waiter", ["task", "actor"])
def test_work_starved_by_actors_warns_within_ten_seconds_and_then_runs(cluster, caplog, waiter):
    @skate.remote(num_cpus=1)
    class Hog:
        pass

    hogs = [Hog.remote() for _ in range(2)]
    skate.get([hog.__ray_ready__.remote() for hog in hogs])
    ref = echo.remote(1) if waiter == "task" else Counter.options(num_cpus=1).remote().add.remote()
    warning = until(lambda: warnings_of(caplog), timeout=10)
    assert all(part in warning for part in ("echo" if waiter == "task" else "Counter", "CPU", "Hog"))
    assert stays_pending(ref)
    skate.kill(hogs[0])
    assert skate.get(ref, timeout=20) == 1


def test_queue_that_keeps_moving_causes_no_warning(cluster, caplog):
    nap = skate.remote(lambda: time.sleep(0.1))
    skate.get([nap.remote() for _ in range(140)])
    assert warnings_of(caplog) == ""
