"""What the Ray engine costs: the same calls through Skate and straight to Ray, in turn, on one cluster.

It starts Ray, so it runs itself in the sandbox. It needs Ray and Skate in one environment.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import psutil

import sandbox
import skate


def successor(number: int) -> int:
    return number + 1


class Counter:
    def successor(self, number: int) -> int:
        return number + 1


def rate(api: ModuleType, target: Any, batch: int, seconds: float) -> float:
    done, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds:
        assert api.get([target.remote(0) for _ in range(batch)]) == [1] * batch
        done += batch
    return done / elapsed


def compare(name: str, ours: Callable[[], float], theirs: Callable[[], float], rounds: int) -> None:
    ours(), theirs()
    # Each side goes first in half of the rounds.
    pairs = [(ours(), theirs()) if turn % 2 else (theirs(), ours())[::-1] for turn in range(rounds)]
    through, straight = map(statistics.median, zip(*pairs, strict=True))
    share = statistics.median(first / second for first, second in pairs)
    print(f"| {name} | {through:,.0f} | {straight:,.0f} | {share:.2f} |", flush=True)


def measure(rounds: int, seconds: float) -> None:
    import ray

    ray.init(num_cpus=2, include_dashboard=False)
    skate.init(engine="ray")
    tasks = skate.remote(successor), ray.remote(successor)
    actors = skate.remote(Counter).remote(), ray.remote(Counter).remote()
    methods = [actor.successor for actor in actors]
    print("| Figure | Through Skate | Ray alone | Share |\n|---|--:|--:|--:|")
    for name, (ours, theirs), batch in [
        ("Pipelined tasks/s", tasks, 2000),
        ("Task round trips/s", tasks, 1),
        ("Pipelined actor calls/s", methods, 2000),
        ("Actor round trips/s", methods, 1),
    ]:
        compare(name, partial(rate, skate, ours, batch, seconds), partial(rate, ray, theirs, batch, seconds), rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10, help="the windows of each figure on each side (default: 10)")
    parser.add_argument("--seconds", type=float, default=1, help="the length of a timing window (default: 1)")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside and psutil.net_if_addrs().keys() == {"lo"}:
        return measure(options.rounds, options.seconds)
    if obstacle := sandbox.obstacle():
        sys.exit(f"Cannot isolate the benchmark: {obstacle}.")
    with sandbox.started([sys.executable, *sys.argv, "--inside"], pipe=None) as process:
        sys.exit(process.wait())


if __name__ == "__main__":
    main()
