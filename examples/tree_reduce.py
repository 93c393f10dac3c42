"""Combine results in a tree, so that the combining runs in parallel too and no task needs all of them at once."""

import heapq
import random

import skate

FAN_IN = 4


@skate.remote
def sorted_run(seed: int) -> list[int]:
    return sorted(random.Random(seed).choices(range(10**9), k=2_000))


@skate.remote
def merge(*runs: list[int]) -> list[int]:
    return list(heapq.merge(*runs))


skate.init()

level = [sorted_run.remote(seed) for seed in range(64)]
while len(level) > 1:
    # Refs that are arguments of their own arrive as values. Inside a list, they would arrive as refs.
    level = [merge.remote(*level[start : start + FAN_IN]) for start in range(0, len(level), FAN_IN)]
    print(f"Merging down to {len(level)}")

numbers = skate.get(level[0])
print(f"{len(numbers):,} numbers, {'in' if numbers == sorted(numbers) else 'out of'} order")
