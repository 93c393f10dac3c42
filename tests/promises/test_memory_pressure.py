"""When workers outgrow `memory_limit`, the least work is lost and the error says who used the memory."""

import time

import numpy as np
import pytest

import skate
from probes import Counter, Gate, MiB, echo, stays_pending
from skate.exceptions import OutOfMemoryError, RayError
from support import is_gone, until


@pytest.fixture(autouse=True)
def tight_memory(start):
    start(num_cpus=4, memory_limit=400 * MiB)


@skate.remote
def glutton(megabytes, gate, journal=None):
    if journal:
        journal.write()
    ballast = b"x" * (megabytes * MiB)
    gate.hold()
    return len(ballast) // MiB


def test_newest_task_is_stopped_and_retried_once_it_has_room(gate, journal):
    older = glutton.remote(220, gate)
    (older_pid,) = gate.arrivals(1)
    newer = glutton.remote(230, gate, journal)
    journal.wait_for(1)
    until(lambda: skate.available_resources()["CPU"] == 3)
    # Retried beside the older task, it would only be stopped again.
    assert stays_pending(older, newer)
    assert len(journal.read()) == 1
    assert not is_gone(older_pid)
    gate.open()
    assert skate.get([older, newer], timeout=30) == [220, 230]
    assert len(journal.read()) == 2


def test_retryable_task_is_stopped_before_a_newer_one_that_is_not(gate, tmp_path):
    older = glutton.remote(220, gate)
    (older_pid,) = gate.arrivals(1)
    newer_gate = Gate(tmp_path / "newer")
    newer = glutton.options(max_retries=0).remote(230, newer_gate)
    until(lambda: is_gone(older_pid))
    newer_gate.open()
    assert skate.get(newer, timeout=30) == 230
    gate.open()
    assert skate.get(older, timeout=30) == 220


def test_tasks_that_only_fit_one_at_a_time_all_finish():
    @skate.remote
    def brief_glutton(number):
        ballast = b"x" * (220 * MiB)
        time.sleep(0.5)
        return number, len(ballast)

    assert skate.get([brief_glutton.remote(n) for n in range(6)], timeout=100) == [(n, 220 * MiB) for n in range(6)]


def test_task_that_never_fits_gets_an_error_that_names_the_largest_users(gate):
    @skate.remote
    class Cache:
        def __init__(self):
            self.ballast = b"x" * (100 * MiB)

    cache = Cache.remote()
    skate.get(cache.__ray_ready__.remote())
    with pytest.raises(OutOfMemoryError) as caught:
        skate.get(glutton.remote(420, gate), timeout=60)
    assert "glutton" in str(caught.value)
    assert "Cache" in str(caught.value)
    assert skate.get([cache.__ray_ready__.remote(), echo.remote(True)]) == [True, True]


def test_actor_that_outgrows_the_limit_is_told_why(gate):
    def grow():
        ballast = b"x" * (450 * MiB)
        gate.hold()
        return len(ballast)

    with pytest.raises(RayError, match=r"(?is)Counter.*memory|memory.*Counter"):
        skate.get(Counter.remote().call.remote(grow), timeout=60)


def test_reading_one_shared_array_is_not_counted_against_each_reader(gate):
    @skate.remote(max_retries=0)
    def read(array):
        total = array.sum()
        gate.hold()
        return total

    ref = skate.put(np.ones(150 * MiB, "u1"))
    readers = [read.remote(ref) for _ in range(4)]
    gate.arrivals(4)
    assert skate.wait(readers, timeout=1.5)[0] == []
    gate.open()
    assert skate.get(readers) == [150 * MiB] * 4
