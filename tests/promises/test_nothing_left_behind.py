"""However a driver, worker or node ends, what it started goes too, and nobody is left waiting."""

import asyncio
import contextlib
import inspect
import os
import signal
import subprocess
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import skate
from probes import Counter, call, descendants, echo, held, node_process, running_script
from skate.exceptions import NodeDiedError
from support import is_gone, until


def start_children():
    """Return the ids of a plain child, one in a session of its own, and one whose parent has already exited."""
    quiet = {"stdin": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    pids = [subprocess.Popen(["sleep", "1000"], start_new_session=new, **quiet).pid for new in (False, True)]
    return [*pids, int(subprocess.check_output("sleep 1000 >/dev/null & echo $!", shell=True, **quiet))]


BUSY_DRIVER = """
    import os, signal, subprocess, sys, time, skate

    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # in case the tests run under nohup
    skate.init(num_cpus=2, object_store_memory=2**23, object_spilling_directory="spill", _temp_dir="temp")

    @skate.remote
    class Stubborn:
        def start(self):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            return start_children()

        def spin(self):
            return sum(range(10**15))

    actor = Stubborn.options(lifetime="detached", max_restarts=-1).remote()
    pids = skate.get([actor.start.remote(), skate.remote(start_children).remote()])
    refs = [actor.spin.remote(), skate.remote(lambda: time.sleep(1000)).remote()]
    refs += [skate.put(os.urandom(2**21)) for _ in range(16)]
    print(*pids[0], *pids[1])
    exec(sys.stdin.readline())
"""


@contextlib.contextmanager
def gone_within_five_seconds(pids):
    processes = [psutil.Process(pid) for pid in pids]
    try:
        yield
        until(lambda: all(map(is_gone, pids)), timeout=5)
    finally:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def shared_memory_files(processes):
    return {Path(region.path) for process in processes for region in process.memory_maps() if "/shm/" in region.path}


ENDINGS = {
    "SIGKILL": lambda driver: driver.kill(),
    "SIGTERM": lambda driver: driver.terminate(),
    "SIGKILL to its group": lambda driver: os.killpg(driver.pid, signal.SIGKILL),
    "hang-up": lambda driver: os.killpg(driver.pid, signal.SIGHUP),
    "os._exit": lambda driver: print("os._exit(0)", file=driver.stdin, flush=True),
    "the end of the script": lambda driver: print(file=driver.stdin, flush=True),
}


@pytest.mark.parametrize(
    ("ending", "environment"),
    [*((ending, {}) for ending in ENDINGS), ("SIGKILL", {"SKATE_ARENA": "file", "SKATE_START_METHOD": "exec"})],
)
def test_drivers_end_leaves_no_process_memory_or_spill_file(tmp_path, monkeypatch, ending, environment):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    for name in ("spill", "temp"):
        (tmp_path / name).mkdir()
    source = inspect.getsource(start_children) + textwrap.dedent(BUSY_DRIVER)
    with running_script(tmp_path, source) as driver:
        children = set(map(int, driver.stdout.readline().split()))
        assert len(children) == 6
        cluster = descendants(driver.pid)
        mapped = shared_memory_files(cluster)
        with gone_within_five_seconds(children | {process.pid for process in cluster}):
            ENDINGS[ending](driver)
    assert not any(path.exists() for path in mapped)
    assert not any(path.is_file() for path in (tmp_path / "spill").rglob("*"))
    assert sum(path.stat().st_size for path in (tmp_path / "temp").rglob("*") if path.is_file()) < 2**20


def test_cluster_ends_with_the_driver_although_its_forked_child_lives_on(tmp_path):
    source = """
        import os, time, skate
        skate.get(skate.remote(lambda: 0).remote())
        if (child := os.fork()):
            print(child)
        time.sleep(1000)
    """
    with running_script(tmp_path, source) as driver:
        child = psutil.Process(int(driver.stdout.readline()))
        try:
            with gone_within_five_seconds({process.pid for process in descendants(driver.pid)} - {child.pid}):
                driver.kill()
        finally:
            child.kill()


@pytest.mark.parametrize("how", ["SIGKILL", "skate.kill"])
def test_killed_workers_children_go_too_and_no_others(cluster, how):
    victim, bystander = Counter.remote(), Counter.remote()
    doomed, spared = skate.get([actor.call.remote(start_children) for actor in (victim, bystander)])
    with gone_within_five_seconds(doomed):
        if how == "SIGKILL":
            os.kill(skate.get(victim.pid.remote()), signal.SIGKILL)
        else:
            skate.kill(victim)
    assert not any(map(is_gone, spared))


def test_nodes_death_wakes_every_waiter_and_ends_its_workers(start, gate):
    @skate.remote(num_cpus=0)
    def never_yields():
        yield gate.hold()

    start()
    node = node_process()
    children = skate.get(call.remote(start_children))
    task, method, stream = held.remote(gate), Counter.remote().hold.remote(gate), never_yields.remote()
    gate.arrivals(3)
    waiters = [
        lambda: skate.get(task),
        lambda: skate.get([method, echo.remote(task)]),
        lambda: skate.get(skate.wait([task])[0]),
        lambda: skate.get(next(skate.as_completed([task]))),
        lambda: skate.get(next(stream)),
        lambda: task.future().result(),
        lambda: asyncio.run(asyncio.wait_for(method, 30)),
    ]
    pool = ThreadPoolExecutor(len(waiters))
    waiting = [pool.submit(waiter) for waiter in waiters]
    pool.shutdown(wait=False)
    with gone_within_five_seconds({*children, *(process.pid for process in descendants(node.pid))}):
        node.kill()
    assert all(isinstance(future.exception(10), NodeDiedError) for future in waiting)
    with pytest.raises(NodeDiedError):
        skate.get(echo.remote(), timeout=10)

    skate.shutdown()
    start()
    assert skate.get(echo.remote(1)) == 1
