"""`@batch` and `@multiplexed`, alone on a loop and together in replicas."""

import asyncio
import os
import weakref

import numpy as np
import pandas as pd
import pytest

import skate
from serve.harness import fetch
from skate import serve
from skate.serve.exceptions import RayServeException


def together(*calls):
    async def main():
        return await asyncio.gather(*calls, return_exceptions=True)

    return asyncio.run(main())


def test_calls_are_gathered_up_to_the_size():
    sizes = []

    @serve.batch(max_batch_size=4, batch_wait_timeout_s=0.01)
    async def add(numbers, more):
        sizes.append(len(numbers))
        return np.add(numbers, more)

    calls = [add(n, more=10) if n % 2 else add(n, 20) for n in range(9)]
    assert together(*calls) == [20, 11, 22, 13, 24, 15, 26, 17, 28]
    assert sizes == [4, 4, 1]
    add.set_max_batch_size(2)
    add.set_batch_wait_timeout_s(1000)
    assert together(add(1, 1), add(2, 2)) == [2, 4]


def test_a_method_may_call_its_instance_anything():
    class Scaler:
        factor = 3

        @serve.batch
        async def scale(this, numbers):
            return [number * this.factor for number in numbers]

        @staticmethod
        @serve.batch
        async def factors(scalers):
            return [scaler.factor for scaler in scalers]

    scaler = Scaler()
    assert together(scaler.scale(1), scaler.scale(2), Scaler.factors(scaler)) == [3, 6, 3]


@pytest.mark.parametrize("results", [{1, 2}, pd.DataFrame({"a": [1, 2], "b": [3, 4]})], ids=["set", "table"])
def test_results_that_do_not_iterate_in_the_order_of_the_items_are_refused(results):
    @serve.batch
    async def wrong(items):
        return results

    assert [type(error) for error in together(wrong(1), wrong(2))] == [RayServeException] * 2


def test_each_instance_has_its_own_batches():
    class Scaler:
        def __init__(self, factor):
            self.factor = factor

        @serve.batch
        async def scale(self, numbers):
            return [number * self.factor for number in numbers]

    assert together(Scaler(2).scale(1), Scaler(3).scale(1)) == [2, 3]


@pytest.mark.parametrize("limit", [1, 3])
def test_batches_overlap_only_as_allowed(limit):
    ongoing = set()

    @serve.batch(max_batch_size=1, max_concurrent_batches=limit)
    async def overlap(items):
        ongoing.update(items)
        await asyncio.sleep(0.01)
        seen = len(ongoing)
        ongoing.difference_update(items)
        return [seen]

    assert max(together(*map(overlap, range(6)))) == limit


@pytest.mark.parametrize("isolate", [False, True])
def test_a_batch_that_raises_fails_all_unless_errors_are_isolated(isolate):
    @serve.batch(isolate_errors=isolate)
    async def invert(numbers):
        return [1 / number for number in numbers]

    kinds = [type(result) for result in together(*map(invert, [1, 2, 0, 4, 5]))]
    assert kinds == ([float, float, ZeroDivisionError, float, float] if isolate else [ZeroDivisionError] * 5)


def test_an_exception_among_the_results_fails_only_its_own_call():
    @serve.batch
    async def check(numbers):
        return [number or ValueError("zero") for number in numbers]

    assert list(map(repr, together(check(1), check(0), check(2)))) == ["1", "ValueError('zero')", "2"]


@pytest.mark.parametrize("results", [[1], None, "ab"])
def test_results_that_do_not_match_are_an_error(results):
    @serve.batch
    async def wrong(items):
        return results

    for error in together(wrong(1), wrong(2)):
        assert isinstance(error, RayServeException)
        assert "A batch of 2" in str(error)


def test_cancelled_calls_leave_the_others_and_the_last_ends_the_batch():
    async def main():
        began, go, log = asyncio.Event(), asyncio.Event(), []

        @serve.batch(max_batch_size=2, batch_wait_timeout_s=1000)
        async def hold(items):
            log.append(items)
            began.set()
            await go.wait()
            return items

        async def start(*items):
            tasks = [asyncio.create_task(hold(item)) for item in items]
            await asyncio.sleep(0)
            return tasks

        (await start("queued"))[0].cancel()
        abandoned = await start("a", "b")
        await began.wait()
        began.clear()
        dropped, kept = await start("c", "d")
        for task in abandoned:
            task.cancel()
        await began.wait()
        dropped.cancel()
        go.set()
        return await kept, log

    assert asyncio.run(main()) == ("d", [["a", "b"], ["c", "d"]])


def test_a_generator_streams_to_each_caller():
    @serve.batch
    async def count(limits):
        for number in range(max(limits)):
            yield [number if number < limit else StopIteration for limit in limits]

    async def take(limit, most=None):
        items = count(limit)
        return [await anext(items) for _ in range(most)] + [await items.aclose()] if most else [n async for n in items]

    assert together(take(2), take(300), take(300, most=1)) == [[0, 1], list(range(300)), [0, None]]


def test_misuse_is_refused_where_it_is_written():
    with pytest.raises(TypeError, match="async def"):
        serve.batch(lambda items: items)
    with pytest.raises(TypeError, match="async def"):
        serve.multiplexed(lambda id: id)
    with pytest.raises(ValueError, match="max_batch_size cannot be 0"):
        serve.batch(max_batch_size=0)
    with pytest.raises(ValueError, match="at least 1"):
        serve.multiplexed(max_num_models_per_replica=0)


def test_the_least_recently_used_model_is_dropped_before_the_next_loads():
    class Model:
        pass

    alive, loads = weakref.WeakValueDictionary(), []

    @serve.multiplexed(max_num_models_per_replica=2)
    async def load(id):
        loads.append(id + "".join(sorted(alive)))
        alive[id] = model = Model()
        return model

    async def main():
        for id in "abacab":
            await load(id)
            await asyncio.sleep(0)

    asyncio.run(main())
    assert loads == ["a", "ba", "ca", "ba"]


def test_a_load_is_shared_survives_its_first_caller_and_is_retried_after_a_failure():
    async def main():
        go, loads = asyncio.Event(), []

        @serve.multiplexed(max_num_models_per_replica=1)
        async def load(id):
            loads.append(id)
            await go.wait()
            return id * (1 // (len(loads) != 2))

        first, second, other = (asyncio.create_task(load(id)) for id in "aab")
        await asyncio.sleep(0)
        first.cancel()
        go.set()
        assert await second == "a"
        with pytest.raises(ZeroDivisionError):
            await other
        assert await load("b") == "b"
        with pytest.raises(ValueError, match="serve_multiplexed_model_id"):
            await load("")
        return loads

    assert asyncio.run(main()) == ["a", "b", "b"]


@serve.deployment(num_replicas=2, max_ongoing_requests=20)
class Fleet:
    def __init__(self, notes):
        self.notes = notes

    @serve.multiplexed(max_num_models_per_replica=2)
    async def load(self, id):
        self.notes.add("loads", id)
        await self.notes.arrival("loadable")
        return id.upper()

    @serve.batch(max_batch_size=4, batch_wait_timeout_s=0.05)
    async def predict(self, items):
        model = await self.load(serve.get_multiplexed_model_id())
        return [(model, item, len(items), os.getpid()) for item in items]

    async def __call__(self, item):
        return await self.predict(item if isinstance(item, int) else -1)


def test_requests_go_to_the_replica_that_has_their_model_and_batch_by_model(url, notes):
    handle = serve.run(Fleet.bind(notes))
    notes.add("loadable")
    handle.options(multiplexed_model_id="a").remote(0).result()
    wanted = [("abcd"[number % 4], number) for number in range(200)]
    results = skate.get([handle.options(multiplexed_model_id=id).remote(number) for id, number in wanted[:16]])
    results += skate.get([handle.options(multiplexed_model_id=id).remote(number) for id, number in wanted[16:]])
    assert [result[:2] for result in results] == [(id.upper(), number) for id, number in wanted]
    assert max(result[2] for result in results) == 4
    homes = {result[0]: result[3] for result in results}
    for id in "abcd" * 3:
        assert fetch(headers={"serve_multiplexed_model_id": id})[1] == f'["{id.upper()}",-1,1,{homes[id.upper()]}]'
    assert sorted(notes["loads"]) == list("abcd")


def test_batched_models_survive_cancelled_requests(url, notes):
    handle = serve.run(Fleet.bind(notes)).options(multiplexed_model_id="a")
    responses = [handle.remote(number) for number in range(12)]
    notes.wait("loads")
    for response in responses[:6]:
        response.cancel()
    notes.add("loadable")
    assert [response.result()[:2] for response in responses[6:]] == [("A", number) for number in range(6, 12)]
    assert notes["loads"] == ["a"]


@serve.deployment
class Sizes:
    @serve.batch(max_batch_size=32, batch_wait_timeout_s=1000)
    async def __call__(self, items):
        return [len(items)] * len(items)

    def change(self, size, wait_s):
        self.__call__.set_max_batch_size(size)
        self.__call__.set_batch_wait_timeout_s(wait_s)


@serve.deployment
class Caller:
    def __init__(self, sizes):
        self.sizes = sizes

    async def __call__(self, request):
        return await self.sizes.remote(None)


def test_batches_fill_even_through_another_deployment_unless_a_limit_is_stated(url, later):
    serve.run(Caller.bind(Sizes.bind()))
    assert {reply.result() for reply in [later(fetch) for _ in range(32)]} == {(200, "32")}
    sizes = serve.get_deployment_handle("Sizes", "default")
    sizes.change.remote(100, 1000).result()
    assert skate.get([sizes.remote(None) for _ in range(100)], timeout=30) == [100] * 100
    sizes = serve.run(Sizes.options(max_ongoing_requests=3).bind())
    sizes.change.remote(32, 0.05).result()
    assert max(skate.get([sizes.remote(None) for _ in range(12)])) <= 3
