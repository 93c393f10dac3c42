import asyncio

import pytest

import skate
from probes import Counter, call

pytestmark = pytest.mark.conformance


def describe():
    context = skate.get_runtime_context()
    names = ["job_id", "node_id", "worker_id", "task_id", "actor_id", "actor_name", "placement_group_id"]
    names += ["task_name", "assigned_resources", "accelerator_ids"]
    found = {name: getattr(context, f"get_{name}")() for name in names}
    return found | {name: getattr(context, name) for name in ("namespace", "runtime_env", "gcs_address")}


def test_driver_is_no_task_and_no_actor(start):
    session = start(namespace="lab")
    driver = describe()
    assert all(bytes.fromhex(driver[name]) for name in ("job_id", "node_id", "worker_id"))
    assert [driver[name] for name in ("task_id", "actor_id", "actor_name", "placement_group_id")] == [None] * 4
    assert (driver["namespace"], driver["gcs_address"]) == ("lab", session["gcs_address"])
    assert driver["node_id"] == skate.nodes()[0]["NodeID"]
    with pytest.raises(RuntimeError, match="inside an actor"):
        _ = skate.get_runtime_context().current_actor


@pytest.mark.one_node
def test_task_shares_the_job_and_has_ids_of_its_own(cluster):
    driver, first, second = describe(), *skate.get([call.remote(describe), call.options(name="x").remote(describe)])
    assert all(first[name] == driver[name] for name in ("job_id", "node_id", "namespace", "gcs_address"))
    assert first["worker_id"] != driver["worker_id"]
    assert bytes.fromhex(first["task_id"]) != bytes.fromhex(second["task_id"])
    assert (first["task_name"], second["task_name"], first["actor_id"]) == ("call", "x", None)


def test_task_knows_its_resources_and_environment(start, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    start(num_gpus=1, resources={"licence": 1}, runtime_env={"env_vars": {"A": "job"}})
    task = call.options(num_cpus=0.5, num_gpus=1, resources={"licence": 0.25}, runtime_env={"env_vars": {"B": "task"}})
    found = skate.get(task.remote(describe))
    assert found["assigned_resources"] == {"CPU": 0.5, "GPU": 1, "licence": 0.25}
    assert found["accelerator_ids"] == {"GPU": ["0"]}
    assert found["runtime_env"]["env_vars"] == {"A": "job", "B": "task"}
    assert describe()["runtime_env"] == {"env_vars": {"A": "job"}}


def test_actor_knows_itself(cluster):
    counter = Counter.options(name="tally", num_cpus=1).remote()
    first, second = skate.get([counter.call.remote(describe) for _ in range(2)])
    assert first["actor_id"] == second["actor_id"] == counter._actor_id.hex()
    assert first["task_id"] != second["task_id"]
    assert (first["actor_name"], first["assigned_resources"]) == ("tally", {"CPU": 1})
    assert skate.get(counter.call.remote(lambda: skate.get_runtime_context().current_actor)) == counter


def test_constructor_knows_whether_it_is_a_restart(cluster, journal):
    @skate.remote(max_restarts=1)
    class Phoenix:
        def __init__(self):
            context = skate.get_runtime_context()
            journal.write([context.was_current_actor_reconstructed, context.get_actor_id()])

    phoenix = Phoenix.remote()
    [(_, actor_id)] = journal.wait_for(1)
    skate.kill(phoenix, no_restart=False)
    assert journal.wait_for(2) == [[False, actor_id], [True, actor_id]]


def test_interleaved_async_calls_keep_their_own_task_ids(cluster):
    @skate.remote
    class Interleaver:
        async def ids(self):
            before = skate.get_runtime_context().get_task_id()
            await asyncio.sleep(0.05)
            return before, skate.get_runtime_context().get_task_id()

    actor = Interleaver.remote()
    pairs = skate.get([actor.ids.remote() for _ in range(10)])
    assert all(before == after for before, after in pairs)
    assert len(set(pairs)) == 10
