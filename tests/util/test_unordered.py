import itertools

import pytest

import skate
from skate.util import as_completed, map_unordered
from skate.util.queue import Queue

pytestmark = pytest.mark.conformance


@skate.remote
def invert(number):
    return 1 / number


def test_as_completed_yields_values_or_refs(either):
    refs = [invert.remote(1), invert.remote(2)]
    assert sorted(as_completed(refs)) == [0.5, 1]
    assert set(as_completed(refs, yield_obj_refs=True)) == set(refs)


@pytest.mark.parametrize("backpressure_size", [None, 2])
def test_a_slow_item_does_not_hold_up_the_rest(cluster, backpressure_size):
    gate = Queue()
    task = skate.remote(lambda item: gate.get() if item == "slow" else item)
    results = map_unordered(task, ["slow", 1, 2], backpressure_size=backpressure_size)
    assert {next(results), next(results)} == {1, 2}
    gate.put("late")
    assert list(results) == ["late"]


def test_backpressure_bounds_what_is_read(either):
    numbers = itertools.count(1)
    assert 0 < next(map_unordered(invert, numbers, backpressure_size=3)) <= 1
    assert next(numbers) == 4


def test_errors_are_raised_unless_refs_are_asked_for(either):
    with pytest.raises(ZeroDivisionError):
        list(map_unordered(invert, [0]))
    [ref] = map_unordered(invert, [0], yield_obj_refs=True)
    assert isinstance(ref, skate.ObjectRef)
