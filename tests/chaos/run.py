"""Runs random graphs of work while killing workers, and checks every result against plain Python.

    python tests/chaos/run.py --seconds 1200 --seed 7

The seed fixes the graphs. When a kill lands is up to the machine, so a failure may take several runs to recur.
"""

import argparse
import asyncio
import collections
import contextlib
import dataclasses
import gc
import os
import random
import threading
import time
import zlib

import numpy as np
import psutil

import skate
from skate.cluster_utils import Cluster
from skate.exceptions import ActorDiedError, GetTimeoutError, ObjectLostError, RayError, TaskCancelledError

PATIENCE_S = 60
STEPS_PER_GRAPH = 250
STORE_BYTES = 16 * 2**20  # small enough to spill
LENGTHS = [1] * 12 + [500, 4090, 5000, 40_000, 200_000]
"""Of 8-byte items: inline, either side of the inline limit, copied from the store, and mapped from it."""


# What the work computes. The driver calls `mix` too, to know the answers.


def mix(salt, numbers):
    return zlib.crc32(repr((salt, list(numbers))).encode())


def pack(number, length):
    return number if length == 1 else np.arange(length) + number


def unpack(value):
    if isinstance(value, int):
        return value
    number = int(value[0])
    assert np.array_equal(value, pack(number, len(value))), "an array was corrupted"
    return number


def compute(salt, length, *values):
    numbers = [unpack(value) for value in values]
    for value in values:
        if not isinstance(value, int):
            value[-1] = -1  # no other reader may see this
    if salt % 8 == 0:
        time.sleep(salt % 1000 / 100_000)
    return pack(mix(salt, numbers), length)


task = skate.remote(max_retries=-1)
plain = task(compute)


@task
def failing(*values):
    raise ArithmeticError("as planned")


@task
def generate(salt, length, count, value):
    number = unpack(value)
    for index in range(count):
        yield compute(salt + index, length, number)


@task
def tree(salt, length, depth, refs):
    """Its inputs come inside a list, so it must fetch them, or pass them on."""
    if depth == 0:
        return compute(salt, length, *skate.get(refs))
    children = [tree.remote(salt + branch, length, depth - 1, refs) for branch in (1, 2)]
    return compute(salt, length, *skate.get(children))


def tree_answer(salt, depth, numbers):
    return mix(salt, [tree_answer(salt + branch, depth - 1, numbers) for branch in (1, 2)] if depth else numbers)


@task
def delegate(salt, length, value):
    """Return a ref that must outlive this worker."""
    made = skate.put(value)
    return [plain.remote(salt, length, made)]


@task
def redeem(refs):
    return skate.get(refs[0])


@task
def relay(actor, salt, length, value):
    return skate.get(actor.work.remote(None, salt, length, value))


class Serial:
    def __init__(self, state):
        self.state, self.last_turn = state, -1

    def work(self, turn, salt, length, value):
        if turn is not None:
            assert turn > self.last_turn, f"call {turn} ran after call {self.last_turn}"
            self.last_turn = turn
        return compute(salt + unpack(self.state), length, value)


class Threaded(Serial):
    def work(self, turn, salt, length, value):
        return super().work(None, salt, length, value)


class Async(Serial):
    async def work(self, turn, salt, length, value):
        await asyncio.sleep(salt % 3 / 1000)
        return super().work(None, salt, length, value)


restartable = skate.remote(max_restarts=-1, max_task_retries=-1)
ACTOR_CLASSES = [restartable(Serial), restartable(Serial), restartable(Threaded).options(max_concurrency=3)]
ACTOR_CLASSES.append(restartable(Async))


# What the driver expects.


@dataclasses.dataclass(eq=False)
class Answer:
    """It holds no ref, so what it describes can be freed while its descendants are still being checked."""

    step: str
    number: int | None
    """None if the work must fail."""
    parents: list["Answer"]
    risks: set[type] = dataclasses.field(default_factory=set)
    """Errors that this step may end in. Cancels and kills add to them later."""

    def allowed_errors(self):
        seen, pending = {self}, [self]
        while pending:
            fresh = set(pending.pop().parents) - seen
            seen |= fresh
            pending += fresh
        return tuple({risk for answer in seen for risk in answer.risks})


def derive(step, formula, *parents):
    numbers = [parent.number for parent in parents]
    return Answer(step, None if None in numbers else formula(numbers), list(parents))


class Graph:
    """One random program. Each step starts, stops, forgets or checks some work."""

    def __init__(self, rng, counts, fragile_cluster):
        self.rng, self.counts, self.fragile_cluster = rng, counts, fragile_cluster
        self.risks = (ObjectLostError,) if fragile_cluster else ()
        self.values, self.actors = [], []
        self.turn = 0

    def run(self):
        weights = {self.put: 10, self.task: 30, self.several_returns: 4, self.tree: 5, self.delegate: 4}
        weights |= {self.stream: 1, self.start_actor: 2, self.call: 20, self.relay: 3, self.kill_actor: 0.5}
        weights |= {self.drop_actor: 0.5, self.fail: 0.5, self.cancel: 2, self.drop: 15, self.check_one: 1}
        steps = self.rng.choices(list(weights), list(weights.values()), k=STEPS_PER_GRAPH)
        if self.fragile_cluster:
            steps[self.rng.randrange(len(steps))] = self.replace_node
        for step in steps:
            if not self.values:
                self.put()
            if not self.actors:
                self.start_actor()
            step()
            self.counts["steps"] += 1
        while self.values:
            self.check(*self.take(self.values))

    def take(self, items):
        return items.pop(self.rng.randrange(len(items)))

    def draw(self):
        return self.rng.getrandbits(30), self.rng.choice(LENGTHS)

    def inputs(self, most):
        return zip(*self.rng.choices(self.values, k=self.rng.randint(1, most)), strict=True)

    def put(self):
        number, length = self.draw()
        self.values.append((skate.put(pack(number, length)), Answer("put", number, [])))

    def task(self):
        (salt, length), (refs, parents), literal = self.draw(), self.inputs(3), self.draw()
        target = plain.options(num_cpus=self.rng.choice([0.5, 2])) if self.rng.random() < 0.1 else plain
        answer = derive("task", lambda numbers: mix(salt, [*numbers, literal[0]]), *parents)
        self.values.append((target.remote(salt, length, *refs, pack(*literal)), answer))

    def fail(self):
        refs, parents = self.inputs(2)
        self.values.append((failing.remote(*refs), Answer("fail", None, list(parents), {ArithmeticError})))

    def several_returns(self):
        (salt, length), (ref, parent) = self.draw(), self.rng.choice(self.values)
        risks = set()  # shared, since cancelling one return cancels them all
        for index, item in enumerate(generate.options(num_returns=3).remote(salt, length, 3, ref)):
            answer = derive("several returns", lambda numbers, index=index: mix(salt + index, numbers), parent)
            self.values.append((item, dataclasses.replace(answer, risks=risks)))

    def tree(self):
        (salt, length), (refs, parents), depth = self.draw(), self.inputs(2), self.rng.randint(0, 2)
        answer = derive("tree", lambda numbers: tree_answer(salt, depth, numbers), *parents)
        self.values.append((tree.remote(salt, length, depth, list(refs)), answer))

    def delegate(self):
        (salt, length), (ref, parent) = self.draw(), self.rng.choice(self.values)
        answer = derive("delegate", lambda numbers: mix(salt, numbers), parent)
        self.values.append((redeem.remote(delegate.remote(salt, length, ref)), answer))

    def stream(self):
        (salt, length), (ref, parent), count = self.draw(), self.rng.choice(self.values), self.rng.randint(1, 6)
        taken, ahead = self.rng.randint(1, count), self.rng.choice([-1, 1, 3])
        items = generate.options(_generator_backpressure_num_objects=ahead).remote(salt, length, count, ref)
        may_fail = parent.allowed_errors() + self.risks
        for index in range(taken):
            assert skate.wait([items], timeout=PATIENCE_S)[0], f"item {index} of a stream never came"
            answer = derive("stream", lambda numbers, index=index: mix(salt + index, numbers), parent)
            item = next(items)
            self.values.append((item, answer))
            if may_fail:
                # Whether more items come would depend on timing, and so would the rest of the graph.
                return
        assert taken < count or next(items, None) is None, "a stream had too many items"

    def start_actor(self):
        number, length = self.draw()
        actor = self.rng.choice(ACTOR_CLASSES).remote(skate.put(pack(number, length)))
        self.actors.append((actor, Answer("actor", number, [])))

    def call(self):
        self.turn += 1
        self.use_actor("call", lambda actor, *args: actor.work.remote(self.turn, *args))

    def relay(self):
        self.use_actor("relay", relay.remote)

    def use_actor(self, step, send):
        (salt, length), (ref, parent) = self.draw(), self.rng.choice(self.values)
        actor, state = self.rng.choice(self.actors)
        answer = derive(step, lambda numbers: mix(salt + numbers[0], numbers[1:]), state, parent)
        self.values.append((send(actor, salt, length, ref), answer))

    def kill_actor(self):
        if self.rng.random() < 0.5:
            skate.kill(self.rng.choice(self.actors)[0], no_restart=False)
        else:
            actor, state = self.take(self.actors)
            state.risks.add(ActorDiedError)
            skate.kill(actor)

    def replace_node(self):
        cluster = self.fragile_cluster
        time.sleep(self.rng.random() / 5)  # at any point of the work so far
        cluster.remove_node(self.rng.choice(cluster.list_all_nodes()[1:]))
        cluster.add_node(num_cpus=2, object_store_memory=STORE_BYTES)
        self.counts["nodes lost"] += 1

    def drop_actor(self):
        self.take(self.actors)

    def cancel(self):
        ref, answer = self.rng.choice(self.values[-10:])
        force = self.rng.random() < 0.3 and answer.step != "call"
        if answer.step != "stream":
            if answer.step != "put":
                answer.risks.add(TaskCancelledError)
            skate.cancel(ref, force=force)

    def drop(self):
        self.take(self.values)

    def check_one(self):
        self.check(*self.rng.choice(self.values))

    def check(self, ref, answer):
        try:
            number = unpack(skate.get(ref, timeout=PATIENCE_S))
        except GetTimeoutError:
            raise AssertionError(f"{answer.step} {ref} hangs. Free: {skate.available_resources()}") from None
        except RayError as error:
            allowed = answer.allowed_errors() + self.risks
            assert isinstance(error, allowed), f"{answer.step} {ref} had no reason to fail"
            self.counts["expected errors"] += 1
        else:
            assert number == answer.number, f"{answer.step} {ref} gave {number}, not {answer.number}"
            self.counts["right answers"] += 1


def workers():
    """This program's cluster is a node, whose children are fork servers, whose children are the workers."""
    generation = [psutil.Process()]
    for _ in range(3):
        parents, generation = generation, []
        for parent in parents:
            with contextlib.suppress(psutil.NoSuchProcess):
                generation += parent.children()
    return generation


@contextlib.contextmanager
def killing_workers(rng, counts):
    stop = threading.Event()

    def kill_at_random():
        while not stop.wait(rng.expovariate(10)):
            if candidates := workers():
                with contextlib.suppress(psutil.NoSuchProcess):
                    rng.choice(candidates).kill()
                    counts["kills"] += 1

    thread = threading.Thread(target=kill_at_random)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def assert_everything_is_released():
    deadline = time.monotonic() + PATIENCE_S
    pause = 0.02
    while (available := skate.available_resources()) != (total := skate.cluster_resources()):
        assert time.monotonic() < deadline, f"with nothing left to hold them, only {available} of {total} is free"
        gc.collect()
        time.sleep(pause := min(1.2 * pause, 0.5))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first-graph", type=int, default=0, help="start at this graph, to get back to a failure")
    parser.add_argument("--nodes", type=int, default=0, help="use a cluster of this many, and not a private one")
    parser.add_argument("--lose-nodes", action="store_true", help="replace one of them during each graph")
    options = parser.parse_args()

    os.environ["RAY_IGNORE_UNHANDLED_ERRORS"] = "1"
    cluster = Cluster()
    for _ in range(options.nodes):
        cluster.add_node(num_cpus=2 if cluster.head_node else 1, object_store_memory=STORE_BYTES)
    if options.nodes:
        cluster.connect()
    else:
        skate.init(num_cpus=3, num_gpus=0, object_store_memory=STORE_BYTES)
    counts = collections.Counter()
    deadline, next_report = time.monotonic() + options.seconds, time.monotonic() + 30
    while time.monotonic() < deadline:
        graph = options.first_graph + counts["graphs"]
        try:
            with killing_workers(random.Random(f"kills {options.seed} {graph}"), counts):
                rng = random.Random(f"graph {options.seed} {graph}")
                Graph(rng, counts, cluster if options.lose_nodes else None).run()
            if not options.nodes or time.monotonic() > deadline:  # nodes keep spare copies for a while
                assert_everything_is_released()
        except BaseException:
            print(f"Failed. To run this graph again: --seed {options.seed} --first-graph {graph}", flush=True)
            raise
        counts["graphs"] += 1
        if time.monotonic() > next_report:
            next_report += 30
            print(dict(counts), flush=True)
    print("Passed:", ", ".join(f"{count} {name}" for name, count in sorted(counts.items())))


if __name__ == "__main__":
    main()
