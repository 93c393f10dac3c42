"""`skate job`, as it is typed."""

import json
import os
import signal
import subprocess
import sys

import pytest

from jobs.heads import free_port, project, skate_job
from skate._cli.job import shell_line
from support import is_gone, until

WORDS = """
    import collections, ray

    ray.init()
    count = ray.remote(lambda text: collections.Counter(text.split()))
    print(dict(sum(ray.get([count.remote(text) for text in ["a b", "b"]]), collections.Counter())))
"""
COUNTED = "{'a': 1, 'b': 2}\n"
SKATE = [sys.executable, "-m", "skate"]


@pytest.fixture
def job(head):
    return lambda verb, *arguments, **settings: skate_job(verb, "--address", head.url, *arguments, **settings)


def test_a_started_head_is_found_without_an_address(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("PATH", os.defpath)  # as when the environment was never activated
    project(tmp_path / "code", words=WORDS)
    flags = ["--head", "--block", "--port=0", "--dashboard-port=0", "--node-ip-address=127.0.0.1", "--num-cpus=2"]
    with subprocess.Popen([*SKATE, "start", *flags], stdout=subprocess.PIPE, text=True) as start:
        try:
            assert any("skate job submit" in line for line in start.stdout)
            result = skate_job("submit", "--working-dir", ".", "--", "python", "words.py", cwd=tmp_path / "code")
            assert (result.returncode, result.stdout) == (0, COUNTED)
            assert "SUCCEEDED" in skate_job("list").stdout
        finally:
            start.terminate()
            start.communicate()


def test_a_job_from_submission_to_deletion(job, head):
    assert job("submit", "--no-wait", "--submission-id=night", "sh", "-c", "echo up; sleep 600").stdout == "night\n"
    head.wait_for("night", "up")
    assert job("status", "night").stdout.startswith("night RUNNING")
    assert job("logs", "night").stdout == "up\n"
    refused = job("delete", "night")
    assert (refused.returncode, "Stop it before" in refused.stderr) == (1, True)
    assert job("stop", "night").stdout.startswith("night STOPPED")
    assert job("logs", "-f", "night").stdout == "up\n"
    assert any(line.split()[:2] == ["night", "STOPPED"] for line in job("list").stdout.splitlines())
    assert job("delete", "night").returncode == 0
    assert "night" not in [details["submission_id"] for details in json.loads(job("list", "--json").stdout)]


def test_a_failed_job_gives_exit_code_1(job):
    result = job("submit", "--", "sh", "-c", "echo broken; exit 7")
    assert (result.returncode, result.stdout) == (1, "broken\n")
    assert "FAILED: The command ended with exit code 7." in result.stderr


def test_arguments_arrive_as_they_were_typed(job):
    arguments = ["a b", "$HOME", "`id`; echo", "it's", '"', "", "*", "--no-wait", "é"]
    result = job("submit", "--", "python", "-c", "import sys; print(sys.argv[1:])", *arguments)
    assert result.stdout == f"{arguments}\n"


def test_a_command_in_one_string_is_a_line_for_the_shell(job):
    assert job("submit", "--", "echo one && echo two | tr a-z A-Z").stdout == "one\nTWO\n"


@pytest.mark.parametrize(
    ("words", "printed"),
    [
        (["printf '%s,' a", "b c", "$HOME"], "a,b c,$HOME,"),
        (["CITY=New York", "printenv", "CITY"], "New York\n"),
        (["CITY=Oslo printenv CITY"], "Oslo\n"),
        (["./my script.sh"], "ran\n"),
        (["./my script.sh", "a b"], "ran a b\n"),
    ],
)
def test_other_ways_to_write_a_command(tmp_path, words, printed):
    (script := tmp_path / "my script.sh").write_text('#!/bin/sh\necho ran "$@"')
    script.chmod(0o700)
    assert subprocess.check_output(shell_line(words, str(tmp_path)), shell=True, cwd=tmp_path, text=True) == printed


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_yaml_file_gives_the_runtime_env(job, tmp_path, encoding):
    (tmp_path / "env.yaml").write_bytes("env_vars:\r\n  CITY: Zürich\r\n".encode(encoding))
    assert job("submit", "--runtime-env", tmp_path / "env.yaml", "printenv", "CITY").stdout == "Zürich\n"


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("env_vars: {VERSION: 1.10}", "VERSION as 1.1. Put it in quotes"),
        ("- pip", "must hold a mapping"),
        ("env_vars:\n\tA: b", "line 2"),
        ("workingdir: .", "Did you mean 'working_dir'"),
        ("1: 2", "must be a dict with keys"),
        ("env_vars: !!python/name:os.environ", "not valid YAML"),
    ],
)
def test_a_bad_yaml_file_gets_its_reason(tmp_path, text, reason):
    (tmp_path / "env.yaml").write_text(text)
    result = skate_job("submit", "--runtime-env", tmp_path / "env.yaml", "true")
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert reason in result.stderr


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["submit"], "Missing argument"),
        (["submit", "--metadata-json", "{a: 1}", "true"], "not JSON"),
        (["submit", "--runtime-env-json", "[]", "true"], "JSON object"),
        (["submit", "--working-dir", "missing", "true"], "does not exist"),
        (["submit", "--entrypoint-label-selector", '{"a": "b"}', "true"], "entrypoint_label_selector"),
        (["status", "missing"], "'missing' does not exist"),
        (["logs", "-f", "missing"], "'missing' does not exist"),
    ],
)
def test_a_mistake_gets_its_reason(job, arguments, reason):
    result = job(*arguments)
    assert (result.returncode > 0, "Traceback" in result.stderr) == (True, False)
    assert reason in result.stderr


def test_ctrl_c_leaves_a_submitted_job_running(head):
    command = [*SKATE, "job", "submit", "--address", head.url, "--job-id=left", "sh", "-c", "echo up; sleep 600"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as submit:
        assert submit.stdout.readline() == "up\n"
        submit.send_signal(signal.SIGINT)
        assert "skate job stop" in submit.communicate()[1]
    assert head.client.stop_job("left")


def test_with_no_cluster_a_temporary_one_runs_the_job_even_without_the_extra(tmp_path):
    project(tmp_path / "absent", **dict.fromkeys(["starlette", "uvicorn", "websockets", "yaml"], "raise ImportError"))
    project(tmp_path / "code", words=WORDS)
    env = os.environ | {"PYTHONPATH": str(tmp_path / "absent"), "SKATE_AUTH_TOKEN": ""}
    result = skate_job("submit", "--working-dir", ".", "--", "python", "words.py", cwd=tmp_path / "code", env=env)
    assert (result.returncode, result.stdout) == (0, COUNTED)
    assert "temporary" in result.stderr


def test_a_temporary_job_reads_its_requirements_where_the_command_was_typed(tmp_path):
    (tmp_path / "needs.txt").write_text("--no-index\nclick\n")
    runtime_env = project(tmp_path / "code", words=WORDS) | {"pip": "needs.txt"}
    result = skate_job("submit", "--runtime-env-json", json.dumps(runtime_env), "python", "words.py", cwd=tmp_path)
    assert result.stdout == COUNTED


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_temporary_job_ends_with_the_command(number):
    command = [*SKATE, "job", "submit", "sh", "-c", "setsid sleep 600 & echo $!; wait"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as submit:
        pid = int(submit.stdout.readline())
        submit.send_signal(number)
    assert submit.returncode != 0
    until(lambda: is_gone(pid))


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["submit", "--no-wait", "true"], "--no-wait needs a cluster"),
        (["submit", "--entrypoint-resources", '{"far": 1}', "true"], "asks for 1 far"),
        (["submit", "--address=auto", "true"], "No cluster is running"),
        (["submit", "--address=http://127.0.0.1:{port}", "true"], "Cannot reach"),
        (["list"], "No cluster is running"),
    ],
)
def test_what_a_temporary_cluster_cannot_stand_in_for(arguments, reason):
    result = skate_job(*(argument.replace("{port}", str(free_port())) for argument in arguments))
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert reason in result.stderr
