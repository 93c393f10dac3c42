"""When and where jobs run."""

import os
import signal

from jobs.heads import ASLEEP, Head, project
from support import is_gone, until


def test_jobs_past_the_limit_wait_and_then_run_in_order(tmp_path):
    with Head(max_jobs=1) as head:
        first = head.submit(ASLEEP)
        later = [head.submit(f"echo {name} >>{tmp_path}/order") for name in "abc"]
        head.wait_for(first, "asleep")
        assert [job.status for job in head.client.list_jobs()] == ["RUNNING", "PENDING", "PENDING", "PENDING"]
        assert "runs 1 at once" in head.client.get_job_info(later[0]).message
        assert head.client.stop_job(later[1])
        head.client.stop_job(first)
        assert [head.finish(id)[0].status for id in later] == ["SUCCEEDED", "STOPPED", "SUCCEEDED"]
        assert (tmp_path / "order").read_text() == "a\nc\n"


def test_an_entrypoint_holds_its_cpus_until_it_ends(head):
    first = head.submit(ASLEEP, entrypoint_num_cpus=2)
    head.wait_for(first, "asleep")
    second, third = (head.submit("true", entrypoint_num_cpus=1) for _ in range(2))
    assert (
        head.output("""python -c "import ray; ray.init(); print('CPU' in ray.available_resources())" """) == "False\n"
    )
    assert head.client.get_job_status(second) == "PENDING"
    head.client.stop_job(third)
    assert head.finish(third)[0].status == "STOPPED"
    head.client.stop_job(first)
    assert head.finish(second)[0].status == "SUCCEEDED"


def test_a_job_waits_for_a_node_with_its_resources_and_runs_there(head, tmp_path):
    source = """
        import os, ray, library
        print(os.environ["CUDA_VISIBLE_DEVICES"], ray.get(ray.remote(lambda: library.VALUE).remote()))
    """
    project(tmp_path / "library", __init__="VALUE = 7")
    runtime_env = project(tmp_path / "code", main=source) | {"py_modules": [tmp_path / "library"]}
    needs = {"entrypoint_num_gpus": 1, "entrypoint_resources": {"far": 1}, "entrypoint_memory": 2**20}
    id = head.submit("python main.py", runtime_env=runtime_env, **needs)
    head.output("true")
    assert head.client.get_job_status(id) == "PENDING"
    node = head.add_node(num_gpus=1, resources={"far": 1})
    details, log = head.finish(id)
    assert (details.status, details.driver_node_id) == ("SUCCEEDED", node.node)
    assert log.endswith("0 7\n")


def test_a_job_fails_with_its_node(head):
    node = head.add_node(resources={"doomed": 1})
    id = head.submit("echo $$ ready; sleep 600", entrypoint_resources={"doomed": 1})
    pid = int(head.wait_for(id, "ready").split()[0])
    os.kill(node.pid, signal.SIGKILL)
    details, _ = head.finish(id)
    assert (details.status, details.error_type) == ("FAILED", "JOB_SUPERVISOR_ACTOR_DIED")
    assert "node" in details.message
    assert "head stopped" not in details.message
    until(lambda: is_gone(pid))
