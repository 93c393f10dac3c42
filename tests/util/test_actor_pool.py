import asyncio

import pytest

import skate
from skate.util import ActorPool

pytestmark = [pytest.mark.conformance, pytest.mark.usefixtures("either")]


@skate.remote
class Divider:
    """Holds the value "held" until it is released."""

    def __init__(self):
        self.released = asyncio.Event()

    async def work(self, value):
        if value == "held":
            await self.released.wait()
            return value
        return 12 // value

    async def release(self):
        self.released.set()


def work(actor, value):
    return actor.work.remote(value)


def test_maps_return_every_result():
    pool = ActorPool([Divider.remote(), Divider.remote()])
    assert list(pool.map(work, [1, 2, 3, 4, 6])) == [12, 6, 4, 3, 2]
    assert sorted(pool.map_unordered(work, [1, 2, 3])) == [4, 6, 12]
    assert not pool.has_next()
    with pytest.raises(StopIteration):
        pool.get_next()


def test_a_slow_call_holds_up_only_its_own_actor():
    slow = Divider.remote()
    pool = ActorPool([slow, Divider.remote()])
    for value in ("held", 1, 2, 3):
        pool.submit(work, value)
    assert [pool.get_next_unordered(), pool.get_next_unordered()] == [12, 6]
    slow.release.remote()
    assert [pool.get_next(), pool.get_next()] == ["held", 4]


def test_a_map_leaves_earlier_results_to_be_taken():
    pool = ActorPool([Divider.remote()])
    pool.submit(work, 1)
    assert list(pool.map(work, [2])) == [6]
    assert list(pool.map_unordered(work, [3])) == [4]
    assert pool.get_next() == 12


def test_an_error_frees_its_actor():
    pool = ActorPool([Divider.remote()])
    pool.submit(work, 0)
    pool.submit(work, 1)
    with pytest.raises(ZeroDivisionError):
        pool.get_next()
    assert pool.get_next() == 12
    with pytest.raises(TypeError, match="must return"):
        pool.submit(lambda actor, value: None, 1)
    assert pool.has_free()
    assert not pool.has_next()


@pytest.mark.parametrize("take", [ActorPool.get_next, ActorPool.get_next_unordered])
def test_a_timeout_discards_the_result_only_if_asked(take):
    pool = ActorPool([Divider.remote()])
    pool.submit(work, "held")
    with pytest.raises(TimeoutError):
        take(pool, timeout=0.01)
    assert (pool.has_next(), pool.has_free()) == (True, False)
    with pytest.raises(TimeoutError, match="discarded"):
        take(pool, timeout=0, ignore_if_timedout=True)
    assert (pool.has_next(), pool.has_free()) == (False, True)


def test_actors_can_leave_and_join():
    pool = ActorPool([actor := Divider.remote()])
    assert pool.pop_idle() == actor
    assert pool.pop_idle() is None
    pool.submit(work, 1)
    with pytest.raises(RuntimeError, match="no actors"):
        pool.get_next()
    pool.push(actor)
    with pytest.raises(ValueError, match="already"):
        pool.push(actor)
    assert pool.get_next() == 12
