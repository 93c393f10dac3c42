import asyncio
import concurrent.futures
import os
import threading
import time

import pytest

import skate
from skate.util import Executor
from support import run_script

pytestmark = pytest.mark.conformance


@pytest.fixture
def gate(tmp_path):
    """A call to `gate` returns once `gate.open()` has been called."""

    def wait():
        while not (tmp_path / "open").exists():
            time.sleep(0.01)
        return "opened"

    wait.open = (tmp_path / "open").touch
    return wait


def test_it_works_with_the_standard_librarys_tools(either):
    async def from_asyncio():
        return await asyncio.get_running_loop().run_in_executor(executor, pow, 2, 5)

    with Executor() as executor:
        futures = [executor.submit(dict, fn=number) for number in range(10)]
        assert sorted(done.result()["fn"] for done in concurrent.futures.as_completed(futures)) == list(range(10))
        assert asyncio.run(from_asyncio()) == 32
    with pytest.raises(RuntimeError, match="shutdown"):
        executor.submit(abs, 1)


@pytest.mark.parametrize("chunksize", [1, 3])
def test_map_keeps_order(either, chunksize):
    assert list(Executor().map(pow, range(7), [2] * 9, chunksize=chunksize)) == [0, 1, 4, 9, 16, 25, 36]


def test_errors_keep_their_class(either):
    with Executor(1) as executor:
        error = executor.submit(lambda: {}["missing"]).exception()
        assert (type(error), error.args) == (KeyError, ("missing",))
        assert '{}["missing"]' in str(error.__cause__)
        assert isinstance(executor.submit(id, threading.Lock()).exception(), TypeError)
        assert executor.submit(abs, -1).result() == 1


def test_only_a_call_that_has_not_begun_can_be_cancelled(cluster, gate, tmp_path):
    with Executor(1) as executor:
        running, queued = executor.submit(gate), executor.submit((tmp_path / "ran").touch)
        assert (running.running(), running.cancel()) == (True, False)
        assert queued.cancel()
        gate.open()
    assert running.result(0) == "opened"
    assert not (tmp_path / "ran").exists()


def test_shutdown_can_cancel_what_is_queued(cluster, gate):
    executor = Executor(1)
    running, *queued = (executor.submit(gate) for _ in range(3))
    executor.shutdown(wait=False, cancel_futures=True)
    assert concurrent.futures.wait(queued).done == set(queued)
    assert all(future.cancelled() for future in queued)
    gate.open()
    assert running.result() == "opened"


def test_map_times_out(cluster, gate):
    with Executor() as executor:
        with pytest.raises(concurrent.futures.TimeoutError):
            next(executor.map(lambda _: gate(), range(5), timeout=0.01))
        gate.open()


def test_a_crash_fails_only_its_own_future(cluster):
    with Executor(max_retries=0) as executor:
        assert isinstance(executor.submit(os._exit, 1).exception(), skate.exceptions.WorkerCrashedError)
        assert executor.submit(abs, -1).result() == 1


@pytest.mark.not_on_ray("a future does not lend its task's CPUs")
def test_tasks_that_hold_every_cpu_can_use_one(cluster):
    parent = skate.remote(lambda: Executor().submit(abs, -1).result()).options(num_cpus=2)
    assert skate.get(parent.remote()) == 1


def test_shutting_skate_down_fails_the_futures(cluster, gate):
    executor = Executor(1)
    futures = [executor.submit(gate) for _ in range(2)]
    skate.shutdown()
    assert all(isinstance(future.exception(), skate.exceptions.RaySystemError) for future in futures)
    assert not skate.is_initialized()


def test_a_program_waits_for_its_futures(tmp_path):
    source = """
        import pathlib, skate

        executor = skate.util.Executor(1)
        for name in "abc":
            executor.submit(pathlib.Path(name).resolve().touch)
    """
    run_script(tmp_path, source)
    assert all((tmp_path / name).exists() for name in "abc")
