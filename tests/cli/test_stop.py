"""`skate stop` ends what `skate start` started, and nothing else."""

import fcntl
import os
import signal
import subprocess

import msgspec
import pytest

from skate._cluster.records import Record
from support import is_gone, until


@pytest.fixture
def bystander():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        yield process


def test_it_ends_every_node_with_its_workers_and_frees_the_port(shell, free_port):
    shell.start_head(f"--port={free_port}", http=True)
    node, _ = shell.blocking("--address=auto")
    shell.python("""
        import skate
        @skate.remote(lifetime="detached", name="resident")
        class Resident:
            def ping(self): ...
        skate.get(Resident.remote().ping.remote())
    """)
    assert shell.skate("stop").count("Stopped the") == 3
    assert node.wait(20) == 0
    until(lambda: not shell.processes())
    assert "Nothing that `skate start` started" in shell.skate("stop")
    shell.start_head(f"--port={free_port}")


@pytest.mark.parametrize("flag", ["--force", "--grace-period=1"])
def test_a_frozen_node_is_killed(shell, flag):
    shell.start_head()
    head = shell.records()["head"]
    os.kill(head.pid, signal.SIGSTOP)
    assert f"Killed the head at {head.address}" in shell.skate("stop", flag)
    until(lambda: is_gone(head.pid))


def test_clusters_of_programs_and_of_other_users_go_on(shell, other):
    other.start_head()
    shell.python("""
        import subprocess, sys, skate
        from skate.cluster_utils import Cluster
        def stop_and_carry_on():
            assert b"Nothing" in subprocess.check_output([sys.executable, "-m", "skate", "stop", "--force"])
            assert skate.get(skate.remote(lambda: 1).remote()) == 1
        with skate.init(num_cpus=1):
            stop_and_carry_on()
        with Cluster(initialize_head=True, connect=True):
            stop_and_carry_on()
    """)
    assert "1 alive" in other.skate("status")


@pytest.mark.parametrize("origin", ["a process that has gone", "another container"])
def test_a_recorded_id_that_now_means_another_process_is_spared(shell, bystander, origin):
    record = Record("head", "127.0.0.1:1", "127.0.0.1:1", "", pid=bystander.pid)
    folder = shell.temp / f"skate-{os.getuid()}/running"
    folder.mkdir(parents=True)
    with open(folder / "old.json", "wb", buffering=0) as file:
        if origin == "another container":
            record = msgspec.structs.replace(record, process_table="elsewhere")
            fcntl.flock(file, fcntl.LOCK_EX)
        file.write(record.dumps())
        assert "Nothing" in shell.skate("stop", "--force")
    assert bystander.poll() is None
