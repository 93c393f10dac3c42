"""An actor's death fails its callers promptly, or it restarts as its options say."""

import os
import signal

import numpy as np
import pytest

import skate
from probes import Counter, call, free, held
from skate.exceptions import ActorDiedError, RayActorError
from support import until

pytestmark = pytest.mark.usefixtures("cluster")


@skate.remote
class Recorder:
    def __init__(self, journal, deadly=()):
        self.journal, self.deadly = journal, deadly
        journal.write("started")

    def record(self, number):
        is_first_attempt = number not in self.journal.read()
        self.journal.write(number)
        if is_first_attempt and number in self.deadly:
            os.kill(os.getpid(), signal.SIGKILL)
        return number


@skate.remote
class AsyncHolder:
    async def hold(self, gate):
        await gate.hold_async()


@pytest.mark.parametrize(
    "kind", [Counter, Counter.options(max_concurrency=2), AsyncHolder], ids=["serial", "threaded", "async"]
)
def test_every_caller_fails_promptly(gate, kind):
    actor = kind.options(num_cpus=1).remote()
    refs = [actor.hold.remote(gate) for _ in range(3)]
    refs.append(call.remote(lambda: skate.get(actor.hold.remote(gate))))
    os.kill(gate.arrivals(1)[0], signal.SIGKILL)
    for ref in [*refs, actor.hold.remote(gate)]:
        with pytest.raises(ActorDiedError, match="SIGKILL"):
            skate.get(ref, timeout=10)
    until(lambda: free("CPU") == 2)


def test_restart_runs_the_constructor_again_with_its_arguments():
    counter = Counter.options(max_restarts=1, name="tally").remote(skate.put(np.full(100_000, 10)))
    assert skate.get(counter.add.remote(5)).max() == 15
    with pytest.raises(RayActorError):
        skate.get(counter.call.remote(os._exit, 1))
    assert set(skate.get(skate.get_actor("tally").add.remote(1))) == {11}


@pytest.mark.parametrize("restarts", [0, 2])
def test_actor_stays_dead_once_its_restarts_are_spent(journal, restarts):
    recorder = Recorder.options(max_restarts=restarts).remote(journal, deadly=range(10))
    for number in range(restarts + 1):
        with pytest.raises(RayActorError):
            skate.get(recorder.record.remote(number))
    with pytest.raises(ActorDiedError):
        skate.get(recorder.record.remote(100))
    assert journal.read().count("started") == restarts + 1


def test_retried_calls_keep_their_order_across_restarts(journal):
    recorder = Recorder.options(max_restarts=-1, max_task_retries=-1).remote(journal, deadly={50, 51, 200})
    assert skate.get([recorder.record.remote(number) for number in range(300)]) == list(range(300))
    lives = " ".join(map(str, journal.read())).split("started")[1:]
    assert len(lives) == 4
    reached = 0
    for life in lives:
        numbers = list(map(int, life.split()))
        assert numbers[0] <= reached
        assert numbers == list(range(numbers[0], numbers[-1] + 1))
        reached = numbers[-1]


def test_without_retries_no_call_runs_twice_and_the_rest_keep_their_order(journal, gate):
    recorder = Recorder.options(max_restarts=1).remote(journal, deadly={5})
    refs = [recorder.record.remote(number) for number in range(6)]
    refs += [recorder.record.remote(held.remote(gate, 6)), *map(recorder.record.remote, range(7, 20))]
    with pytest.raises(RayActorError) as caught:
        skate.get(refs[5])
    assert caught.value.may_have_started
    gate.open()
    assert skate.get(refs[6:]) == list(range(6, 20))
    assert journal.read() == ["started", *range(6), "started", *range(6, 20)]


def test_call_that_always_kills_fails_after_its_retries(journal):
    def deadly():
        journal.write()
        os._exit(1)

    counter = Counter.options(max_restarts=-1, max_task_retries=2).remote()
    with pytest.raises(RayActorError):
        skate.get(counter.call.remote(deadly))
    assert len(journal.read()) == 3
    assert skate.get(counter.add.remote()) == 1


def test_crash_in_the_constructor_is_restarted(journal):
    @skate.remote(max_restarts=2)
    class SlowStarter:
        def __init__(self):
            if journal.write() < 3:
                os._exit(1)

    actor = SlowStarter.remote()
    journal.wait_for(3)
    assert skate.get(actor.__ray_ready__.remote())
