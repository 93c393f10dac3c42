import asyncio
import os
import pickle
import sys
import threading
import traceback
import weakref

import numpy
import pytest

import skate
from skate import exceptions
from skate.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from support import run_script, until


@pytest.fixture(autouse=True)
def local(start):
    start(local_mode=True)


@skate.remote
def echo(value):
    return value


@skate.remote
def fail(error):
    raise error


@skate.remote
class Counter:
    def __init__(self, count=0):
        self.count = count + 0

    def add(self, amount=1):
        self.count += amount
        return self.count


@skate.remote
class Gate:
    def __init__(self):
        self.opened = asyncio.Event()
        self.waiting = 0

    async def wait(self, value=None):
        self.waiting += 1
        try:
            await self.opened.wait()
        finally:
            self.waiting -= 1
        return value

    def count(self):
        return self.waiting

    def open(self):
        self.opened.set()


def test_tasks_and_methods_run_on_the_calling_thread():
    def where(*_):
        return os.getpid(), threading.get_ident()

    assert skate.get(skate.remote(where).remote()) == where()
    assert skate.get(Counter.remote().__ray_call__.remote(where)) == where()


def test_breakpoint_stops_inside_a_task(tmp_path):
    (tmp_path / ".pdbrc").write_text("p 'secret is', secret\ncontinue\n")
    source = """
        import skate

        @skate.remote
        def task(secret):
            breakpoint()
            return secret

        skate.init(local_mode=True)
        print("got", skate.get(task.remote(42)))
    """
    output = run_script(tmp_path, source, env={"PYTHONBREAKPOINT": ""}).stdout
    assert "('secret is', 42)" in output
    assert "got 42" in output


def test_ctrl_c_in_a_task_reaches_the_driver():
    with pytest.raises(KeyboardInterrupt):
        fail.remote(KeyboardInterrupt())
    assert skate.get(echo.remote(1)) == 1


@pytest.mark.parametrize("size", [10, 100_000])
def test_values_are_copied(size):
    array = numpy.zeros(size)
    ref = skate.put(array)
    skate.get(skate.remote(lambda array: array.fill(1)).remote(array))
    assert not array.any()
    array.fill(2)
    skate.get(ref).fill(3)
    assert not skate.get(ref).any()


def test_only_top_level_refs_are_replaced():
    ref = skate.put(1)
    assert skate.get(echo.remote(value=ref)) == 1
    assert skate.get(echo.remote([ref])) == [ref]
    assert skate.get(pickle.loads(pickle.dumps(skate.put(2)))) == 2


def test_a_value_is_freed_with_its_last_ref():
    ref = weakref.ref(echo.remote(1))
    assert ref() is None


def test_what_a_cluster_could_not_send_is_refused():
    lock = threading.Lock()
    with pytest.raises(TypeError, match=r"value is a _thread\.lock"):
        echo.remote(lock)
    with pytest.raises(TypeError, match="variable lock"):
        skate.remote(lambda: lock.locked()).remote()


def test_errors_arrive_at_get_and_fail_dependent_tasks():
    ref = fail.remote(KeyError("missing"))
    for each in (ref, echo.remote(ref)):
        with pytest.raises(KeyError, match="raise error") as caught:
            skate.get(each)
        assert isinstance(caught.value, exceptions.RayTaskError)
        assert "skate/_local" not in "".join(traceback.format_exception(caught.value))


def test_an_error_that_nobody_reads_is_logged(caplog):
    with pytest.raises(KeyError):
        skate.get(echo.remote(fail.remote(KeyError("was read"))))
    fail.remote(KeyError("never read"))
    assert "never read" in caplog.text
    assert "was read" not in caplog.text


def test_exit_in_a_task_does_not_end_the_driver():
    with pytest.raises(exceptions.RayTaskError) as caught:
        skate.get(skate.remote(lambda: sys.exit(3)).remote())
    assert caught.value.cause.code == 3


def test_listed_exceptions_are_retried():
    attempts = []

    @skate.remote(max_retries=2)
    def flaky():
        attempts.append(None)
        raise KeyError

    flaky.options(retry_exceptions=[OSError]).remote()
    assert len(attempts) == 1
    flaky.options(retry_exceptions=[KeyError]).remote()
    assert len(attempts) == 4


def test_several_returns():
    assert skate.get(echo.options(num_returns=2).remote((1, 2))) == [1, 2]
    assert echo.options(num_returns=0).remote(1) is None
    with pytest.raises(ValueError, match="num_returns=3"):
        skate.get(echo.options(num_returns=3).remote((1, 2)))


def test_work_waits_for_an_async_actor():
    gate, counter = Gate.remote(), Counter.remote()
    late = echo.remote(gate.wait.remote(5))
    sums = [counter.add.remote(late), counter.add.remote(1)]
    assert skate.wait([late, *sums], timeout=0) == ([], [late, *sums])
    with pytest.raises(exceptions.GetTimeoutError):
        skate.get(late, timeout=0.01)
    gate.open.remote()
    assert skate.get(sums) == [5, 6]


def test_a_stalled_task_says_why(monkeypatch, caplog):
    monkeypatch.setattr("skate._local.engine.STALL_WARNING_S", 0.01)
    gate = Gate.remote()
    opener = threading.Thread(target=lambda: until(lambda: caplog.text) and gate.open.remote())
    opener.start()
    assert skate.get(skate.remote(lambda: skate.get(gate.wait.remote(1))).remote()) == 1
    opener.join()
    assert "its caller has yet to do" in caplog.text


def test_cancel_stops_coroutines_and_waiting_tasks():
    gate = Gate.remote()
    running = gate.wait.remote()
    waiting = echo.remote(running)
    until(lambda: skate.get(gate.count.remote()) == 1)
    for ref in (waiting, running):
        skate.cancel(ref)
        with pytest.raises(exceptions.TaskCancelledError):
            skate.get(ref)
    until(lambda: skate.get(gate.count.remote()) == 0)


def test_threaded_actors_overlap():
    @skate.remote(max_concurrency=2)
    class Meeting:
        def __init__(self):
            self.barrier = threading.Barrier(2)

        def join(self):
            return self.barrier.wait()

    meeting = Meeting.remote()
    assert sorted(skate.get([meeting.join.remote(), meeting.join.remote()])) == [0, 1]


def test_an_actor_may_call_itself():
    @skate.remote
    class Relay:
        def first(self):
            return skate.get_runtime_context().current_actor.second.remote()

        def second(self):
            return "second"

    assert skate.get(skate.get(Relay.remote().first.remote())) == "second"


def test_a_failed_constructor_kills_the_actor():
    with pytest.raises(exceptions.ActorDiedError, match="TypeError") as caught:
        skate.get(Counter.remote("text").add.remote())
    assert isinstance(caught.value.cause, TypeError)
    assert not caught.value.may_have_started


def test_a_restart_runs_the_constructor_again():
    counter = Counter.options(max_restarts=1).remote(10)
    counter.add.remote()
    skate.kill(counter, no_restart=False)
    assert skate.get(counter.add.remote()) == 11
    skate.kill(counter, no_restart=False)
    with pytest.raises(exceptions.ActorDiedError):
        skate.get(counter.add.remote())


def test_an_interrupted_call_is_retried_after_a_restart():
    gate = Gate.options(max_restarts=1, max_task_retries=1).remote()
    waiting = gate.wait.remote("again")
    until(lambda: skate.get(gate.count.remote()) == 1)
    skate.kill(gate, no_restart=False)
    gate.open.remote()
    assert skate.get(waiting) == "again"


@pytest.mark.parametrize("kind", [Counter, Gate])
def test_exit_actor(kind):
    actor = kind.remote()
    with pytest.raises(exceptions.ActorDiedError, match="exit_actor"):
        skate.get(actor.__ray_terminate__.remote())


def test_names_last_as_long_as_their_actors():
    counter = Counter.options(name="held").remote()
    Counter.options(name="detached", lifetime="detached").remote(7)
    assert Counter.options(name="held", get_if_exists=True).remote() == skate.get_actor("held") == counter
    with pytest.raises(exceptions.ActorAlreadyExistsError):
        Counter.options(name="held").remote()
    del counter
    with pytest.raises(ValueError, match="held"):
        skate.get_actor("held")
    assert skate.get(skate.get_actor("detached").add.remote()) == 8


def test_a_generators_error_is_its_last_item():
    @skate.remote
    def numbers():
        yield 1
        raise KeyError

    generator = numbers.remote()
    first, last = generator
    assert skate.get([first, generator.completed()]) == [1, None]
    with pytest.raises(KeyError):
        skate.get(last)


def test_backpressure_holds_an_endless_generator():
    made = []

    @skate.remote(_generator_backpressure_num_objects=2)
    def endless():
        try:
            while True:
                made.append(len(made))
                yield made[-1]
        finally:
            made.append("closed")

    generator = endless.remote()
    assert skate.get(next(generator)) == 0
    until(lambda: made == [0, 1, 2])
    del generator
    until(lambda: made == [0, 1, 2, "closed"])


def test_async_generators_can_be_awaited():
    @skate.remote
    class Source:
        async def numbers(self):
            for number in range(3):
                await asyncio.sleep(0)
                yield number

    async def collect():
        return [await ref async for ref in Source.remote().numbers.remote()]

    assert asyncio.run(collect()) == [0, 1, 2]


def test_work_waits_for_its_placement_group():
    first, second = (skate.util.placement_group([{"CPU": 2}]) for _ in range(2))
    task = skate.remote(lambda: skate.util.get_current_placement_group())
    ref = task.options(scheduling_strategy=PlacementGroupSchedulingStrategy(second)).remote()
    assert not skate.wait([ref], timeout=0)[0]
    skate.util.remove_placement_group(first)
    assert skate.get(ref) == second


def test_an_impossible_request_fails():
    with pytest.raises(exceptions.TaskUnschedulableError, match="GPU"):
        skate.get(echo.options(num_gpus=1).remote(1))
    with pytest.raises(exceptions.ActorUnschedulableError, match="GPU"):
        skate.get(Counter.options(num_gpus=1).remote().add.remote())


@pytest.mark.parametrize(("name", "value"), [("timeout_s", 1), ("runtime_env", {"env_vars": {"A": "1"}})])
def test_task_options_that_need_a_process_are_refused(name, value):
    with pytest.raises(ValueError, match=name):
        echo.options(**{name: value}).remote(1)


@pytest.mark.parametrize(("name", "value"), [("address", "auto"), ("memory_limit", 2**30), ("log_to_driver", False)])
def test_init_options_that_need_a_cluster_are_refused(name, value):
    skate.shutdown()
    with pytest.raises(ValueError, match=name):
        skate.init(local_mode=True, **{name: value})


def test_shutdown_fails_waiters_and_ends_its_threads():
    future = Gate.remote().wait.remote().future()
    skate.shutdown()
    assert isinstance(future.exception(), exceptions.RaySystemError)
    until(lambda: not any(thread.name == "skate-local" for thread in threading.enumerate()))
