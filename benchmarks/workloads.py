"""The timed workloads: a Ray program, which `compare.py` runs unchanged on Ray and on Skate.

Usage: workloads.py GROUP CPUS SECONDS. It prints each figure as "result" and a JSON pair. Higher is better.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator

import numpy as np
import ray

Figures = Iterator[tuple[str, float]]
BATCH = 2_000
MIB = 2**20


@ray.remote
def successor(number):
    return number + 1


@ray.remote
def burn(cpu_s):
    deadline = time.thread_time() + cpu_s
    while time.thread_time() < deadline:
        pass
    return cpu_s


@ray.remote
def last_item(array):
    return int(array[-1])


@ray.remote
class Plain:
    def successor(self, number):
        return number + 1


@ray.remote
class Async:
    async def successor(self, number):
        return number + 1


def per_second(work: Callable[[], float], seconds: float) -> float:
    """The median rate over three windows, after a warm-up. `work` returns how much it did."""

    def window() -> float:
        done, started = 0.0, time.perf_counter()
        while True:
            done += work()
            if (elapsed := time.perf_counter() - started) >= seconds:
                return done / elapsed

    work()
    return statistics.median(window() for _ in range(3))


def round_trip(target) -> int:
    assert ray.get(target.remote(0)) == 1
    return 1


def pipeline(target, argument, expected, count=BATCH) -> int:
    assert ray.get([target.remote(argument) for _ in range(count)]) == [expected] * count
    return count


def chain(length=500) -> int:
    link = 0
    for _ in range(length):
        link = successor.remote(link)
    assert ray.get(link) == length
    return length


def wait_loop(count=1_000) -> int:
    pending, finished = [successor.remote(0) for _ in range(count)], 0
    while pending:
        ready, pending = ray.wait(pending)
        finished += ray.get(ready[0])
    assert finished == count
    return count


def start_actors(count=4) -> int:
    actors = [Plain.remote() for _ in range(count)]
    assert ray.get([actor.successor.remote(0) for actor in actors]) == [1] * count
    for actor in actors:
        ray.kill(actor)
    return count


def put(value, amount) -> float:
    ray.put(value)
    return amount


def copy(source, target) -> float:
    target[:] = source
    return source.nbytes / 2**30


def calls(seconds: float) -> Figures:
    plain, concurrent = Plain.remote(), Async.remote()
    yield "Task round trips/s", per_second(lambda: round_trip(successor), seconds)
    yield "Pipelined tasks/s", per_second(lambda: pipeline(successor, 0, 1), seconds)
    yield "Actor round trips/s", per_second(lambda: round_trip(plain.successor), seconds)
    yield "Pipelined actor calls/s", per_second(lambda: pipeline(plain.successor, 0, 1), seconds)
    yield "Async actor calls/s", per_second(lambda: pipeline(concurrent.successor, 0, 1), seconds)


def graphs(seconds: float) -> Figures:
    yield "Chained tasks/s", per_second(chain, seconds)
    yield "Tasks/s through a wait loop", per_second(wait_loop, seconds)
    yield "100 µs tasks/s", per_second(lambda: pipeline(burn, 100e-6, 100e-6), seconds)
    yield "Actor starts/s", per_second(start_actors, seconds)


def objects(seconds: float) -> Figures:
    medium, large = np.full(MIB, 7, np.uint8), np.full(256 * MIB, 7, np.uint8)
    shared, scratch = ray.put(large), np.empty_like(large)
    yield "Small puts/s", per_second(lambda: put(7, 1), seconds)
    yield "Tasks/s with a 1 MiB argument", per_second(lambda: pipeline(last_item, medium, 7, 50), seconds)
    yield "Tasks/s sharing 256 MiB", per_second(lambda: pipeline(last_item, shared, 7, 500), seconds)
    put_rate = per_second(lambda: put(large, large.nbytes / 2**30), seconds)
    yield "Large put, GiB/s", put_rate
    yield "Large put, share of memcpy", put_rate / per_second(lambda: copy(large, scratch), seconds)


if __name__ == "__main__":
    group, cpus, seconds = sys.argv[1:]
    ray.init(num_cpus=int(cpus), include_dashboard=False)
    for figure in {"calls": calls, "graphs": graphs, "objects": objects}[group](float(seconds)):
        print("result", json.dumps(figure), flush=True)
