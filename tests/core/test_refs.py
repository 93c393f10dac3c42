import asyncio
import concurrent.futures
import copy
import gc
import pickle
import weakref

import numpy as np
import pytest

import skate
from probes import call, echo, fail, held
from support import until

pytestmark = [pytest.mark.conformance, pytest.mark.usefixtures("cluster")]


def test_ref_is_a_hashable_value_with_a_hex_id():
    ref, other = skate.put(1), skate.put(1)
    (returned,) = skate.get(echo.remote([ref]))
    assert len({ref, returned, copy.deepcopy(ref), other}) == 2
    assert bytes.fromhex(ref.hex()) == ref.binary() != other.binary()
    assert ref.hex() in repr(ref)


def test_get_waits_for_a_librarys_own_kind_of_result():
    class Pending:
        def __skate_get__(self, timeout):
            return timeout

    assert skate.get(Pending(), timeout=3) == 3
    assert skate.get([Pending(), Pending()]) == [None, None]
    first, second = skate.get([Pending(), Pending()], timeout=3)
    assert 0 <= second <= first <= 3


def test_class_serves_in_annotations_and_isinstance():
    assert skate.ObjectRef[int].__origin__ is skate.ObjectID
    assert isinstance(echo.remote(), skate.ObjectRef)


@pytest.mark.parametrize("dumps", [pickle.dumps, skate.cloudpickle.dumps])
def test_ref_pickled_by_hand_keeps_its_value(dumps):
    pickled = dumps(skate.put(np.arange(100_000)))
    skate.get([echo.remote(np.zeros(100_000)) for _ in range(50)])
    assert skate.get(call.remote(lambda: skate.get(pickle.loads(pickled))[-1])) == 99_999
    assert skate.get(pickle.loads(pickled))[-1] == 99_999


def test_await_gives_values_and_errors():
    async def main():
        assert await asyncio.gather(echo.remote(1), skate.put(2)) == [1, 2]
        with pytest.raises(ValueError, match="it broke"):
            await fail.remote()

    asyncio.run(main())


def test_await_leaves_the_event_loop_free(gate):
    async def main():
        ref = held.remote(gate, "late")
        asyncio.get_running_loop().call_later(0.05, gate.open)
        return await ref

    assert asyncio.run(main()) == "late"


def test_giving_up_on_an_await_leaves_the_task_running(gate):
    ref = held.remote(gate, "late")
    with pytest.raises(asyncio.TimeoutError):
        asyncio.run(asyncio.wait_for(ref, 0.05))
    gate.open()
    assert skate.get(ref) == "late"


def test_future_gives_values_and_errors_without_the_ref(gate):
    good, bad = held.remote(gate, 1).future(), fail.remote().future()
    assert isinstance(good, concurrent.futures.Future)
    assert isinstance(bad.exception(20), ValueError)
    assert not good.done()
    gate.open()
    assert good.result(20) == 1


def test_done_callback_may_call_get(gate, journal):
    held.remote(gate, 1).future().add_done_callback(lambda done: journal.write(skate.get(echo.remote(done.result()))))
    gate.open()
    assert journal.wait_for(1) == [1]


def test_a_cancelled_future_is_let_go_and_its_waiters_are_told(gate):
    ref = held.remote(gate, 1)
    future = ref.future()
    assert future.cancel()
    assert concurrent.futures.wait([future], timeout=20).done == {future}
    weak, future = weakref.ref(future), None
    gc.collect()
    assert weak() is None
    gate.open()
    assert ref.future().result(20) == 1


def test_a_finished_future_does_not_keep_its_ref():
    ref = echo.remote(1)
    future, weak = ref.future(), weakref.ref(ref)
    del ref
    assert future.result(20) == 1
    until(lambda: weak() is None)


def test_a_timeout_of_microseconds_ends(gate):
    ref = held.remote(gate, 1)
    for step in range(1, 2000):
        timeout = step % 40 * 1e-7 + 1e-7
        assert skate.wait([ref], timeout=timeout) == ([], [ref])
        with pytest.raises(TimeoutError):
            skate.get(ref, timeout=timeout)
        with pytest.raises(TimeoutError):
            next(skate.as_completed([ref], timeout=timeout * 10))
