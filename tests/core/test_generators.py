import asyncio
import os

import numpy as np
import pytest

import skate
from probes import call, echo, fail, free, held, stays_pending, stored_bytes
from skate.exceptions import ActorDiedError, RayError, WorkerCrashedError
from support import until

pytestmark = [pytest.mark.conformance, pytest.mark.usefixtures("cluster")]


@skate.remote
def count(limit):
    yield from range(limit)


@skate.remote
def paused(gate):
    yield "before"
    gate.hold()
    yield "after"


def recorded(journal, limit):
    for _ in range(limit):
        yield journal.write()


@skate.remote
class Source:
    def recorded(self, journal, limit):
        yield from recorded(journal, limit)


@skate.remote
class AsyncSource:
    async def recorded(self, journal, limit):
        for item in recorded(journal, limit):
            yield item


MAKERS = pytest.mark.parametrize(
    "make",
    [lambda: skate.remote(recorded), lambda: Source.remote().recorded, lambda: AsyncSource.remote().recorded],
    ids=["task", "actor", "async actor"],
)


@pytest.mark.parametrize("limit", [0, 1, 3000])
def test_yield_makes_a_stream_of_refs(limit):
    stream = count.remote(limit)
    assert isinstance(stream, skate.ObjectRefGenerator)
    assert skate.get(list(stream)) == list(range(limit))
    assert stream.is_finished()
    assert list(stream) == []


@MAKERS
def test_tasks_and_both_kinds_of_actor_stream(journal, make):
    assert skate.get(list(make().remote(journal, 3))) == [1, 2, 3]


def test_items_arrive_while_the_task_runs(gate):
    stream = paused.remote(gate)
    until(stream.next_ready)
    assert skate.get(echo.remote(next(stream))) == "before"
    assert not stream.next_ready()
    assert not stream.is_finished()
    assert stays_pending(stream.completed())
    gate.open()
    assert skate.get([next(stream), stream.completed()]) == ["after", None]


def test_async_for_leaves_the_event_loop_free(gate):
    async def main():
        asyncio.get_running_loop().call_later(0.2, gate.open)
        return [await ref async for ref in paused.remote(gate)]

    assert asyncio.run(main()) == ["before", "after"]


def test_wait_counts_a_stream_with_an_item_as_ready(gate):
    stream, late = paused.remote(gate), held.remote(gate)
    assert skate.wait([late, stream]) == ([stream], [late])
    assert skate.get(next(stream)) == "before"
    assert stays_pending(stream)
    gate.open()
    assert skate.get(next(stream)) == "after"
    assert skate.wait([stream], timeout=20) == ([stream], [])
    assert list(stream) == []


def test_exception_arrives_through_one_last_ref():
    @skate.remote
    def broken():
        yield 1
        raise KeyError("midway")

    stream = broken.remote()
    first, last = stream
    assert skate.get([first, stream.completed()]) == [1, None]
    with pytest.raises(KeyError, match="midway"):
        skate.get(last)


def test_failed_input_is_the_only_item():
    (only,) = count.remote(fail.remote("upstream"))
    with pytest.raises(ValueError, match="upstream"):
        skate.get(only)


@skate.remote
def crashing(journal):
    attempt = journal.write()
    for number in range(5):
        if (attempt, number) == (1, 3):
            os._exit(1)
        yield number


def test_retry_repeats_no_item(journal):
    assert skate.get(list(crashing.remote(journal))) == [0, 1, 2, 3, 4]
    assert len(journal.read()) == 2


def test_crash_without_retries_keeps_the_items_so_far(journal):
    *items, last = crashing.options(max_retries=0).remote(journal)
    assert skate.get(items) == [0, 1, 2]
    with pytest.raises(WorkerCrashedError):
        skate.get(last)


def test_actors_death_ends_its_stream(journal):
    source = Source.remote()
    stream = source.recorded.options(_generator_backpressure_num_objects=1).remote(journal, 100)
    assert skate.get(next(stream)) == 1
    skate.kill(source)
    with pytest.raises(ActorDiedError):
        skate.get(list(stream)[-1])


def test_integer_num_returns_gives_separate_refs():
    assert skate.get(count.options(num_returns=3).remote(3)) == [0, 1, 2]
    with pytest.raises(RayError, match="3"):
        skate.get(count.options(num_returns=3).remote(2))


@MAKERS
def test_back_pressure_keeps_the_producer_close(journal, make):
    stream = make().options(_generator_backpressure_num_objects=2).remote(journal, 10)
    for taken in range(2):
        journal.wait_for(taken + 2)
        assert stays_pending(stream.completed())
        assert len(journal.read()) == taken + 2
        assert skate.get(next(stream)) == taken + 1
    assert skate.get(list(stream)) == list(range(3, 11))


def test_without_back_pressure_the_producer_runs_ahead():
    stream = count.remote(100)
    assert skate.get(stream.completed(), timeout=20) is None
    assert len(list(stream)) == 100


def test_dropped_stream_frees_its_items_and_its_producer():
    @skate.remote(_generator_backpressure_num_objects=3)
    def arrays():
        for _ in range(20):
            yield np.ones(100_000)

    stream = arrays.remote()
    assert skate.get(next(stream)).sum() == 100_000
    del stream
    until(lambda: stored_bytes() == 0 and free("CPU") == 2)


def test_task_that_reads_a_stream_lends_its_cpus():
    reader = call.options(num_cpus=2).remote(lambda: skate.get(list(count.remote(3))))
    assert skate.get(reader, timeout=20) == [0, 1, 2]


def test_stream_cannot_be_passed_on():
    with pytest.raises(TypeError, match="ObjectRefGenerator"):
        echo.remote(count.remote(1))


def test_completed_raises_when_the_worker_was_lost():
    @skate.remote(max_retries=0)
    def crash():
        yield 1
        os._exit(1)

    with pytest.raises(WorkerCrashedError):
        skate.get(crash.remote().completed())
