"""The workloads on two nodes: a Ray program, which `compare.py` runs unchanged on Ray and on Skate.

Usage: two_nodes.py CPUS SECONDS PYTHON, where PYTHON has ZeroMQ. The driver is on a head that has no CPUs, so every
call crosses to the other node.
"""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import ray
from ray.cluster_utils import Cluster

from workloads import MIB, Figures, per_second, pipeline, round_trip

LARGE = 256 * MIB
TRANSFERS = 5


@ray.remote
def successor(number):
    return number + 1


@ray.remote
def large_array(value):
    return np.full(LARGE, value, np.uint8)


@ray.remote(num_cpus=0, resources={"far": 1})
class Far:
    def successor(self, number):
        return number + 1

    def node(self):
        return ray.get_runtime_context().get_node_id()


def far_objects() -> Iterator[tuple["ray.ObjectRef", int]]:
    """Each is finished, and has not left the other node."""
    for value in range(1, TRANSFERS + 1):
        ref = large_array.remote(value)
        ray.wait([ref], fetch_local=False)
        yield ref, value


def fetch_s(ref, value) -> float:
    started = time.perf_counter()
    array = ray.get(ref)
    elapsed_s = time.perf_counter() - started
    assert len(array) == LARGE and (array[::4096] == value).all()
    return elapsed_s


def slowest_call_s(actor, ref, value) -> float:
    """Of the calls made while the object crosses."""
    slowest_s = 0.0
    with ThreadPoolExecutor(1) as thread:
        fetch = thread.submit(fetch_s, ref, value)
        while not (slowest_s and fetch.done()):
            started = time.perf_counter()
            round_trip(actor.successor)
            slowest_s = max(slowest_s, time.perf_counter() - started)
        fetch.result()
    return slowest_s


def transfers(python: str) -> Figures:
    """The bare socket takes its turn after each transfer, because machines drift."""
    command = [python, Path(__file__).with_name("bare_curve.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as bare:

        def bare_s() -> list[float]:
            print(file=bare.stdin, flush=True)
            return json.loads(bare.stdout.readline())

        bare_s()  # waits for it to start
        for which in ("First", "Later"):
            turns = [(fetch_s(*far), bare_s()) for far in far_objects()]
            yield f"{which} transfers, GiB/s", LARGE / 2**30 / statistics.median(ours for ours, _ in turns)
            by_chunk_size = zip(*([each / ours for each in theirs] for ours, theirs in turns), strict=True)
            yield f"{which}, share of bare CURVE", min(map(statistics.median, by_chunk_size))


def figures(seconds: float, python: str) -> Figures:
    actor = Far.remote()
    assert ray.get(actor.node.remote()) != ray.get_runtime_context().get_node_id()
    yield "Remote task round trips/s", per_second(lambda: round_trip(successor), seconds)
    yield "Remote pipelined tasks/s", per_second(lambda: pipeline(successor, 0, 1), seconds)
    yield "Remote actor round trips/s", per_second(lambda: round_trip(actor.successor), seconds)
    yield "Remote pipelined actor calls/s", per_second(lambda: pipeline(actor.successor, 0, 1), seconds)
    yield from transfers(python)
    yield "Slowest call in a transfer, ms", 1000 * statistics.median(slowest_call_s(actor, *f) for f in far_objects())


if __name__ == "__main__":
    cpus, seconds, python = sys.argv[1:]
    store = {"object_store_memory": 4 * LARGE}
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False, **store})
    cluster.add_node(num_cpus=int(cpus), resources={"far": 1}, **store)
    cluster.wait_for_nodes()
    ray.init(cluster.address)
    for figure in figures(float(seconds), python):
        print("result", json.dumps(figure), flush=True)
    ray.shutdown()
    cluster.shutdown()
