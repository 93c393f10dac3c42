import functools
import os

import numpy as np
import pytest

import skate
from probes import call, echo, fail, held, stays_pending
from skate.exceptions import GetTimeoutError, RayError
from support import is_gone, until

pytestmark = [pytest.mark.conformance, pytest.mark.usefixtures("cluster")]


@skate.remote
def add(a, b):
    return a + b


def test_remote_works_bare_with_options_and_as_a_call():
    @skate.remote(num_cpus=0.5)
    def double(x):
        return 2 * x

    refs = [add.remote(1, b=2), double.remote(2), skate.remote(lambda: 5).remote(), skate.remote(abs).remote(-6)]
    assert skate.get(refs) == [3, 4, 5, 6]
    assert skate.get(skate.remote(functools.partial(pow, 2)).remote(3)) == 8


def test_tasks_run_side_by_side_in_other_processes(gate):
    refs = [held.remote(gate, number) for number in range(2)]
    assert len({os.getpid(), *gate.arrivals(2)}) == 3
    gate.open()
    assert skate.get(refs) == [0, 1]


def test_every_kind_of_parameter_is_passed():
    @skate.remote
    def collect(a, /, b=2, *rest, self=None, **others):
        return a, b, rest, self, others

    assert skate.get(collect.remote(1)) == (1, 2, (), None, {})
    assert skate.get(collect.remote(1, 3, 4, self=5, a=6)) == (1, 3, (4,), 5, {"a": 6})


def test_thousands_of_results_keep_their_order():
    assert skate.get([echo.remote(number) for number in range(5000)]) == list(range(5000))


def test_get_takes_empty_lists_and_repeats():
    ref = echo.remote(1)
    assert skate.get([]) == []
    assert skate.get([ref, ref]) == [1, 1]


def test_top_level_refs_are_awaited_and_replaced(gate):
    late = held.remote(gate, 1)
    total = add.remote(late, b=add.remote(late, skate.put(10)))
    assert stays_pending(total)
    gate.open()
    assert skate.get(total) == 12


def test_task_that_waits_for_an_input_holds_no_cpu(gate):
    late = held.remote(gate)
    waiting = [echo.remote(late) for _ in range(10)]
    assert skate.get(echo.remote("passed"), timeout=20) == "passed"
    assert stays_pending(*waiting)


def test_refs_inside_containers_stay_refs_and_are_not_awaited(gate):
    late = held.remote(gate, 1)
    assert skate.get(echo.remote({"inside": [late]}), timeout=20) == {"inside": [late]}


def test_returned_ref_stays_a_ref():
    inner = skate.get(call.remote(lambda: echo.remote(5)))
    assert isinstance(inner, skate.ObjectRef)
    assert skate.get(inner) == 5


def test_long_chain_resolves():
    ref = skate.put(0)
    for _ in range(3000):
        ref = add.remote(ref, 1)
    assert skate.get(ref) == 3000


@pytest.mark.not_on_ray("each link adds to Ray's traceback, so it takes minutes")
def test_failure_travels_down_a_long_chain(gate):
    ref = fail.remote(held.remote(gate, "at the root"))
    for _ in range(3000):
        ref = echo.remote(ref)
    gate.open()
    with pytest.raises(ValueError, match="at the root"):
        skate.get(ref)


def test_recursion_deeper_than_the_cpus_does_not_deadlock():
    @skate.remote
    def fibonacci(n):
        return n if n < 2 else sum(skate.get([fibonacci.remote(n - 1), fibonacci.remote(n - 2)]))

    assert skate.get(fibonacci.remote(8)) == 21


@pytest.mark.parametrize("length", [10, 500_000])
def test_arguments_are_copied_at_the_call(gate, length):
    items, array = [1], np.ones(length)
    ref = call.remote(lambda items, array, _: (items, array.sum()), items, array, held.remote(gate))
    items.append(2)
    array[:] = 0
    gate.open()
    assert skate.get(ref) == ([1], length)


def test_several_returns_give_a_ref_each():
    first, second = echo.options(num_returns=2).remote((1, np.ones(100_000)))
    assert skate.get(first) == 1
    assert skate.get(second).sum() == 100_000
    assert skate.get(echo.options(num_returns=1).remote((1, 2))) == (1, 2)


@pytest.mark.parametrize("returned", [(1, 2), (1, 2, 3, 4), 7])
def test_wrong_number_of_returns_fails_every_ref(returned):
    for ref in echo.options(num_returns=3).remote(returned):
        with pytest.raises(RayError, match="3"):
            skate.get(ref)


def test_no_returns_gives_none_and_still_runs(journal):
    assert call.options(num_returns=0).remote(journal.write, "ran") is None
    assert journal.wait_for(1) == ["ran"]


def test_task_runs_although_its_ref_is_dropped(gate, journal):
    call.remote(journal.write, held.remote(gate, "ran"))
    gate.open()
    assert journal.wait_for(1) == ["ran"]


def test_options_leave_the_original_alone():
    assert len(echo.options(num_returns=2).options(num_cpus=0.5).remote("ab")) == 2
    assert skate.get(echo.remote("ab")) == "ab"


def test_get_timeout_leaves_the_task_running(gate):
    ref = held.remote(gate, 1)
    for timeout in (0, 0.05):
        with pytest.raises(GetTimeoutError) as caught:
            skate.get([skate.put(0), ref], timeout=timeout)
        assert isinstance(caught.value, TimeoutError)
    gate.open()
    assert skate.get(ref) == 1
    assert skate.get(ref, timeout=0) == 1


def test_workers_are_reused():
    assert len({skate.get(call.remote(os.getpid)) for _ in range(50)}) <= 4


def test_max_calls_retires_the_worker():
    pid = skate.remote(max_calls=2)(lambda: os.getpid())
    pids = skate.get([pid.remote() for _ in range(12)])
    assert max(map(pids.count, pids)) <= 2
    until(lambda: all(is_gone(pid) for pid in pids if pids.count(pid) == 2))


def test_redefined_function_runs_its_new_body():
    for number in range(3):

        @skate.remote
        def version(number=number):
            return number

        assert skate.get(version.remote()) == number
