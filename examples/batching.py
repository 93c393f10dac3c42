"""Every task has a fixed cost. When the work is smaller than that, give each task many items."""

import time

import skate

NUMBERS = range(1, 20_001)
BATCH_SIZE = 500


def collatz_steps(n: int) -> int:
    steps = 0
    while n > 1:
        n = 3 * n + 1 if n % 2 else n // 2
        steps += 1
    return steps


one = skate.remote(collatz_steps)


@skate.remote
def many(numbers: range) -> list[int]:
    return [collatz_steps(n) for n in numbers]


skate.init()

started = time.perf_counter()
singly = skate.get([one.remote(n) for n in NUMBERS])
print(f"A task for each number: {time.perf_counter() - started:.2f} s")

started = time.perf_counter()
batches = [many.remote(NUMBERS[start : start + BATCH_SIZE]) for start in range(0, len(NUMBERS), BATCH_SIZE)]
batched = [steps for batch in skate.get(batches) for steps in batch]
print(f"A task for each {BATCH_SIZE}: {time.perf_counter() - started:.2f} s")

started = time.perf_counter()
mapped = list(skate.map(collatz_steps, NUMBERS))
print(f"skate.map, which sizes the batches itself: {time.perf_counter() - started:.2f} s")

assert singly == batched == mapped
print(f"The longest chain starts at {NUMBERS[mapped.index(max(mapped))]:,} and takes {max(mapped)} steps")
