import pytest

import skate
from probes import Gate, call, echo, fail, held
from skate.exceptions import GetTimeoutError
from support import until

pytestmark = [pytest.mark.conformance, pytest.mark.usefixtures("cluster")]


def test_both_lists_keep_the_input_order(gate):
    late = held.remote(gate)
    later = echo.remote(late)
    first, second = echo.remote(1), skate.put(2)
    assert skate.wait([later, second, late, first], num_returns=2) == ([second, first], [later, late])


@pytest.mark.not_on_ray("Ray chooses any of those that are ready")
def test_no_more_than_num_returns_are_ready():
    refs = [echo.remote(number) for number in range(5)]
    skate.get(refs)
    assert skate.wait(refs) == (refs[:1], refs[1:])
    assert skate.wait(refs, num_returns=3, fetch_local=False) == (refs[:3], refs[3:])


def test_failed_task_is_ready():
    ref = fail.remote()
    assert skate.wait([ref]) == ([ref], [])


def test_empty_list_gives_two_empty_lists():
    assert skate.wait([]) == ([], [])


def test_timeout_returns_what_is_ready(gate):
    late, early = held.remote(gate), skate.put(1)
    assert skate.wait([late, early], num_returns=2, timeout=0.2) == ([early], [late])


def test_zero_timeout_polls(gate):
    ref = held.remote(gate)
    assert skate.wait([ref], timeout=0) == ([], [ref])
    gate.open()
    until(lambda: skate.wait([ref], timeout=0) == ([ref], []))


@pytest.mark.one_node
def test_zero_timeout_sees_a_finished_ref_that_another_process_made():
    ref = echo.remote(1)
    skate.get(ref)
    assert skate.get(call.remote(lambda refs: skate.wait(refs, timeout=0), [ref])) == ([ref], [])


def test_bad_arguments_are_refused():
    ref = skate.put(1)
    with pytest.raises(ValueError, match="more than once"):
        skate.wait([ref, ref])
    for count in (0, 2):
        with pytest.raises(ValueError, match="num_returns"):
            skate.wait([ref], num_returns=count)
    for not_a_list_of_refs in (ref, (ref,), [1]):
        with pytest.raises(TypeError):
            skate.wait(not_a_list_of_refs)


def test_wait_loop_sees_each_result_once():
    pending, seen = [echo.remote(number) for number in range(1000)], []
    while pending:
        (ready,), pending = skate.wait(pending)
        seen.append(skate.get(ready))
    assert sorted(seen) == list(range(1000))


def test_as_completed_yields_in_order_of_completion(tmp_path):
    gates = [Gate(tmp_path / str(number)) for number in range(3)]
    refs = [held.options(num_cpus=0).remote(gate) for gate in gates]
    completed = skate.as_completed(refs)
    for number in (2, 0, 1):
        gates[number].open()
        assert next(completed) == refs[number]
    assert list(completed) == []


def test_as_completed_yields_each_ref_once_failed_or_not():
    refs = [fail.remote(), skate.put(1), *(echo.remote(number) for number in range(5000))]
    completed = list(skate.as_completed(iter(refs + refs[:5])))
    assert len(completed) == len(refs)
    assert set(completed) == set(refs)


def test_as_completed_times_out_after_what_was_ready(gate):
    early = skate.put(1)
    completed = skate.as_completed([held.remote(gate), early], timeout=0.5)
    assert next(completed) == early
    with pytest.raises(GetTimeoutError):
        next(completed)
