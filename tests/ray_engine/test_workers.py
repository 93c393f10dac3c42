"""What Skate adds inside Ray's workers."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import skate
from skate import exceptions
from support import run_script, until

ONE_NODE = {"num_cpus": 2, "num_gpus": 0}
BRISK = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500, "health_check_failure_threshold": 4}
TWO_NODES = {"num_cpus": 0, "num_gpus": 0, "_system_config": BRISK}, {"num_cpus": 2, "num_gpus": 0}


def test_workers_need_only_ray(ray_cluster, tmp_path):
    """The cluster's interpreter sees Ray's folder and nothing of ours. The driver is an ordinary one."""
    ray_cluster.stop()
    subprocess.check_call([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"])
    source = """
        import importlib.util, ray, sys
        assert not any(map(importlib.util.find_spec, ["skate", "cloudpickle", "msgspec", "zmq"]))
        print("address", ray.init("local", num_cpus=2, include_dashboard=False)["gcs_address"], flush=True)
        sys.stdin.read()
    """
    program = """
        import sys, time, skate
        from skate.util.queue import Queue

        @skate.remote
        def outer(queue):
            from skate.util import metrics
            metrics.Counter("calls").inc()
            queue.put(list(skate.map(abs, [-1, -2])))
            return sys.prefix, skate.__file__

        queue = Queue()
        prefix, path = skate.get(outer.remote(queue))
        assert prefix.endswith("bare") and "/skate-" in path, (prefix, path)
        assert queue.get() == [1, 2]
        try:
            skate.get(skate.remote(lambda: time.sleep(100)).options(timeout_s=0.1).remote())
        except skate.exceptions.TaskTimeoutError:
            print("all done")
    """
    env = os.environ | {"PYTHONPATH": str(Path(ray_cluster.ray.__file__).parents[1])}
    command = tmp_path / "bare/bin/python", "-c", f"if 1:{source}"
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as bare:
        address = next(line.split()[1] for line in bare.stdout if line.startswith("address "))
        assert "all done" in run_script(tmp_path, program, env={"SKATE_ADDRESS": address}).stdout


def test_a_task_is_retried_when_ray_ends_its_worker(ray_cluster, tmp_path):
    @skate.remote
    def once():
        if (tmp_path / "pid").exists():
            return "again"
        (tmp_path / "pid").write_text(str(os.getpid()))
        time.sleep(100)

    ray_cluster.start(**ONE_NODE)
    ref = once.remote()
    os.kill(int(until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())), signal.SIGTERM)
    assert skate.get(ref) == "again"


def test_as_completed_lends_its_tasks_cpus(ray_cluster):
    @skate.remote(num_cpus=2)
    def parent():
        return sorted(
            skate.get(ref) for ref in skate.as_completed([skate.remote(lambda n: n).remote(n) for n in (1, 2)])
        )

    ray_cluster.start(**ONE_NODE)
    assert skate.get(parent.remote()) == [1, 2]


def test_arrays_are_mapped_and_read_only(ray_cluster):
    ray_cluster.start(**ONE_NODE)
    ref = skate.put(np.arange(2**20))
    first, second = skate.get(ref), skate.get(ref)
    assert np.shares_memory(first, second)
    assert not first.flags.writeable


def test_two_nodes_carry_values_timeouts_and_a_death(ray_cluster):
    @skate.remote
    class Far:
        def make(self):
            return np.ones(2**20), skate.get_runtime_context().get_node_id()

    ray_cluster.provide(*TWO_NODES)
    skate.init()
    far = Far.options(num_cpus=1).remote()
    array, node = skate.get(far.make.remote())
    assert array.sum() == 2**20
    assert node != skate.get_runtime_context().get_node_id()
    with pytest.raises(exceptions.TaskTimeoutError, match="test_workers"):
        skate.get(skate.remote(lambda: time.sleep(100)).options(timeout_s=0.1).remote())
    death = skate.util.actor_death(far)
    ray_cluster.remove_last_node()
    assert "Far" in skate.get(death)
    with pytest.raises(exceptions.ActorDiedError):
        skate.get(far.make.remote())
