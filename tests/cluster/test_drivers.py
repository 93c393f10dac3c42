"""Several programs share a cluster, from its machines or from outside."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import skate
from clusters import Log, here, on, run, store_used
from skate.util import kv
from support import is_gone, run_script, until


@pytest.fixture(params=["beside a node", "from outside"])
def environment(request, nodes, tmp_path_factory):
    """Another program's. With a temporary folder of its own, it finds no node on this machine."""
    outside = {"TMPDIR": str(tmp_path_factory.mktemp("outside")), "SKATE_AUTH_TOKEN": nodes._token}
    return {"SKATE_ADDRESS": nodes.address} | (outside if request.param == "from outside" else {})


def test_a_driver_sees_all_of_its_own_output_and_none_of_another_s(nodes, environment, tmp_path, capfd):
    ours = Log.options(**on(nodes.a)).remote()
    skate.get(ours.run.remote(print, "ours"))
    result = run_script(
        tmp_path,
        """
        import logging, skate
        logging.basicConfig(level="INFO")
        @skate.remote(resources={"a": 1})
        def talk():
            logging.info("logged")
            print("theirs\\n" * 20_000)
        skate.get(talk.remote())
        assert len(skate.nodes()) == 3
        """,
        env=environment,
    )
    assert result.stdout.count("theirs") == 20_000
    assert "ours" not in result.stdout and "logged" in result.stderr
    skate.shutdown()
    shown = capfd.readouterr().out
    assert "ours" in shown and "theirs" not in shown


def test_a_killed_driver_s_work_is_cleared_away(nodes, environment):
    source = """
        import os, time, skate, numpy
        @skate.remote(resources={"b": 1})
        class Holder:
            def pid(self): return os.getpid()
        holder = Holder.options(name="holder", namespace="tests").remote()
        group = skate.util.placement_group([{"a": 5}])
        group.wait()
        kept = skate.put(numpy.ones(10**6))
        sleepers = [skate.remote(lambda _: time.sleep(100)).remote(kept) for _ in range(10)]
        print(skate.get(holder.pid.remote()), flush=True)
        time.sleep(100)
    """
    command = [sys.executable, "-c", textwrap.dedent(source)]
    with subprocess.Popen(command, env=os.environ | environment, stdout=subprocess.PIPE) as program:
        try:
            pid = int(program.stdout.readline())
            until(lambda: "CPU" not in skate.available_resources())
        finally:
            program.kill()
    until(lambda: is_gone(pid) and skate.available_resources() == skate.cluster_resources(), timeout=40)
    with pytest.raises(ValueError, match="holder"):
        skate.get_actor("holder")


def test_a_detached_actor_outlives_its_job_with_its_code_and_arguments(nodes, environment, tmp_path):
    (tmp_path / "shipped.py").write_text("ANSWER = 42")
    run_script(
        tmp_path,
        """
        import skate, numpy
        skate.init(namespace="tests", runtime_env={"working_dir": ".", "env_vars": {"MOOD": "calm"}})
        TABLE = numpy.arange(100_000)
        @skate.remote(max_restarts=-1, max_task_retries=-1, resources={"a": 1})
        class Service:
            def __init__(self, direct, by_ref):
                self.total = int(direct.sum() + by_ref.sum() + TABLE[1])
            def ask(self):
                import os, shipped
                @skate.remote(resources={"b": 1})
                class Helper:
                    def ask(self):
                        import shipped
                        return shipped.ANSWER
                return self.total, os.environ["MOOD"], shipped.ANSWER, skate.get(Helper.remote().ask.remote())
        by_ref = skate.put(numpy.ones(200_000))
        Service.options(name="service", lifetime="detached").remote(numpy.ones(100_000), by_ref)
        skate.util.kv.put("left", b"behind")
        """,
        env=environment,
    )
    (tmp_path / "shipped.py").unlink()
    service = skate.get_actor("service")
    assert skate.get(service.ask.remote()) == (300_001, "calm", 42, 42)
    nodes.remove_node(nodes.a)
    nodes.add_node(resources={"a": 1})
    assert skate.get(service.ask.remote()) == (300_001, "calm", 42, 42)
    assert kv.get("left") == b"behind"
    with pytest.raises(ValueError, match="service"):
        skate.get_actor("service", namespace="other")
    skate.kill(service)
    until(lambda: store_used() == 0, timeout=40)


def test_a_driver_s_last_call_to_a_shared_actor_is_not_lost(nodes, environment, tmp_path):
    log = Log.options(name="log", **on(nodes.b)).remote()
    run_script(tmp_path, 'import skate; skate.get_actor("log", namespace="tests").add.remote("bye")', env=environment)
    assert until(lambda: skate.get(log.read.remote())) == ["bye"]


def test_a_driver_s_last_call_waits_for_its_detached_actor_to_start(nodes, environment, tmp_path):
    source = """
        import time, skate
        skate.init(namespace="tests")
        @skate.remote(resources={"a": 100})
        class Cell:
            value = None
            def set(self, value):
                self.value = value
            def get(self):
                return self.value
        @skate.remote(resources={"a": 100}, num_cpus=0)
        class Obstacle:
            def leave_after(self, seconds):
                time.sleep(seconds)
                skate.actor.exit_actor()
        obstacle = Obstacle.options(name="obstacle", lifetime="detached").remote()
        skate.get(obstacle.__ray_ready__.remote())
        obstacle.leave_after.remote(3)
        Cell.options(name="cell", lifetime="detached").remote().set.remote(7)
        """
    run_script(tmp_path, source, env=environment)
    assert skate.get(skate.get_actor("cell").get.remote()) == 7


def test_an_error_that_was_read_is_not_reported_at_exit(nodes, capfd):
    ref = run.remote(int, "one")
    with pytest.raises(ValueError):
        skate.get(ref)
    skate.shutdown()
    assert "Unhandled" not in capfd.readouterr().err


def test_a_folder_is_shipped_once_and_each_job_gets_a_fresh_copy(nodes, tmp_path):
    (tmp_path / ".gitignore").write_text("secret\n")
    (tmp_path / "secret").touch()
    (tmp_path / "tool").write_text("#!/bin/sh\necho ran")
    (tmp_path / "tool").chmod(0o755)

    def look():
        found = sorted(os.listdir()), subprocess.check_output("./tool")
        Path("scribble").touch()
        (archive,) = Path("../../archives").iterdir()
        return found, archive.stat().st_mtime_ns, here()

    seen = []
    for _ in range(2):
        seen.append(skate.get(run.options(**on(nodes.a), runtime_env={"working_dir": str(tmp_path)}).remote(look)))
        skate.shutdown()
        nodes.connect()
    assert seen[0] == seen[1]
    assert seen[0][0] == ([".gitignore", "tool"], b"ran\n")


def test_arrays_stay_whole_after_their_driver_leaves(nodes):
    kept = skate.get(skate.put(np.ones(10**6)))
    skate.shutdown()
    nodes.connect()
    until(lambda: store_used() == 0)
    other = skate.put(np.zeros(10**6))
    assert kept.sum() == 10**6 and skate.get(other).sum() == 0


def test_a_wrong_token_or_version_is_refused_by_name(nodes, tmp_path):
    outside = {"TMPDIR": str(tmp_path), "SKATE_ADDRESS": nodes.address}
    join = "import skate; skate.init()"
    wrong = run_script(tmp_path, join, env=outside | {"SKATE_AUTH_TOKEN": "x" * 32}, check=False)
    assert "AuthenticationError" in wrong.stderr and "refused this machine's token" in wrong.stderr

    outside["SKATE_AUTH_TOKEN"] = nodes._token
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.version = '3.99.1 ' + sys.version.partition(' ')[2]")
    newer = run_script(tmp_path, join, env=outside | {"PYTHONPATH": str(tmp_path)}, check=False)
    assert "Python 3.99.1" in newer.stderr and f"Python {sys.version.split()[0]}" in newer.stderr

    astray = run_script(tmp_path, join, env=outside | {"SKATE_ADDRESS": nodes.a.address}, check=False)
    assert f"Give the address {nodes.address}" in astray.stderr
    assert len(skate.nodes()) == 3
