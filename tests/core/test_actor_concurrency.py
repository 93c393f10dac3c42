import asyncio
import threading

import pytest

import skate
from probes import Counter, echo, fail, stays_pending

pytestmark = [pytest.mark.conformance, pytest.mark.usefixtures("cluster")]


@skate.remote
class Waiter:
    async def hold(self, gate):
        await gate.hold_async()
        return 0


def test_one_call_runs_at_a_time_on_the_main_thread(gate):
    counter = Counter.remote()
    refs = [counter.hold.remote(gate) for _ in range(2)]
    gate.arrivals(1)
    assert stays_pending(*refs)
    assert len(gate.arrivals()) == 1
    gate.open()
    assert skate.get(counter.call.remote(lambda: threading.current_thread() is threading.main_thread()))


@pytest.mark.parametrize("kind", [Counter, Waiter], ids=["threaded", "async"])
def test_max_concurrency_is_reached_and_not_passed(gate, kind):
    actor = kind.options(max_concurrency=3).remote()
    refs = [actor.hold.remote(gate) for _ in range(7)]
    gate.arrivals(3)
    assert stays_pending(*refs)
    assert len(gate.arrivals()) == 3
    gate.open()
    assert skate.get(refs) == [0] * 7


def test_async_actor_runs_a_thousand_calls_at_once():
    @skate.remote
    class Crowd:
        def __init__(self):
            self.present = self.most = 0
            self.full = asyncio.Event()

        async def join(self):
            self.present += 1
            self.most = max(self.most, self.present)
            if self.present == 1000:
                asyncio.get_running_loop().call_later(0.2, self.full.set)
            await self.full.wait()
            self.present -= 1
            return self.most

    crowd = Crowd.remote()
    assert max(skate.get([crowd.join.remote() for _ in range(1100)], timeout=30)) == 1000


def test_one_async_method_puts_every_method_on_the_event_loop():
    @skate.remote
    class Mixed:
        def __init__(self):
            self.event = asyncio.Event()

        async def wait(self):
            await self.event.wait()
            return id(asyncio.get_running_loop())

        def release(self):
            self.event.set()
            return id(asyncio.get_running_loop())

    actor = Mixed.remote()
    waiting, releasing = skate.get([actor.wait.remote(), actor.release.remote()], timeout=20)
    assert waiting == releasing


@pytest.mark.not_on_ray("Ray starts an async or threaded actor's calls in any order")
def test_async_calls_start_in_order():
    @skate.remote
    class Numberer:
        count = 0

        async def next(self):
            self.count += 1
            mine = self.count
            await asyncio.sleep(0)
            return mine

    actor = Numberer.remote()
    assert skate.get([actor.next.remote() for _ in range(2000)]) == list(range(1, 2001))


def test_async_method_awaits_tasks_errors_and_its_own_actor():
    @skate.remote
    class Relay:
        async def inner(self):
            return "inner"

        async def outer(self):
            me = skate.get_runtime_context().current_actor
            return await asyncio.gather(echo.remote("task"), me.inner.remote())

        async def broken(self):
            return await fail.remote()

    relay = Relay.remote()
    with pytest.raises(ValueError, match="it broke"):
        skate.get(relay.broken.remote())
    assert skate.get(relay.outer.remote(), timeout=20) == ["task", "inner"]


def test_background_coroutine_runs_between_calls(gate, journal):
    @skate.remote
    class Daemon:
        async def start(self):
            self.job = asyncio.create_task(self.work())

        async def work(self):
            await gate.hold_async()
            journal.write("done")

    daemon = Daemon.remote()
    skate.get(daemon.start.remote())
    gate.open()
    assert journal.wait_for(1) == ["done"]


class ThreadedServer:
    @skate.method(concurrency_group="io")
    def download(self, gate):
        gate.hold()

    def ping(self):
        return "pong"


class AsyncServer(ThreadedServer):
    @skate.method(concurrency_group="io")
    async def download(self, gate):
        await gate.hold_async()


@pytest.mark.parametrize("cls", [ThreadedServer, AsyncServer])
def test_full_concurrency_group_holds_up_only_its_own_calls(gate, cls):
    server = skate.remote(cls, concurrency_groups={"io": 2, "spare": 1}).remote()
    downloads = [server.download.remote(gate) for _ in range(3)]
    gate.arrivals(2)
    in_full_group = server.ping.options(concurrency_group="io").remote()
    elsewhere = [server.ping.remote(), server.ping.options(concurrency_group="spare").remote()]
    assert skate.get(elsewhere, timeout=20) == ["pong", "pong"]
    assert stays_pending(in_full_group)
    assert len(gate.arrivals()) == 2
    gate.open()
    assert skate.get([*downloads, in_full_group]) == [None, None, None, "pong"]


def test_undeclared_concurrency_group_is_refused():
    with pytest.raises(ValueError, match="'io'"):
        skate.remote(ThreadedServer).remote()
    with pytest.raises(ValueError, match="'io'"):
        Counter.remote().add.options(concurrency_group="io")
