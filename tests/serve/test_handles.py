"""Calling deployments from Python, and composing them."""

import asyncio
import gc
import os
import threading

import numpy as np
import psutil
import pytest
from starlette.requests import Request

import skate
from serve.harness import fetch
from skate import serve
from skate.exceptions import RayTaskError
from skate.serve.exceptions import RayServeException, RequestCancelledError
from support import until


class Picky(Exception):
    def __init__(self, code, *, why):
        super().__init__(f"{code}: {why}")
        self.code = code


@serve.deployment
class Tool:
    def __call__(self, function, *args, **kwargs):
        return function(*args, **kwargs)

    async def on_loop(self, function, *args):
        return await function(*args)

    def count(self, limit, notes=None):
        try:
            for number in range(limit):
                if notes:
                    notes.add("made")
                yield number if notes is None else bytes(2**16)
            raise KeyError("past the end")
        finally:
            if notes:
                notes.add("closed")


@pytest.fixture(scope="module")
def tool(served):
    return serve.run(Tool.bind(), name="tool", route_prefix=None)


async def hang(notes):
    notes.add("began")
    try:
        await notes.arrival("go")
    except asyncio.CancelledError:
        notes.add("cancelled")
        raise


def test_a_replica_is_not_let_block_the_loop_that_would_get_the_reply(tool):
    async def wait():
        return tool.remote(abs, -2).result()

    with pytest.raises(RuntimeError, match="await response"):
        tool.on_loop.remote(wait).result()


def test_a_handle_works_in_a_driver_a_loop_and_a_task(tool):
    async def main():
        # A notebook runs each cell on a loop, as here.
        assert tool.remote(abs, -2).result() == skate.get(tool.remote(abs, -2)) == 2
        assert next(tool.options(stream=True).count.remote(1)) == 0
        return await asyncio.gather(tool.remote(abs, -2), tool.options(method_name="__call__").remote(abs, -3))

    assert tool.remote(abs, -1).result() == 1
    assert asyncio.run(main()) == [2, 3]
    assert skate.get(skate.remote(lambda handle: handle.remote(abs, -4).result()).remote(tool)) == 4
    assert serve.get_deployment_handle("Tool", "tool").remote(dict, a=5).result() == {"a": 5}


def test_get_takes_responses(tool):
    assert skate.get(tool.remote(abs, -1)) == 1
    assert skate.get([tool.remote(abs, -1), tool.remote(abs, -2)]) == [1, 2]


def test_arguments_are_copied_at_the_call(tool):
    array = np.ones(3_000_000)
    response = tool.remote(lambda array: array + 1, array)
    array[:] = 0
    assert response.result().sum() == 6_000_000
    assert response.result() is response.result()


def test_responses_and_refs_are_resolved_as_arguments(tool):
    first = tool.remote(abs, -2)
    assert tool.remote(pow, first, exp=skate.put(3)).result() == 8
    assert first.result() == 2
    with pytest.raises(ZeroDivisionError):
        tool.remote(abs, tool.remote(divmod, 1, 0)).result()
    with pytest.raises(TypeError, match="argument of its own"):
        tool.remote(sum, [first])


def test_refs_inside_values_cross_and_are_freed(tool):
    def free():
        return skate.available_resources()["object_store_memory"]

    def collect():
        return gc.collect() >= 0 and tool.remote(gc.collect).result() >= 0

    until(lambda: collect() and free() > skate.cluster_resources()["object_store_memory"] - 2**20)  # of earlier tests
    before = free()
    inner = tool.remote(lambda refs: [skate.put(skate.get(refs[0]) + 1)], [skate.put(np.ones(2**20))])
    assert tool.remote(lambda refs: skate.get(refs[0]).sum(), inner).result() == 2**21
    assert skate.get(inner.result()[0]).sum() == 2**21
    assert free() < before
    del inner
    until(lambda: collect() and free() == before)


def test_large_values_cross_through_the_store_and_are_freed_even_if_sent_back(url, notes, later):
    def free():
        return skate.available_resources()["object_store_memory"]

    @serve.deployment(max_ongoing_requests=1)
    async def double(value):
        if isinstance(value, Request):
            notes.add("began")
            return await notes.arrival("go")
        return value * 2

    handle, before = serve.run(double.bind()), free()
    occupant = later(fetch)
    notes.wait("began")
    response = handle.remote(handle.remote(np.ones(2**20)))
    until(lambda: free() < before)
    with pytest.raises(TimeoutError):  # meanwhile the full replica sends it back
        response.result(timeout_s=0.5)
    notes.add("go")
    assert occupant.result()[0] == 200
    response.result()[0] = 0
    assert response.result().sum() == 4 * (2**20 - 1)
    del response
    until(lambda: gc.collect() >= 0 and free() >= before)


def test_a_leaving_replica_stays_until_its_result_has_been_handed_over(url, notes):
    class Ponderous:
        """The replica's loop pickles it for the store, and then another thread copies it for the caller."""

        def __reduce__(self):
            if threading.current_thread().name != "skate-serve-replica":
                notes.add("copying")
                notes.wait("go")
            return Ponderous, ()

    handle = serve.run(Tool.bind())
    response = handle.remote(lambda: [bytes(2**21), Ponderous()])
    (pid,) = notes.wait("copying")
    serve.run(Tool.bind())
    with pytest.raises(psutil.TimeoutExpired):
        psutil.Process(int(pid)).wait(1)
    notes.add("go")
    assert len(response.result()[0]) == 2**21


def test_an_exception_keeps_its_class_fields_and_traceback(tool):
    def refuse():
        raise Picky(7, why="no")

    def refuse_awkwardly():
        raise ValueError(threading.Lock())

    with pytest.raises(Picky, match="in refuse") as caught:
        tool.remote(refuse).result()
    assert isinstance(caught.value, RayTaskError)
    assert caught.value.code == 7
    with pytest.raises(RayTaskError, match="ValueError: <unlocked"):
        tool.remote(refuse_awkwardly).result()
    with pytest.raises(RuntimeError, match="StopIteration"):
        tool.remote(next, iter(())).result()
    with pytest.raises(TypeError, match="pickle"):
        tool.remote(threading.Lock).result()


def test_mistakes_are_named(tool):
    with pytest.raises(RayServeException, match=r"no method 'cuont'. Did you mean 'count'"):
        tool.cuont.remote().result()
    with pytest.raises(TypeError, match=r"is a generator. Use .options\(stream=True\)"):
        tool.count.remote(1).result()
    with pytest.raises(TypeError, match="is not a generator"):
        next(tool.options(stream=True).remote(abs, 1))
    with pytest.raises(RayServeException, match=r"no application 'tol'. Did you mean 'tool'"):
        serve.get_app_handle("tol")
    with pytest.raises(RayServeException, match="no deployment 'Tol'"):
        serve.get_deployment_handle("Tol", "tool")
    with pytest.raises(RayServeException, match="does not exist"):
        serve.handle.DeploymentHandle("a", "b").remote().result()


def test_a_stream_gives_its_items_and_then_its_error(tool):
    async def main():
        items = tool.count.options(stream=True).remote(2)
        return [await anext(items), await anext(items)]

    seen = []
    with pytest.raises(KeyError, match="past the end"):
        seen += tool.options(stream=True).count.remote(3000)
    assert seen == list(range(3000))
    assert asyncio.run(main()) == [0, 1]


def test_a_stream_stays_near_its_reader_and_ends_when_dropped(tool, notes):
    items = tool.options(stream=True).count.remote(10**9, notes)
    for _ in range(50):
        next(items)
    del items
    notes.wait("closed")
    assert len(notes["made"]) < 70


def test_a_timeout_leaves_the_request_running(tool, notes):
    response = tool.on_loop.remote(hang, notes)
    with pytest.raises(TimeoutError):
        response.result(timeout_s=0.01)
    notes.add("go")
    assert response.result() is None


def test_cancelling_reaches_the_requests_that_a_request_made(tool, notes):
    response = tool.remote(lambda: tool.on_loop.remote(hang, notes).result())
    notes.wait("began")
    response.cancel()
    with pytest.raises(RequestCancelledError):
        response.result()
    notes.wait("cancelled")


def test_a_cancelled_request_that_was_queued_never_runs(tool, notes):
    busy = [tool.on_loop.remote(hang, notes) for _ in range(5)]
    queued = tool.remote(notes.add, "ran")
    queued.cancel()
    with pytest.raises(RequestCancelledError):
        queued.result()
    notes.add("go")
    assert skate.get([*busy, tool.remote(abs, 1)])[-1] == 1
    assert not notes["ran"]


def test_synchronous_calls_overlap(tool, notes):
    def meet():
        notes.add("here")
        return len(notes.wait("here", 3))

    assert skate.get([tool.remote(meet) for _ in range(3)]) == [3, 3, 3]


def test_a_replica_knows_itself_and_its_request(tool):
    def ask():
        context = serve.get_replica_context()
        return context.app_name, context.deployment, type(context.servable_object).__name__, serve.get_request_id()

    response = tool.remote(lambda: serve.get_deployment_handle("Tool").remote(ask).result())
    assert response.result() == ("tool", "Tool", "Tool", response.request_id)
    with pytest.raises(RayServeException, match="inside a deployment"):
        serve.get_replica_context()


def test_three_deployments_compose_on_two_cpus(url):
    @serve.deployment
    class Adder:
        def __init__(self, amount):
            self.amount = amount

        def __call__(self, number):
            return number + self.amount

    @serve.deployment
    class Chain:
        async def __init__(self, first, others):
            self.first, self.others = first, others
            self.base = await first.remote(0)

        async def __call__(self, request):
            total = self.first.remote(self.base + await request.json())
            for handle in self.others["steps"]:
                total = handle.remote(total)
            return await total

    one = Adder.bind(1)
    serve.run(Chain.bind(one, {"steps": [Adder.bind(10), one]}))
    assert fetch("/", "100") == (200, "113")
    assert list(serve.status().applications["default"].deployments) == ["Adder", "Adder_1", "Chain"]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_replica_that_another_caller_keeps_busy_is_passed_over(url, notes, later, is_async):
    def work(request):
        if request is None:
            notes.add("began")
            notes.wait("go")
        return os.getpid()

    async def blocking(request):
        return work(request)

    handle = serve.run(serve.deployment(blocking if is_async else work, num_replicas=2).bind())
    slow = handle.remote(None)
    (busy,) = notes.wait("began")
    others = {fetch()[1] for _ in range(20)}
    notes.add("go")
    assert len(others) == 1
    assert others != {busy} == {str(slow.result())}


def test_the_limit_on_ongoing_requests_holds_across_callers(url, later):
    @serve.deployment(num_replicas=2, max_ongoing_requests=2)
    class Counter:
        ongoing = 0

        async def __call__(self, request):
            self.ongoing = seen = self.ongoing + 1
            await asyncio.sleep(0.005)
            self.ongoing -= 1
            return seen

    handle = serve.run(Counter.bind())
    replies = [later(fetch) for _ in range(100)]
    seen = skate.get([handle.remote(None) for _ in range(100)]) + [int(reply.result()[1]) for reply in replies]
    assert max(seen) == 2


def test_retired_spellings_work(served):
    @serve.deployment(max_concurrent_queries=7, version="1")
    def old(request):
        return "old"

    async def twice():
        return await (await old.get_handle(sync=False).remote(None))

    serve.start(detached=True)
    old.deploy()
    assert old.max_ongoing_requests == 7
    assert fetch("/old") == (200, "old")
    assert skate.get(old.get_handle().remote(None)) == asyncio.run(twice()) == "old"
    serve.run(old.options(route_prefix="/moved").bind(), name="old", host="127.0.0.1")
    assert (fetch("/old")[0], fetch("/moved")[0]) == (404, 200)
    serve.delete("old")
