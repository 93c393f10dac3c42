"""Skate fits into a program as it is written."""

import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import skate
from probes import Counter, call, echo, held
from support import run_script


def test_script_needs_no_main_guard_and_is_never_run_again(tmp_path):
    source = """
        import dataclasses, skate
        print("top level")
        FACTOR = 3

        @dataclasses.dataclass
        class Box:
            value: int

        @skate.remote
        def scale(box):
            return Box(box.value * FACTOR)

        print(skate.get(scale.remote(Box(2))) == Box(6))
    """
    result = run_script(tmp_path, source)
    assert (result.stdout, result.stderr) == ("top level\nTrue\n", "")


def test_workers_import_from_the_scripts_folder_and_start_in_its_directory(tmp_path):
    (tmp_path / "sibling.py").write_text("def answer(): return 42")
    (tmp_path / "elsewhere").mkdir()
    source = """
        import os, sibling, skate
        os.chdir("elsewhere")
        print(skate.get(skate.remote(lambda: (sibling.answer(), os.path.basename(os.getcwd()))).remote()))
    """
    assert run_script(tmp_path, source).stdout == "(42, 'elsewhere')\n"


def test_program_read_from_standard_input_works():
    source = "import skate\nprint(skate.get(skate.remote(lambda: 6 * 7).remote()))"
    assert subprocess.check_output([sys.executable], input=source, text=True, timeout=60) == "42\n"


def test_exit_waits_for_no_task_and_keeps_the_exit_code(tmp_path):
    source = """
        import sys, time, skate
        ref = skate.remote(lambda: time.sleep(1000)).remote()
        skate.wait([ref], timeout=0.2)
        sys.exit(7)
    """
    result = run_script(tmp_path, source, check=False, timeout=30)
    assert (result.returncode, result.stderr) == (7, "")


def test_first_task_loads_no_heavy_library(tmp_path):
    source = """
        import sys, skate
        skate.get(skate.remote(lambda: 0).remote())
        print({"numpy", "pandas", "pyarrow", "torch", "zmq", "ray"} & set(sys.modules))
    """
    assert run_script(tmp_path, source).stdout == "set()\n"


def test_task_is_sent_although_the_caller_then_keeps_the_gil(tmp_path):
    source = """
        import os, signal, skate
        driver = os.getpid()
        skate.remote(lambda: os.kill(driver, signal.SIGKILL)).remote()
        sum(range(10**15))
    """
    assert run_script(tmp_path, source, check=False, timeout=30).returncode == -9


def test_threads_share_the_cluster(cluster):
    counter = Counter.remote()

    def use(thread):
        for step in range(100):
            value = np.full(10_000 if step % 10 == 0 else 1, thread * 1000 + step)
            (ready,), _ = skate.wait([echo.remote(skate.put(value))])
            np.testing.assert_array_equal(skate.get(ready), value)
        return skate.get([counter.add.remote() for _ in range(100)])

    with ThreadPoolExecutor(8) as pool:
        batches = list(pool.map(use, range(8)))
    assert all(batch == sorted(batch) for batch in batches)
    assert sorted(count for batch in batches for count in batch) == list(range(1, 801))


def test_thread_in_get_does_not_hold_up_the_others(cluster, gate):
    ref = held.remote(gate, "late")
    with ThreadPoolExecutor(3) as pool:
        waiting = [pool.submit(skate.get, ref, timeout=30) for _ in range(3)]
        assert skate.get(echo.remote("early")) == "early"
        gate.open()
        assert [future.result() for future in waiting] == ["late"] * 3


def test_threads_that_race_to_start_get_one_cluster_that_outlives_them(start):
    with ThreadPoolExecutor(4) as pool:
        refs = list(pool.map(skate.put, range(4)))
    assert skate.get([echo.remote(ref) for ref in refs]) == [0, 1, 2, 3]


def test_threads_inside_a_task_may_start_and_wait_for_tasks(cluster):
    def fan_out():
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(lambda number: skate.get(echo.remote(number)), range(8)))

    assert skate.get([call.remote(fan_out) for _ in range(2)], timeout=30) == [list(range(8))] * 2


def test_forked_child_of_the_driver_exits_without_harming_the_cluster(tmp_path):
    source = """
        import os, sys, numpy as np, skate
        ref = skate.put(np.ones(100_000))
        if os.fork() == 0:
            del ref
            sys.exit(int(skate.is_initialized()))
        print(os.wait()[1], skate.get(skate.remote(lambda array: array.sum()).remote(ref)))
    """
    assert run_script(tmp_path, source).stdout == "0 100000.0\n"


def test_using_skate_leaves_the_drivers_random_state_alone(start):
    before = random.getstate()
    start()
    skate.get([echo.remote(skate.put(1)), Counter.remote().add.remote()])
    assert random.getstate() == before


@pytest.mark.parametrize("setting", [("SKATE_START_METHOD", "exec"), ("SKATE_ARENA", "file")], ids="=".join)
def test_fallbacks_run_the_same_work(start, monkeypatch, journal, setting):
    def crash_once(array):
        if journal.write() == 1:
            os._exit(1)
        return skate.get(echo.remote(array + 1))

    monkeypatch.setenv(*setting)
    start(object_store_memory=8 * 2**20)
    refs = [skate.put(np.full(300_000, number)) for number in range(8)]
    results = skate.get([call.remote(crash_once, ref) for ref in refs])
    assert [set(np.unique(result)) for result in results] == [{number + 1} for number in range(8)]
    actor = Counter.options(runtime_env={"env_vars": {"COLOUR": "red"}}).remote()
    assert skate.get(actor.call.remote(os.getenv, "COLOUR")) == "red"


@pytest.mark.parametrize("method", [None, "exec"])
@pytest.mark.skipif(sys.platform != "linux", reason="other systems never fork")
def test_workers_fork_unless_told_to_exec(start, monkeypatch, method):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    monkeypatch.delenv("SKATE_START_METHOD", raising=False)
    if method:
        monkeypatch.setenv("SKATE_START_METHOD", method)
    start()
    # Each interpreter draws its own hash seed, and a fork keeps its parent's. The server may be replaced once.
    actors = [Counter.remote() for _ in range(5)]
    seeds = set(skate.get([actor.call.remote(hash, "text") for actor in actors]))
    assert len(seeds) == 5 if method else len(seeds) <= 2
    assert hash("text") not in seeds
