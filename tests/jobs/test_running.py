"""What a job's command finds around it, and what becomes of it."""

import asyncio
import json
import os
import time
import zipfile

import pytest

import skate
from jobs.heads import ASLEEP, project, zipped
from skate.job_submission import JobErrorType, JobStatus, JobSubmissionClient
from support import is_gone, until

WHERE = """
    import ray

    ray.init()

    @ray.remote
    def read():
        import helper
        return helper.VALUE

    print(ray.get(read.remote()))
"""


def test_a_ray_program_runs_on_this_cluster_and_its_record_says_so(head, tmp_path):
    source = """
        import os, ray
        context = ray.init()
        print(ray.get.__module__, context["address"], ray.get_runtime_context().get_job_id(), os.getpid())
        ray.get(ray.remote(lambda: print("in a task")).remote())
    """
    before = time.time_ns() // 10**6
    id = head.submit("python main.py", runtime_env=project(tmp_path, main=source), metadata={"team": "équipe"})
    details, log = head.finish(id)
    driver = details.driver_info
    assert f"skate._api {head.node.address} {details.job_id} {driver.pid}\n" in log
    assert "in a task" in log
    assert (details.status, details.driver_exit_code, details.driver_node_id) == ("SUCCEEDED", 0, head.node.node)
    assert (details.submission_id, details.entrypoint, details.metadata) == (id, "python main.py", {"team": "équipe"})
    assert before <= details.start_time <= details.end_time
    assert details in head.client.list_jobs()


def test_a_failure_keeps_its_code_and_both_streams(head):
    details, log = head.finish(head.submit("echo out; echo err >&2; exit 3"))
    assert (details.status, details.driver_exit_code, log) == (JobStatus.FAILED, 3, "out\nerr\n")
    assert details.error_type is JobErrorType.JOB_ENTRYPOINT_COMMAND_ERROR
    assert "exit code 3" in details.message


def test_a_command_too_long_for_the_system_fails_with_the_reason(head):
    details, _ = head.finish(head.submit("echo " + "x" * 500_000))
    assert details.error_type is JobErrorType.JOB_ENTRYPOINT_COMMAND_START_ERROR
    assert "Argument list too long" in details.message


def test_an_edit_that_keeps_size_and_time_still_reaches_the_next_job(head, tmp_path):
    for value in (1, 2):
        runtime_env = project(tmp_path, main=WHERE, helper=f"VALUE = {value}")
        os.utime(tmp_path / "helper.py", (0, 0))
        assert head.output("python main.py", runtime_env=runtime_env) == f"{value}\n"


def test_what_a_job_writes_in_its_folder_is_not_there_for_the_next(head, tmp_path):
    runtime_env = project(tmp_path, helper="VALUE = 1\n")
    command = "ls; cat helper.py; echo spoiled >helper.py; touch litter"
    assert [head.output(command, runtime_env=runtime_env) for _ in range(2)] == ["helper.py\nVALUE = 1\n"] * 2


def test_the_folder_keeps_its_shape_and_programs_but_not_what_is_ignored(head, tmp_path):
    (tmp_path / "only").mkdir()
    for name in ("run.sh", "secret.key", "big.bin"):
        (tmp_path / "only" / name).write_text("#!/bin/sh\nls only\n")
    (tmp_path / "only/run.sh").chmod(0o755)
    (tmp_path / "only/.gitignore").write_text("*.key")
    assert head.output("only/run.sh", runtime_env={"working_dir": tmp_path, "excludes": ["*.bin"]}) == "run.sh\n"


def test_a_file_whose_name_a_zip_file_cannot_hold_is_named(head, tmp_path):
    (tmp_path / os.fsdecode(b"caf\xe9")).touch()
    with pytest.raises(ValueError, match="must be valid Unicode, not 'caf"):
        head.submit("true", runtime_env={"working_dir": tmp_path})


def test_a_zip_file_serves_as_the_folder(head, tmp_path):
    (tmp_path / "code.zip").write_bytes(zipped({"top/note.txt": "hello"}))
    assert head.output("cat note.txt", runtime_env={"working_dir": str(tmp_path / "code.zip")}) == "hello"


def test_the_driver_and_its_tasks_have_the_jobs_environment(head, tmp_path):
    source = """
        import os, ray

        def look():
            import library, single
            return [library.VALUE, single.VALUE, *map(os.environ.get, ["JOBS", "OWN", "HOOKED"])]

        ray.init(runtime_env={"env_vars": {"OWN": "own"}})
        print(look(), ray.get(ray.remote(look).remote()))
    """
    project(tmp_path / "library", __init__="VALUE = 1")
    project(tmp_path, single="VALUE = 2")
    runtime_env = project(tmp_path / "code", main=source, hooks="import os\ndef mark(): os.environ['HOOKED'] = 'yes'")
    runtime_env |= {
        "py_modules": [tmp_path / "library", tmp_path / "single.py"],
        "env_vars": {"JOBS": "$(echo a) 'b'"},
        "worker_process_setup_hook": "hooks.mark",
    }
    expected = [1, 2, "$(echo a) 'b'"]
    log = head.output("python main.py", runtime_env=runtime_env)
    assert log == f"{[*expected, None, None]} {[*expected, 'own', 'yes']}\n"


@pytest.mark.parametrize(
    ("own", "clash"), [({"env_vars": {"STAGE": "own"}}, "env_vars['STAGE']"), ({"working_dir": "."}, "working_dir")]
)
def test_a_clash_between_the_two_environments_is_an_error(head, tmp_path, own, clash):
    runtime_env = project(tmp_path, main=f"import ray; ray.init(runtime_env={own})") | {"env_vars": {"STAGE": "job"}}
    details, log = head.finish(head.submit("python main.py", runtime_env=runtime_env))
    assert details.status == "FAILED"
    assert f"init() set {clash}." in log


def test_the_driver_may_be_allowed_to_win_a_clash(head, tmp_path):
    source = """
        import os, ray
        ray.init(runtime_env={"env_vars": {"STAGE": "own"}})
        print(ray.get(ray.remote(lambda: os.environ["STAGE"]).remote()))
    """
    variables = {"STAGE": "job", "RAY_OVERRIDE_JOB_RUNTIME_ENV": "1"}
    assert (
        head.output("python main.py", runtime_env=project(tmp_path, main=source) | {"env_vars": variables}) == "own\n"
    )


def test_pip_packages_reach_the_command_and_its_tasks(head, tmp_path):
    runtime_env = project(tmp_path / "code", main="import helper\n" + WHERE.replace("\n    ", "\n"))
    with zipfile.ZipFile(tmp_path / "code/helper-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("helper.py", "VALUE = 'installed'")
        wheel.writestr("helper-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: helper\nVersion: 1\n")
        wheel.writestr("helper-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("helper-1.dist-info/RECORD", "")
    (tmp_path / "requirements.txt").write_text("--no-index\n./helper-1-py3-none-any.whl\n")
    runtime_env["pip"] = str(tmp_path / "requirements.txt")
    assert head.output("python main.py", runtime_env=runtime_env) == "installed\n"


def test_packages_that_cannot_be_installed_fail_the_job(head):
    details, _ = head.finish(head.submit("true", runtime_env={"pip": ["--no-index", "./missing.whl"]}))
    assert (details.status, details.error_type) == ("FAILED", "RUNTIME_ENV_SETUP_FAILURE")
    assert "missing.whl" in details.message


def test_a_job_can_read_its_id_and_metadata(head):
    client = JobSubmissionClient(head.url, metadata={"team": "a", "run": "default"})
    id = client.submit_job(entrypoint="printenv RAY_JOB_CONFIG_JSON_ENV_VAR", metadata={"run": "7"})
    metadata = json.loads(head.finish(id)[1])["metadata"]
    assert metadata == {"job_submission_id": id, "job_name": id, "team": "a", "run": "7"}


def test_only_a_job_that_asks_for_cpus_is_held_to_that_many_threads(head):
    command = 'echo "${OMP_NUM_THREADS-all}"'
    assert head.output(command) == os.environ.get("OMP_NUM_THREADS", "all") + "\n"
    assert head.output(command, entrypoint_num_cpus=2) == os.environ.get("OMP_NUM_THREADS", "2") + "\n"


def test_stopping_lets_a_program_save_its_work(head, tmp_path):
    source = """
        import signal, sys, time
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.3), print("saved"), sys.exit(0)))
        print("ready")
        time.sleep(600)
    """
    id = head.submit("python main.py; echo not reached", runtime_env=project(tmp_path, main=source))
    head.wait_for(id, "ready")
    assert head.client.get_job_status(id) is JobStatus.RUNNING
    assert head.client.stop_job(id) is True
    details, log = head.finish(id)
    assert (details.status, log) == ("STOPPED", "ready\nsaved\n")
    assert head.client.stop_job(id) is False


def test_a_job_may_ask_for_longer_to_save_its_work(head):
    command = "trap 'sleep 3.2; echo saved; exit' TERM; echo ready; sleep 600 & wait"
    id = head.submit(command, runtime_env={"env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": "60"}})
    head.wait_for(id, "ready")
    head.client.stop_job(id)
    assert head.finish(id)[1] == "ready\nsaved\n"
    details, _ = head.finish(head.submit("true", runtime_env={"env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": "long"}}))
    assert "must be a number of seconds, not 'long'" in details.message


def test_stopping_kills_what_ignores_sigterm(head):
    id = head.submit("trap '' TERM; setsid sleep 600 & echo $$ $! ready; wait")
    *pids, _ = head.wait_for(id, "ready").split()
    head.client.stop_job(id)
    assert head.finish(id)[0].status == "STOPPED"
    assert all(is_gone(int(pid)) for pid in pids)


def test_a_job_that_is_stopped_at_once_still_ends_as_stopped(head):
    head.client.stop_job(id := head.submit(ASLEEP))
    assert head.finish(id)[0].status == "STOPPED"


def test_a_daemon_ends_with_its_job(head):
    assert is_gone(int(head.output("setsid sleep 600 & echo $!")))


def test_only_a_job_that_has_ended_can_be_deleted_and_its_id_used_again(head):
    id = head.submit(ASLEEP, submission_id="'; DROP TABLE jobs; -- 夜 ?#%41")
    head.wait_for(id, "asleep")
    with pytest.raises(RuntimeError, match="already exists"):
        head.submit("true", submission_id=id)
    with pytest.raises(RuntimeError, match="Stop it before"):
        head.client.delete_job(id)
    head.client.stop_job(id)
    head.finish(id)
    assert head.client.delete_job(id) is True
    with pytest.raises(RuntimeError, match="404.*does not exist"):  # noqa: RUF043
        head.client.get_job_status(id)
    assert head.output("echo again", submission_id=id) == "again\n"


def test_the_tail_arrives_while_the_job_runs_and_ends_with_it(head, tmp_path):
    id = head.submit(f"echo first; until [ -e {tmp_path}/go ]; do sleep 0.02; done; echo last")

    async def follow():
        pieces = []
        async for text in head.client.tail_job_logs(id):
            pieces.append(text)
            (tmp_path / "go").touch()
        return pieces

    assert asyncio.run(follow()) == ["first\n", "last\n"]


def test_a_long_log_keeps_its_characters_whole_and_survives_bad_bytes(head):
    command = r"""python -c "import sys; sys.stdout.buffer.write('\u20ac'.encode() * 500_000 + b'\xff\0\xe2')" """
    assert head.output(command) == "€" * 500_000 + "\ufffd\0\ufffd"


def test_a_detached_actor_outlives_its_job_and_restarts_with_the_jobs_code(head, tmp_path):
    source = """
        import ray, helper
        ray.init(namespace="shop")
        keeper = ray.remote(helper.Keeper, name="keeper", lifetime="detached", max_restarts=1, max_task_retries=1)
        ray.get(keeper.remote().read.remote())
    """
    helper = "class Keeper:\n    def read(self): return open('main.py').read().count('shop')"
    head.output("python main.py", runtime_env=project(tmp_path, main=source, helper=helper))
    with skate.init(head.node.address, namespace="shop"):
        keeper = skate.get_actor("keeper")
        assert skate.get(keeper.read.remote()) == 1
        skate.kill(keeper, no_restart=False)
        assert skate.get(keeper.read.remote()) == 1
        skate.kill(keeper)


def test_init_gives_the_servers_address(head):
    with skate.init(head.node.address) as session:
        assert f"http://{session.dashboard_url}" == f"http://{session['webui_url']}" == head.url
    with skate.init("local", num_cpus=1) as session:
        assert session.dashboard_url is None


def test_finished_jobs_leave_no_copies_of_their_code(head, machine, tmp_path):
    head.output("python main.py", runtime_env=project(tmp_path, main=WHERE, helper="VALUE = 1", left_behind=""))
    until(lambda: not [folder for folder, _, files in os.walk(machine) if "left_behind.py" in files])
