"""A worker's death costs no result, and a crash that cannot be retried says what happened."""

import contextlib
import ctypes
import os
import random
import signal
import time

import numpy as np
import pytest

import skate
from probes import Counter, call, echo, free, held
from skate.exceptions import TaskTimeoutError, WorkerCrashedError
from support import is_gone, until

pytestmark = pytest.mark.usefixtures("cluster")


def test_every_result_is_right_while_workers_are_killed_at_random():
    @skate.remote(max_retries=-1)
    def step(number, previous):
        time.sleep(0.0005)
        value = number + int(previous[1][0])
        return os.getpid(), np.full(10_000 if number % 7 == 0 else 1, value)

    rng = random.Random(0)
    refs, expected = [skate.put((None, [0]))], [0]
    for number in range(1, 5001):
        parent = rng.randrange(max(0, number - 100), number)
        refs.append(step.remote(number, refs[parent]))
        expected.append(number + expected[parent])

    killed = set()
    for ref in skate.as_completed(refs[1:], timeout=100):
        pid, _ = skate.get(ref)
        if rng.random() < 0.02 and pid not in killed:
            killed.add(pid)
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    assert len(killed) >= 10
    assert [set(array) for _, array in skate.get(refs)] == [{value} for value in expected]
    until(lambda: free("CPU") == 2)


@pytest.mark.parametrize(
    ("die", "named"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL"),
        (os.abort, "SIGABRT"),
        (lambda: os._exit(3), "exit code 3"),
        (lambda: os._exit(0), "exit code 0"),
    ],
)
def test_crash_names_the_function_and_how_it_ended(die, named):
    @skate.remote(max_retries=1)
    def fragile_step():
        die()

    with pytest.raises(WorkerCrashedError, match="fragile_step") as caught:
        skate.get(fragile_step.remote())
    assert named in str(caught.value)
    assert skate.get(echo.remote(1)) == 1


def test_segfault_shows_the_python_stack():
    def read_null_pointer():
        ctypes.string_at(0)

    with pytest.raises(WorkerCrashedError, match="SIGSEGV") as caught:
        skate.get(call.options(max_retries=0).remote(read_null_pointer))
    assert "read_null_pointer" in str(caught.value)
    assert os.path.basename(__file__) in str(caught.value)


@pytest.mark.parametrize("moment", ["reading arguments", "writing the result"])
def test_death_on_the_way_in_or_out_is_retried(journal, moment):
    def die_once():
        if journal.write() == 1:
            os._exit(1)
        return "survived"

    class DiesWhenUnpickled:
        def __reduce__(self):
            return die_once, ()

    class DiesWhenPickled:
        def __reduce__(self):
            return str, (die_once(),)

    ref = echo.remote(DiesWhenUnpickled()) if moment == "reading arguments" else call.remote(DiesWhenPickled)
    assert skate.get(ref) == "survived"
    assert len(journal.read()) == 2


def test_crash_is_seen_although_a_forked_child_lives_on():
    def fork_and_die():
        if os.fork() == 0:
            time.sleep(100)
        os._exit(3)

    with pytest.raises(WorkerCrashedError, match="exit code 3"):
        skate.get(call.options(max_retries=0).remote(fork_and_die), timeout=20)


def test_cluster_survives_the_fork_servers_death():
    os.kill(skate.get(call.remote(os.getppid)), signal.SIGKILL)
    fresh = skate.remote(max_calls=1)(lambda number: number)
    assert skate.get([fresh.remote(number) for number in range(6)], timeout=30) == list(range(6))


def test_children_of_a_crashed_task_stop_unless_their_results_are_wanted(gate):
    keeper = Counter.remote()
    child = held.options(num_cpus=0.25)

    def parent():
        unwanted, wanted = echo.remote(child.remote(gate)), child.remote(gate, "wanted")
        skate.get(keeper.__ray_call__.remote(lambda self, refs: setattr(self, "value", refs), [wanted]))
        gate.arrivals(2)
        os._exit(len([unwanted]))

    with pytest.raises(WorkerCrashedError):
        skate.get(call.options(max_retries=0).remote(parent))
    until(lambda: free("CPU") == 1.75)
    gate.open()
    assert skate.get(skate.get(keeper.__ray_call__.remote(lambda self: self.value))) == ["wanted"]


def test_a_timeout_spares_the_actors_that_earlier_tasks_made_in_that_worker():
    alone = call.options(runtime_env={"env_vars": {"ONE": "worker"}})
    actor, pid = skate.get(alone.remote(lambda: (Counter.remote(), os.getpid())))
    with pytest.raises(TaskTimeoutError):
        skate.get(alone.options(timeout_s=0.1).remote(time.sleep, 100))
    assert is_gone(pid)
    assert skate.get(actor.add.remote()) == 1
