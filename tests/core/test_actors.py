import os

import numpy as np
import pytest

import skate
from probes import Counter, call, fail, held, stays_pending
from skate.exceptions import ActorDiedError

pytestmark = [pytest.mark.conformance, pytest.mark.usefixtures("cluster")]


def test_each_actor_has_its_own_state_and_process():
    first, second = Counter.remote(), Counter.remote(value=skate.put(10))
    assert skate.get([first.add.remote(), second.add.remote(), first.add.remote(amount=2)]) == [1, 11, 3]
    assert len({os.getpid(), *skate.get([first.pid.remote(), second.pid.remote(), call.remote(os.getpid)])}) == 4


def test_calls_run_in_the_order_sent():
    counter = Counter.remote()
    assert skate.get([counter.add.remote() for _ in range(5000)]) == list(range(1, 5001))


def test_order_holds_between_large_and_small_arguments():
    counter = Counter.remote(0)
    refs = [counter.add.remote(np.ones(100_000) if number % 3 == 1 else 1) for number in range(30)]
    assert [np.max(value) for value in skate.get(refs)] == list(range(1, 31))


def test_call_that_waits_for_an_input_holds_up_only_its_own_caller(gate):
    counter = Counter.remote()
    first, second = counter.add.remote(held.remote(gate, 100)), counter.add.remote(10)
    assert skate.get(call.remote(lambda: skate.get(counter.add.remote(1))), timeout=20) == 1
    assert stays_pending(first, second)
    gate.open()
    assert skate.get([first, second]) == [101, 111]


def test_calls_wait_for_the_constructors_input(gate):
    counter = Counter.remote(held.remote(gate, 5))
    ref = counter.add.remote()
    assert stays_pending(ref)
    gate.open()
    assert skate.get(ref) == 6


def test_many_callers_lose_no_call_and_each_keeps_its_order():
    counter = Counter.remote()
    batches = skate.get([call.remote(lambda: skate.get([counter.add.remote() for _ in range(200)])) for _ in range(6)])
    assert all(batch == sorted(batch) for batch in batches)
    assert sorted(value for batch in batches for value in batch) == list(range(1, 1201))


def test_errors_and_failed_inputs_leave_the_actor_alive():
    counter = Counter.remote()
    bad_call, bad_input, good = counter.add.remote("text"), counter.add.remote(fail.remote()), counter.add.remote()
    with pytest.raises(TypeError, match="unsupported operand"):
        skate.get(bad_call)
    with pytest.raises(ValueError, match="it broke"):
        skate.get(bad_input)
    assert skate.get(good) == 1


def test_constructor_error_reaches_every_call_and_is_not_retried(journal):
    @skate.remote(max_restarts=3)
    class Broken:
        def __init__(self):
            journal.write()
            raise KeyError("no such model")

        def ping(self):
            pass

    actor = Broken.remote()
    for _ in range(2):
        with pytest.raises(ActorDiedError, match="no such model") as caught:
            skate.get(actor.ping.remote())
        assert isinstance(caught.value.cause, KeyError)
    assert len(journal.read()) == 1


def test_failed_input_of_the_constructor_kills_the_actor():
    with pytest.raises(ActorDiedError, match="upstream"):
        skate.get(Counter.remote(fail.remote("upstream")).add.remote())


def test_handle_is_the_same_actor_wherever_it_travels():
    counter = Counter.remote()
    copies = [
        skate.get(skate.put(counter)),
        skate.get(call.remote(lambda: counter)),
        skate.cloudpickle.loads(skate.cloudpickle.dumps(counter)),
    ]
    assert all(isinstance(copy, skate.actor.ActorHandle) for copy in copies)
    assert {counter, *copies} == {counter}
    assert skate.get([copy.add.remote() for copy in copies]) == [1, 2, 3]


def test_actors_start_tasks_and_other_actors():
    def work():
        return skate.get([Counter.remote(1).add.remote(), call.remote(abs, -3)])

    assert skate.get(Counter.remote().call.remote(work)) == [2, 3]


def test_inherited_static_class_and_special_methods_are_callable():
    class Base:
        def inherited(self):
            return "base"

    @skate.remote
    class Derived(Base):
        def inherited(self):
            return super().inherited() + " and more"

        @staticmethod
        def static(value):
            return value

        @classmethod
        def named(cls):
            return cls.__name__

        def __call__(self):
            return "called"

        def _private(self):
            return "private"

    actor = Derived.remote()
    refs = [actor.inherited.remote(), actor.static.remote(1), actor.named.remote(), actor.__call__.remote()]
    assert skate.get([*refs, actor._private.remote()]) == ["base and more", 1, "Derived", "called", "private"]


def test_every_actor_has_the_built_in_methods():
    counter = Counter.remote(4)
    assert skate.get(counter.__ray_ready__.remote()) is True
    assert skate.get(counter.__ray_call__.remote(lambda self, factor: self.value * factor, 3)) == 12


def test_method_decorator_sets_defaults_that_options_override():
    @skate.remote
    class Splitter:
        @skate.method(num_returns=2)
        def split(self):
            return 1, 2

    actor = Splitter.remote()
    assert skate.get(actor.split.remote()) == [1, 2]
    assert skate.get(actor.split.options(num_returns=1).remote()) == (1, 2)
    assert skate.get(call.remote(lambda: skate.get(actor.split.remote()))) == [1, 2]


def test_method_may_retry_its_exceptions():
    @skate.remote
    class Flaky:
        attempts = 0

        @skate.method(max_task_retries=2, retry_exceptions=[ConnectionError])
        def fetch(self, succeed_at):
            self.attempts += 1
            if self.attempts < succeed_at:
                raise ConnectionError(f"attempt {self.attempts}")
            return self.attempts

    actor = Flaky.remote()
    assert skate.get(actor.fetch.remote(3)) == 3
    with pytest.raises(ConnectionError, match="attempt 6"):
        skate.get(actor.fetch.remote(100))


def test_an_attribute_does_not_hide_the_method_of_its_name():
    @skate.remote
    class Tally:
        def __init__(self):
            self.count, self.model, self.unit = 7, abs, None

        def count(self):
            return self.count

        def model(self):
            return self.model

        @staticmethod
        def unit():
            return "items"

    tally = Tally.remote()
    assert skate.get([tally.count.remote(), tally.model.remote(), tally.unit.remote()]) == [7, abs, "items"]
