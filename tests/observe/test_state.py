"""Lists, summaries, logs, stacks and memory, on one node and on two."""

import json
import os
import re
import signal
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import skate
from skate._wire import limits
from skate.cluster_utils import Cluster
from skate.util import placement_group, state
from support import until


@skate.remote
def double(x):
    return 2 * x


@skate.remote
def pause(*args):
    signal.pause()


@skate.remote
class Keeper:
    def keep(self, value):
        self.value = value
        print("keeping", type(value).__name__)
        return os.getpid()

    def pause(self):
        signal.pause()


def states():
    return sorted((task.name, task.state) for task in state.list_tasks())


def test_each_task_is_listed_once_in_its_state(anywhere):
    keeper = Keeper.remote()
    skate.get([double.remote(1), keeper.keep.remote(0)])
    _refs = [running := pause.remote(), double.remote(running), keeper.pause.remote(), keeper.keep.remote(1)]
    expected = [
        ("Keeper", "FINISHED"),
        ("Keeper.keep", "FINISHED"),
        ("Keeper.keep", "SUBMITTED_TO_WORKER"),
        ("Keeper.pause", "RUNNING"),
        ("double", "FINISHED"),
        ("double", "PENDING_ARGS_AVAIL"),
        ("pause", "RUNNING"),
    ]
    until(lambda: states() == expected)
    summary = state.summarize_tasks()["cluster"]
    assert sorted((name, one) for name, row in summary["summary"].items() for one in row["state_counts"]) == expected
    assert (summary["total_tasks"], summary["total_actor_tasks"], summary["total_actor_scheduled"]) == (3, 3, 1)
    task = state.get_task(running)
    assert task.start_time_ms >= task["creation_time_ms"] and task.end_time_ms is None
    assert state.get_worker(task.worker_id).pid == task.worker_pid
    assert len(state.list_tasks(filters=[("state", "!=", "running"), ("type", "=", "ACTOR_TASK")])) == 2


def test_failures_keep_their_cause_and_each_attempt(anywhere):
    @skate.remote(max_retries=1)
    def crash():
        os._exit(3)

    @skate.remote
    def parent():
        return skate.get(double.remote(None))

    refs = [crash.remote(), failed := parent.remote(), double.options(name="after").remote(failed)]
    skate.wait(refs, num_returns=3)
    found = state.list_tasks(filters=[("state", "=", "FAILED")])
    assert sorted((task.name, task.attempt_number, task.error_type) for task in found) == [
        ("after", 0, "TASK_EXECUTION_EXCEPTION"),
        ("crash", 0, "WORKER_DIED"),
        ("crash", 1, "WORKER_DIED"),
        ("double", 0, "TASK_EXECUTION_EXCEPTION"),
        ("parent", 0, "TASK_EXECUTION_EXCEPTION"),
    ]
    (child,) = (task for task in found if task.name == "double")
    assert child.parent_task_id == failed.hex() and re.search(
        r"return 2 \* x.*TypeError", child.error_message, re.DOTALL
    )


def test_actors_groups_nodes_and_jobs(anywhere):
    alive = Keeper.options(name="kept", num_cpus=1, max_restarts=1).remote()
    skate.get(alive.keep.remote(0))
    skate.kill(alive, no_restart=False)
    until(lambda: state.get_actor(alive._actor_id).num_restarts == 1)
    pid, dead = skate.get(alive.keep.remote(0)), Keeper.remote()
    skate.get(dead.keep.remote(0))
    skate.kill(dead)
    group = placement_group([{"CPU": 1}], name="reserved")
    skate.get(group.ready())
    _pending = Keeper.options(num_cpus=1).remote()
    until(lambda: sorted(actor.state for actor in state.list_actors()) == ["ALIVE", "DEAD", "PENDING_CREATION"])
    (actor,) = state.list_actors(filters=[("name", "=", "kept")])
    assert (actor.pid, actor.required_resources) == (pid, {"CPU": 1})
    assert "skate.kill()" in state.get_actor(dead._actor_id).death_cause
    assert state.summarize_actors()["cluster"]["total_actors"] == 3
    assert state.get_placement_group(group.id).name == "reserved"
    assert [node.node_id for node in state.list_nodes()] == [node["NodeID"] for node in skate.nodes()]
    job = state.get_job(skate.get_runtime_context().get_job_id())
    assert (job.status, job.pid, len(state.list_jobs())) == ("RUNNING", os.getpid(), 1)


def test_old_entries_are_dropped_but_counted_and_failures_outlast_successes(cluster, command):
    with pytest.raises(TypeError):
        skate.get(double.remote(None))
    count = limits.FINISHED_TASKS_KEPT + 7
    skate.get([double.remote(n) for n in range(count)])
    assert state.summarize_tasks()["cluster"]["summary"]["double"]["state_counts"] == {"FINISHED": count, "FAILED": 1}
    assert re.search(
        r"FAILED.*\n7 old tasks have been dropped", command("list", "tasks", "-f", "state=FAILED"), re.DOTALL
    )
    with pytest.warns(UserWarning, match="more than 100 tasks"):
        assert len(state.list_tasks()) == 100


def test_memory_names_the_maker_and_the_holder(anywhere, command):
    ones = skate.remote(lambda mib: np.ones(mib << 17)).options(name="ones")
    keeper, made = Keeper.remote(), ones.remote(8)
    pid = skate.get(keeper.keep.remote([skate.put(np.ones(4 << 17))]))
    _box = skate.put([ones.remote(2)])
    _queued = pause.remote(pause.remote(), skate.put(np.ones(1 << 17)))
    _array = skate.get(ones.remote(3))
    driver = f"the driver (pid {os.getpid()})"

    def groups():
        found = json.loads(command("memory", "--format=json"))["groups"]
        return [(group["bytes"] >> 20, group["made_by"], group["held_by"]) for group in found]

    read = f"{driver}, through an array that it has read"
    until(
        lambda: (
            [(size, holders) for size, _, holders in groups()]
            == [
                (10, [driver]),
                (4, [f"the actor Keeper (pid {pid})"]),
                (3, [read]),
                (1, ["an unfinished call of pause()"]),
            ]
        )
    )
    assert [maker for _, maker, _ in groups()[:2]] == ["ones()", driver]
    assert re.search(r"10\.0 MiB +2 +ones\(\) +" + made.hex(), command("memory"))
    (largest,) = state.get_objects(made)
    assert (largest.object_size >> 20, largest.place, largest.made_by, largest.held_by) == (
        8,
        "store",
        "ones()",
        [driver],
    )
    assert state.summarize_objects()["cluster"]["summary"]["store"]["total_objects"] == 4


def test_stacks_even_of_a_worker_that_holds_the_gil(anywhere, command):
    @skate.remote(max_retries=0)
    def backtrack():
        re.match("(a+)+b", "a" * 99)

    _refs = [pause.remote(), stubborn := backtrack.remote()]
    until(lambda: re.search(r"backtrack\(\) \(pid[^=]*most recent call first[^=]* in backtrack", command("stack")))
    output = command("stack")
    assert re.search(r"the task pause\(\)[^=]*in pause\n +signal.pause\(\)", output) and "in test_stacks_even" in output
    os.kill(state.get_task(stubborn).worker_pid, signal.SIGKILL)
    with pytest.raises(skate.exceptions.WorkerCrashedError) as caught:
        skate.get(stubborn)
    assert "most recent call" not in str(caught.value)


def test_logs(anywhere, command):
    keeper, job = Keeper.remote(), skate.get_runtime_context().get_job_id()
    skate.get(skate.remote(lambda: print(*range(30_000), sep="\n")).remote())
    until(lambda: "29999" in command("logs", job, "--tail=1"))
    following = state.get_log(actor_id=keeper._actor_id.hex(), follow=True)
    pid = skate.get(keeper.keep.remote(1))
    assert next(following) == f"(Keeper pid={pid}) keeping int\n"
    keeper.keep.remote("")
    assert next(following).endswith("keeping str\n")
    lines = list(state.get_log(filename=f"job-{job}.log", tail=20_002))
    assert [int(line.split()[-1]) for line in lines[:-2]] == list(range(10_000, 30_000))
    assert f"job-{job}.log" in command("logs") and "knows of no job" in command("logs", "ab", code=1)
    assert "0 nodes have" in command("logs", "../x.log", code=1)


def test_the_commands(cluster, command):
    skate.wait([ref := double.options(name="odd\x1b[2J").remote(None)])
    assert re.search(r"odd\\x1b\[2J +FAILED", command("list", "tasks", "-f", "state=failed"))
    assert "no such tasks" in command("list", "tasks", "--filter", "state != FAILED")
    assert "\n    TypeError" in command("get", "tasks", ref.hex())
    assert re.search(r"1 FAILED.*no actors.*inline", command("summary"), re.DOTALL)
    for kind in ("nodes", "tasks", "actors", "objects", "placement-groups", "jobs", "workers"):
        command("list", kind, "--detail")
        command("list", kind)
        assert isinstance(json.loads(command("list", kind, "--format=json")), list)
    assert "Did you mean 'state'" in command("list", "tasks", "-f", "stat=1", code=1)
    assert "FIELD=VALUE" in command("list", "tasks", "-f", "state", code=2)
    assert "none with the id 00" in command("get", "actors", "00", code=1)
    assert "not an id" in command("explain", "me", code=1)


def test_a_private_cluster_is_found_from_a_second_terminal(tmp_path):
    program = """
        import signal, skate
        skate.init(num_cpus=1)
        ref = skate.remote(lambda: signal.pause()).options(name="stuck").remote()
        print(flush=True)
        skate.get(ref)
    """
    options = {"env": os.environ | {"TMPDIR": str(tmp_path)}, "stdout": subprocess.PIPE, "text": True}

    def skate_(*arguments):
        return subprocess.run([sys.executable, "-m", "skate", *arguments], stderr=subprocess.STDOUT, **options).stdout

    assert "No cluster is running" in skate_("explain")
    drivers = []
    try:
        for expected in ("stuck() has been running", "2 clusters are running"):
            drivers.append(subprocess.Popen([sys.executable, "-c", textwrap.dedent(program)], **options))
            drivers[-1].stdout.readline()
            until(lambda expected=expected: expected in skate_("explain"))
        folder = re.search(r"--address (\S+)", skate_("explain"))[1]
        assert "RUNNING" in skate_("list", "tasks", "--address", folder)
    finally:
        for driver in drivers:
            with driver:
                driver.kill()


def test_other_engines_are_refused_by_name():
    with skate.init(local_mode=True), pytest.raises(NotImplementedError, match="local mode"):
        state.list_tasks()


def test_work_can_be_kept_out_of_the_lists(anywhere):
    quiet = Keeper.options(enable_task_events=False).remote()
    skate.get([quiet.keep.remote(0), double.options(enable_task_events=False).remote(1)])
    skate.get(quiet.keep.options(enable_task_events=True).remote(0))
    assert states() == [("Keeper.keep", "FINISHED")]


def test_a_program_that_has_left_is_not_said_to_have_succeeded():
    with Cluster(initialize_head=True) as nodes:
        program = f"import skate; skate.init({nodes.address!r}); raise SystemExit(3)"
        assert subprocess.run([sys.executable, "-c", program]).returncode == 3
        until(lambda: [job.status for job in state.list_jobs(address=nodes.address)] == ["ENDED"])
