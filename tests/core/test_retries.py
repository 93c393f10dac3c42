import os
import time

import numpy as np
import pytest

import skate
from probes import call, echo, free, held
from skate.exceptions import TaskTimeoutError, WorkerCrashedError
from support import is_gone, until

pytestmark = [pytest.mark.conformance, pytest.mark.usefixtures("cluster")]


@skate.remote
def crash_until(attempt, journal, value=None):
    if journal.write() < attempt:
        os._exit(1)
    return value


@skate.remote
def raise_until(attempt, journal, kind=KeyError):
    if (number := journal.write()) < attempt:
        raise kind(f"attempt {number}")
    return number


@pytest.mark.parametrize(("options", "runs"), [({}, 4), ({"max_retries": 0}, 1), ({"max_retries": 1}, 2)])
def test_crash_is_retried_as_often_as_allowed(journal, options, runs):
    with pytest.raises(WorkerCrashedError):
        skate.get(crash_until.options(**options).remote(100, journal))
    assert len(journal.read()) == runs


def test_minus_one_retries_without_limit(journal):
    assert skate.get(crash_until.options(max_retries=-1).remote(10, journal, "done")) == "done"


def test_retry_still_has_its_large_arguments(journal):
    by_value = crash_until.remote(3, journal, np.arange(200_000))
    np.testing.assert_array_equal(skate.get(by_value), np.arange(200_000))
    by_ref = crash_until.remote(6, journal, skate.put(np.arange(300_000)))
    np.testing.assert_array_equal(skate.get(by_ref), np.arange(300_000))


def test_tasks_queued_behind_a_crash_spend_no_retry(journal):
    once = echo.options(max_retries=0)
    before = [once.remote(number) for number in range(300)]
    crash = crash_until.remote(4, journal, "survived")
    after = [once.remote(number) for number in range(300)]
    assert skate.get([*before, crash, *after]) == [*range(300), "survived", *range(300)]


def test_exceptions_are_not_retried_by_default(journal):
    with pytest.raises(KeyError):
        skate.get(raise_until.remote(2, journal))
    assert len(journal.read()) == 1


def test_retry_exceptions_retries_until_success(journal):
    assert skate.get(raise_until.options(retry_exceptions=True).remote(4, journal)) == 4


def test_last_attempts_error_is_the_one_raised(journal):
    with pytest.raises(KeyError, match="attempt 3"):
        skate.get(raise_until.options(retry_exceptions=True, max_retries=2).remote(100, journal))


def test_list_retries_only_its_classes_and_their_subclasses(journal):
    picky = raise_until.options(retry_exceptions=[LookupError])
    with pytest.raises(OSError, match="attempt 1"):
        skate.get(picky.remote(3, journal, OSError))
    assert skate.get(picky.remote(4, journal, KeyError)) == 4


def test_timeout_stops_the_worker_and_is_not_retried(gate):
    with pytest.raises(TaskTimeoutError, match=r"(?s)held.*timeout_s(=| of )2\b") as caught:
        skate.get(held.options(timeout_s=2, retry_exceptions=True).remote(gate))
    assert isinstance(caught.value, TimeoutError)
    until(lambda: free("CPU") == 2)
    (pid,) = gate.arrivals()
    until(lambda: is_gone(pid))


def test_timeout_stops_a_task_that_never_releases_the_gil():
    with pytest.raises(TaskTimeoutError):
        skate.get(call.options(timeout_s=0.3).remote(lambda: sum(range(10**15))), timeout=20)


def test_timeout_counts_only_the_time_spent_running():
    ahead = call.options(num_cpus=2).remote(time.sleep, 1.5)
    assert skate.get([ahead, echo.options(timeout_s=1).remote("in time")]) == [None, "in time"]


def test_timeout_of_a_finished_task_does_not_stop_the_next():
    assert skate.get(echo.options(timeout_s=1).remote(1)) == 1
    assert skate.get([call.options(max_retries=0).remote(time.sleep, 1.5) for _ in range(2)]) == [None, None]
