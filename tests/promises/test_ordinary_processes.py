"""A worker can do what any Python process can."""

import multiprocessing
import os
import random
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import skate
from probes import Counter, call, echo, stored_bytes
from support import until

pytestmark = pytest.mark.usefixtures("cluster")


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_task_uses_multiprocessing_and_then_skate_again(method):
    def work(refs):
        context = multiprocessing.get_context(method)
        with context.Pool(2) as pool, ProcessPoolExecutor(2, context) as executor:
            results = pool.map(abs, [-1, -2]) + list(executor.map(abs, [-3]))
        return results, skate.get(echo.remote(refs[0])).sum()

    assert skate.get(call.remote(work, [skate.put(np.ones(100_000))]), timeout=60) == ([1, 2, 3], 100_000)
    until(lambda: stored_bytes() == 0)


def test_task_runs_subprocesses_and_sees_how_they_end():
    def work():
        sleeper = subprocess.Popen(["sleep", "1000"])
        sleeper.terminate()
        exited = subprocess.run([sys.executable, "-c", "print(input()); exit(5)"], input=b"hi", capture_output=True)
        return exited.stdout, exited.returncode, sleeper.wait(10)

    assert skate.get(call.remote(work)) == (b"hi\n", 5, -15)


def test_task_reads_a_stored_tensor_through_a_data_loader_with_workers():
    torch = pytest.importorskip("torch")

    def total(rows):
        loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(rows), batch_size=100, num_workers=2)
        return [sum(batch.sum().item() for (batch,) in loader) for _ in range(2)]

    ref = skate.put(torch.ones(1000, 200))
    assert skate.get([call.remote(total, ref), Counter.remote().call.remote(total, ref)]) == [[200_000] * 2] * 2


def test_workers_draw_different_random_numbers():
    torch = pytest.importorskip("torch")

    def draw():
        return random.random(), np.random.rand(), torch.rand(1, dtype=torch.float64).item()

    def is_preloaded():
        return skate.get(Counter.remote().call.remote(eval, "'torch' in __import__('sys').modules"))

    # A shared stream is only a risk once workers fork from a process that has loaded the libraries.
    skate.get(call.remote(draw))
    until(is_preloaded, timeout=60)
    actors = [Counter.remote() for _ in range(8)]
    for column in zip(*skate.get([actor.call.remote(draw) for actor in actors]), strict=True):
        assert len(set(column)) == 8


@pytest.mark.parametrize("draw", [random.random, np.random.rand], ids=["random", "numpy"])
def test_imported_random_function_does_not_bring_its_state_along(draw):
    assert len(set(skate.get([call.remote(draw) for _ in range(20)]))) == 20


@pytest.mark.parametrize(("ending", "code"), [(SystemExit(), 0), (SystemExit(7), 7), (ValueError(), 1)])
def test_child_that_a_task_forks_exits_as_it_would_from_a_script(ending, code):
    def fork():
        if (pid := os.fork()) == 0:
            raise ending
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    assert skate.get(call.remote(fork)) == code
