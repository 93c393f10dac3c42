"""Check that Skate's costs stay flat as the work grows, and that it holds many things with few descriptors."""

import argparse
import os
import resource
import tempfile
import time

import numpy as np
import psutil

import skate

CPUS = 2
DESCRIPTORS = 1024


@skate.remote
def successor(number: int) -> int:
    return number + 1


@skate.remote
def total(*numbers: int) -> int:
    return sum(numbers)


@skate.remote(num_cpus=CPUS)
def hold_every_cpu(fifo: str) -> None:
    with open(fifo) as gate:
        gate.read()


@skate.remote
class Cell:
    def __init__(self, value: int) -> None:
        self.value = value

    def read(self) -> int:
        return self.value


def queue_tasks(count: int) -> tuple[float, float]:
    """Queue `count` tasks while none can run, then run them. Return the seconds and the node's bytes for each."""
    with skate.init(num_cpus=CPUS), tempfile.TemporaryDirectory() as folder:
        (node,) = psutil.Process().children()
        skate.get([successor.remote(number) for number in range(100)])
        os.mkfifo(fifo := os.path.join(folder, "gate"))
        holder = hold_every_cpu.remote(fifo)
        with open(fifo, "w"):  # opens once the holder runs, and lets it go on closing
            before = node.memory_info().rss
            started = time.perf_counter()
            refs = [successor.remote(number) for number in range(count)]
            skate.available_resources()  # the node answers only after it has read every task
            grown = node.memory_info().rss - before
        results = skate.get(refs)
        elapsed_s = time.perf_counter() - started
        skate.get(holder)
    assert results == list(range(1, count + 1))
    return elapsed_s / count, grown / count


def pass_refs(count: int) -> float:
    """Return the seconds that one task with `count` ref arguments takes, once they exist."""
    with skate.init(num_cpus=CPUS):
        refs = [successor.remote(number) for number in range(count)]
        skate.wait(refs, num_returns=count)
        started = time.perf_counter()
        assert skate.get(total.remote(*refs)) == count * (count + 1) // 2
        return time.perf_counter() - started


def hold_many(objects: int, actors: int) -> tuple[float, float]:
    """Keep objects, their values and actors alive together. Return the seconds that objects and actors took."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (DESCRIPTORS, hard))
    with skate.init(num_cpus=CPUS):
        started = time.perf_counter()
        # One array in fifty is large enough for shared memory. The others travel inside messages.
        refs = [skate.put(np.full(16 if index % 50 else 16_384, index)) for index in range(objects)]
        arrays = skate.get(refs)
        stored = time.perf_counter()
        cells = [Cell.remote(index) for index in range(actors)]
        assert skate.get([cell.read.remote() for cell in cells]) == list(range(actors))
        answered = time.perf_counter()
        assert [array[-1] for array in arrays] == list(range(objects))
    return stored - started, answered - stored


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, nargs="+", default=[10_000, 100_000, 1_000_000], help="queue lengths")
    parser.add_argument("--arguments", type=int, default=10_000, help="ref arguments of one task")
    parser.add_argument("--objects", type=int, default=100_000, help="objects alive at once")
    parser.add_argument("--actors", type=int, default=500, help="actors alive beside them")
    options = parser.parse_args()
    if min(*options.tasks, options.arguments, options.objects, options.actors) < 1:
        parser.error("every count must be at least 1.")

    print("| Queued tasks | µs a task | Node bytes a task |\n| -----------: | --------: | ----------------: |")
    for count in options.tasks:
        seconds, size_bytes = queue_tasks(count)
        print(f"| {count:12,} | {1e6 * seconds:9.1f} | {size_bytes:17,.0f} |", flush=True)
    print(f"\nA task with {options.arguments:,} ref arguments: {1000 * pass_refs(options.arguments):.0f} ms")
    objects_s, actors_s = hold_many(options.objects, options.actors)
    print(
        f"Alive at once, with a soft limit of {DESCRIPTORS:,} descriptors: {options.objects:,} objects "
        f"(put and got in {objects_s:.1f} s) and {options.actors:,} actors (started in {actors_s:.1f} s)"
    )


if __name__ == "__main__":
    main()
