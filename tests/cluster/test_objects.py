import numpy as np
import pytest

import skate
from clusters import Log, array, on, run, store_used
from skate.exceptions import ObjectStoreFullError
from support import until


def test_values_pass_between_any_two_nodes(nodes):
    values = [b"small", np.arange(5000), {"x": np.arange(3_000_001), "y": np.ones(7), "z": np.zeros(0)}]
    for value in values:
        there = run.options(**on(nodes.a)).remote(lambda value: value, value)
        beyond = run.options(**on(nodes.b)).remote(lambda value: value, there)
        np.testing.assert_equal(skate.get(beyond), value)


def test_a_large_function_and_a_large_exception_travel(nodes):
    table = np.arange(100_000)

    @skate.remote(resources={"a": 1})
    def fail():
        raise KeyError(table.tobytes()[:8], table)

    with pytest.raises(KeyError) as caught:
        skate.get(fail.remote())
    assert caught.value.args[1][-1] == 99_999


def test_a_ref_lives_for_as_long_as_any_node_holds_it(nodes):
    keeper = Log.options(**on(nodes.b)).remote()
    pass_on = run.options(**on(nodes.a))
    skate.get(pass_on.remote(lambda refs: skate.get(keeper.add.remote(refs)), [skate.put(np.arange(100_000))]))
    skate.get(pass_on.remote(lambda: skate.get(keeper.add.remote([skate.put(np.arange(200_000))]))))
    skate.get(pass_on.remote(lambda: None))
    assert [len(skate.get(refs[0])) for refs in skate.get(keeper.read.remote())] == [100_000, 200_000]
    assert store_used() > 0
    skate.shutdown()
    nodes.connect()
    until(lambda: store_used() == 0)


def test_every_store_empties_once_the_refs_are_dropped(nodes):
    first = array.options(**on(nodes.a)).remote(1, skate.put(np.ones(400_000)))
    second = array.options(**on(nodes.b)).remote(2, first)
    assert skate.get(second)[0] == 4
    del first, second
    until(lambda: store_used() == 0)


def test_waiting_without_fetching_leaves_the_value_where_it_is(nodes):
    made = array.options(**on(nodes.a)).remote(1)
    assert skate.wait([made], fetch_local=False)[0] == [made]
    one_copy = until(store_used)
    assert one_copy < 2 * 3_200_000
    assert skate.get(made)[0] == 1
    until(lambda: store_used() == 2 * one_copy)


def test_a_value_too_large_for_the_readers_store_is_an_error_there_and_safe_at_home(nodes):
    small = nodes.add_node(object_store_memory=2**20, object_spilling_quota=2**20)
    made = array.options(**on(nodes.a)).remote(7)
    with pytest.raises(ObjectStoreFullError):
        skate.get(run.options(**on(small)).remote(len, made))
    assert skate.get(made)[0] == 7


def test_copies_spill_like_other_objects(nodes):
    small = nodes.add_node(object_store_memory=4 * 2**20)
    made = [array.options(**on(nodes.a)).remote(number) for number in range(6)]
    assert skate.get(run.options(**on(small)).remote(lambda *arrays: [one[-1] for one in arrays], *made)) == [*range(6)]
