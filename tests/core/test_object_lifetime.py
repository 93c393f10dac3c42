"""An object lives while anything can reach it, and no longer."""

import collections
import os
import signal
import sys

import numpy as np
import pytest

import skate
from probes import Counter, MiB, call, echo, fail, held, stored_bytes
from support import is_gone, run_script, until

LENGTH = MiB // 8


@pytest.fixture(autouse=True)
def small_store(start):
    start(object_store_memory=16 * MiB)


def sevens():
    return np.full(LENGTH, 7)


def is_intact(array):
    return len(array) > 0 and bool((array == 7).all())


def churn():
    """Once a later release has been seen, earlier ones have too. Then write over all the space that is free."""
    for _ in range(2):
        before = stored_bytes()
        refs = [skate.put(np.zeros(LENGTH)) for _ in range(16)]
        skate.wait(refs, num_returns=len(refs))
        del refs
        until(lambda before=before: stored_bytes() <= before)


def test_dropping_the_ref_frees_the_space():
    refs = [skate.put(sevens()), call.remote(sevens)]
    until(lambda: stored_bytes() >= 2 * MiB)
    del refs
    until(lambda: stored_bytes() == 0)


def test_small_values_take_no_space():
    refs = [skate.put(bytes(1000)) for _ in range(100)]
    assert skate.get(echo.remote(refs[-1])) == bytes(1000)
    assert stored_bytes() == 0


def test_arguments_and_unwanted_results_are_freed(gate):
    held.remote(gate, sevens())
    gate.arrivals(1)
    assert stored_bytes() >= MiB
    gate.open()
    skate.get(echo.options(num_cpus=2).remote())
    until(lambda: stored_bytes() == 0)


def test_arguments_of_failed_and_cancelled_tasks_are_freed(gate):
    failed = call.remote(lambda array: 1 / 0, sevens())
    never_run = call.remote(max, sevens(), fail.remote())
    cancelled = call.remote(max, sevens(), held.remote(gate))
    skate.cancel(cancelled)
    skate.wait([failed, never_run, cancelled], num_returns=3)
    until(lambda: stored_bytes() == 0)


def test_pending_task_keeps_its_inputs(gate):
    def check(direct, nested, _):
        return is_intact(direct) and is_intact(skate.get(nested[0]))

    ref = call.remote(check, skate.put(sevens()), [skate.put(sevens())], held.remote(gate))
    churn()
    gate.open()
    assert skate.get(ref)
    until(lambda: stored_bytes() == 0)


@pytest.mark.parametrize("wrap", [skate.put, echo.remote], ids=["put", "returned"])
def test_outer_object_keeps_the_refs_inside_it(wrap):
    outer = wrap([wrap({"key": skate.put(sevens())})])
    churn()
    inner = skate.get(skate.get(outer)[0])["key"]
    del outer
    churn()
    assert is_intact(skate.get(inner))
    del inner
    until(lambda: stored_bytes() == 0)


def test_function_keeps_the_refs_that_it_captured():
    captured = collections.deque([skate.put(sevens())])  # a change to a list would send the function again
    check = skate.remote(lambda: is_intact(skate.get(captured[0])))
    assert skate.get(check.remote())
    captured.clear()
    churn()
    assert all(skate.get([check.remote() for _ in range(10)]))


def test_exception_keeps_the_refs_inside_it():
    def raise_with_ref():
        raise ValueError(skate.put(sevens()))

    ref = call.remote(raise_with_ref)
    skate.wait([ref])
    churn()
    with pytest.raises(ValueError) as caught:
        skate.get(ref)
    assert is_intact(skate.get(caught.value.args[0]))


@pytest.mark.parametrize("kept", ["ref", "array"])
def test_actor_keeps_what_it_holds_until_it_dies(kept):
    holder = Counter.remote([skate.put(sevens())] if kept == "ref" else skate.put(sevens()))
    skate.get(holder.pid.remote())
    churn()
    read = (lambda self: skate.get(self.value[0])) if kept == "ref" else (lambda self: self.value)
    assert skate.get(holder.__ray_call__.remote(lambda self: is_intact(read(self))))
    skate.kill(holder)
    until(lambda: stored_bytes() == 0)


def test_object_outlives_the_process_that_made_it():
    maker = Counter.remote()
    pid, refs = skate.get(maker.call.remote(lambda: (os.getpid(), [skate.put(sevens()), call.remote(sevens)])))
    os.kill(pid, signal.SIGKILL)
    until(lambda: is_gone(pid))
    skate.wait(refs, num_returns=2)  # nothing else may be stored during the churn
    churn()
    assert all(map(is_intact, skate.get(refs)))


def test_view_stays_valid_after_its_ref_is_dropped():
    view = skate.get(skate.put(sevens()))[1000:]
    churn()
    assert is_intact(view)
    del view
    until(lambda: stored_bytes() == 0)


def test_view_stays_valid_after_shutdown():
    view = skate.get(skate.put(sevens()))
    skate.shutdown()
    assert is_intact(view)


def test_view_inherited_by_a_forked_child_stays_valid(tmp_path):
    source = """
        import os, time, numpy as np, skate
        skate.init(num_cpus=1, object_store_memory=8 * 2**20)
        view = skate.get(skate.put(np.full(2**17, 7)))
        wait, release = os.pipe()
        if (child := os.fork()) == 0:
            os.read(wait, 1)
            os._exit(0 if (view == 7).all() else 1)
        del view
        for _ in range(10):
            refs = [skate.put(np.zeros(2**17)) for _ in range(8)]
            time.sleep(0.03)
        os.write(release, b"x")
        print(os.waitpid(child, 0)[1])
    """
    assert run_script(tmp_path, source, command=(sys.executable, "-Wignore")).stdout == "0\n"
