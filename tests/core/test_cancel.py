import asyncio
import os
import signal
import time

import pytest

import skate
from probes import Counter, call, echo, free, held, stays_pending
from skate.exceptions import TaskCancelledError
from support import is_gone, until

pytestmark = [pytest.mark.conformance, pytest.mark.usefixtures("cluster")]


def assert_cancelled(*refs):
    for ref in refs:
        with pytest.raises(TaskCancelledError):
            skate.get(ref, timeout=20)


def test_queued_task_never_runs(gate, journal):
    ahead = held.options(num_cpus=2).remote(gate)
    gate.arrivals(1)
    ref = call.remote(journal.write)
    skate.cancel(ref)
    assert_cancelled(ref)
    gate.open()
    skate.get([ahead, echo.options(num_cpus=2).remote()])
    assert journal.read() == []


def test_task_waiting_for_an_input_is_cancelled_but_the_input_is_not(gate):
    late = held.remote(gate, 1)
    ref = echo.remote(late)
    dependent = echo.remote(ref)
    skate.cancel(ref)
    assert_cancelled(ref, dependent)
    gate.open()
    assert skate.get(late) == 1


def test_running_task_gets_a_keyboard_interrupt_and_is_not_retried(gate, journal):
    @skate.remote(retry_exceptions=True, max_retries=-1)
    def tidy():
        try:
            gate.hold()
        except KeyboardInterrupt:
            journal.write("cleaned up")
            raise

    ref = tidy.remote()
    (pid,) = gate.arrivals(1)
    skate.cancel(ref)
    assert_cancelled(ref)
    assert journal.wait_for(1) == ["cleaned up"]
    until(lambda: free("CPU") == 2)
    assert gate.arrivals() == [pid]
    assert not is_gone(pid)


def test_force_ends_a_task_that_cannot_be_interrupted(journal):
    def stubborn():
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        journal.write(os.getpid())
        return sum(range(10**15))

    ref = call.remote(stubborn)
    (pid,) = journal.wait_for(1)
    skate.cancel(ref, force=True)
    assert_cancelled(ref)
    until(lambda: is_gone(pid) and free("CPU") == 2)
    assert journal.read() == [pid]


def test_cancelling_one_return_cancels_them_all(gate):
    refs = held.options(num_returns=2).remote(gate, "ab")
    skate.cancel(refs[1])
    assert_cancelled(*refs)


@pytest.mark.parametrize("force", [False, True])
def test_finished_task_and_put_keep_their_values(force):
    refs = [echo.remote(1), skate.put(2)]
    skate.get(refs)
    for ref in refs:
        skate.cancel(ref, force=force)
    assert skate.get([echo.remote(ref) for ref in refs] + refs) == [1, 2, 1, 2]


@pytest.mark.parametrize("force", [False, True])
def test_children_are_cancelled_too(gate, force):
    parent = call.remote(lambda: skate.get(call.remote(lambda: skate.get(held.remote(gate)))))
    gate.arrivals(1)
    skate.cancel(parent, force=force)
    assert_cancelled(parent)
    assert skate.get(echo.options(num_cpus=2).remote("all free"), timeout=20) == "all free"


def test_children_go_on_when_not_recursive(gate, journal):
    def child():
        gate.hold()
        journal.write("finished")

    parent = call.remote(lambda: skate.get(call.remote(child)))
    gate.arrivals(1)
    skate.cancel(parent, recursive=False)
    assert_cancelled(parent)
    gate.open()
    assert journal.wait_for(1) == ["finished"]


def test_a_task_may_cancel_anothers_ref(gate):
    ref = held.remote(gate)
    skate.get(call.remote(lambda refs: skate.cancel(refs[0]), [ref]))
    assert_cancelled(ref)


def test_cancel_never_hits_a_neighbour():
    refs = [echo.remote(number) for number in range(2000)]
    for ref in refs[::2]:
        skate.cancel(ref)
    assert skate.get(refs[1::2]) == list(range(1, 2000, 2))
    assert skate.wait(refs, num_returns=len(refs), timeout=20)[1] == []


@pytest.mark.not_on_ray("a call that is cancelled in an actor's queue may still run")
def test_queued_actor_call_is_skipped(gate):
    counter = Counter.remote()
    counter.hold.remote(gate)
    gate.arrivals(1)
    skipped, after = counter.add.remote(100), counter.add.remote(1)
    skate.cancel(skipped)
    assert stays_pending(after)
    gate.open()
    assert skate.get(after) == 1
    assert_cancelled(skipped)


def test_cancelled_call_that_waits_for_an_input_unblocks_later_calls(gate):
    counter = Counter.remote()
    stuck, after = counter.add.remote(held.remote(gate, 100)), counter.add.remote(1)
    skate.cancel(stuck)
    assert skate.get(after, timeout=20) == 1


def test_running_synchronous_call_is_told_but_not_interrupted(journal):
    def polite():
        journal.write("started")
        while not skate.get_runtime_context().is_canceled():
            time.sleep(0.01)
        journal.write("noticed")

    counter = Counter.remote()
    ref = counter.call.remote(polite)
    journal.wait_for(1)
    skate.cancel(ref)
    assert_cancelled(ref)
    assert journal.read() == ["started", "noticed"]
    assert skate.get(counter.call.remote(lambda: skate.get_runtime_context().is_canceled())) is False


def test_force_is_refused_for_actor_calls(gate):
    with pytest.raises(ValueError, match="force"):
        skate.cancel(Counter.remote().hold.remote(gate), force=True)


def test_async_call_is_cancelled_and_its_neighbours_are_not(gate, journal):
    @skate.remote
    class Server:
        async def serve(self, name):
            try:
                await gate.hold_async()
            except asyncio.CancelledError:
                journal.write(name)
                raise
            return name

    server = Server.remote()
    doomed, spared = server.serve.remote("doomed"), server.serve.remote("spared")
    gate.arrivals(2)
    skate.cancel(doomed)
    assert_cancelled(doomed)
    assert journal.wait_for(1) == ["doomed"]
    gate.open()
    assert skate.get(spared) == "spared"


@pytest.mark.parametrize("kind", ["task", "forced task", "async actor"])
def test_generator_ends_with_the_cancellation(gate, kind):
    @skate.remote
    def items():
        yield 1
        gate.hold()

    @skate.remote
    class Source:
        async def items(self):
            yield 1
            await gate.hold_async()

    stream = Source.remote().items.remote() if kind == "async actor" else items.remote()
    first = next(stream)
    gate.arrivals(1)
    skate.cancel(stream, force=kind == "forced task")
    (last,) = stream
    assert_cancelled(last)
    assert skate.get(first) == 1


@pytest.mark.not_on_ray("completed() raises when the generator is cancelled")
def test_generator_held_by_back_pressure_can_be_cancelled(journal):
    @skate.remote(_generator_backpressure_num_objects=1)
    def endless():
        while True:
            yield journal.write()

    stream = endless.remote()
    journal.wait_for(1)
    skate.cancel(stream)
    assert skate.get(stream.completed(), timeout=20) is None
    assert_cancelled(list(stream)[-1])
