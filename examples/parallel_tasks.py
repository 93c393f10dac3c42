"""`.remote()` returns at once with a ref, so calls run side by side until `get` asks for their values."""

import time

import skate

RANGES = [range(start, start + 100_000) for start in range(0, 800_000, 100_000)]


@skate.remote
def count_primes(numbers: range) -> int:
    return sum(n > 1 and all(n % divisor for divisor in range(2, int(n**0.5) + 1)) for n in numbers)


skate.init()

started = time.perf_counter()
refs = [count_primes.remote(numbers) for numbers in RANGES]  # start them all, then wait once
counts = skate.get(refs)
print(f"All at once: {time.perf_counter() - started:.2f} s")

started = time.perf_counter()
for numbers in RANGES:
    skate.get(count_primes.remote(numbers))  # a `get` inside the loop leaves all CPUs but one idle
print(f"One at a time: {time.perf_counter() - started:.2f} s")

print(f"There are {sum(counts):,} primes below {RANGES[-1].stop:,}")
