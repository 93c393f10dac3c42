"""`wait` hands over results as they finish. Here it also keeps a fixed number of tasks in flight."""

import time

import skate

SIZES_MB = {"atlas": 60, "icons": 5, "manual": 20, "notes": 1, "photos": 30, "theme": 8}
IN_FLIGHT = 3


@skate.remote(num_cpus=0.25)  # it mostly waits, so several can share a CPU
def download(name: str) -> tuple[str, int]:
    time.sleep(SIZES_MB[name] / 100)  # stands in for a network
    return name, SIZES_MB[name]


skate.init()

names = list(SIZES_MB)
running: list[skate.ObjectRef[tuple[str, int]]] = []
total_mb = 0
while names or running:
    while names and len(running) < IN_FLIGHT:
        running.append(download.remote(names.pop(0)))
    (finished,), running = skate.wait(running)
    name, size_mb = skate.get(finished)
    total_mb += size_mb
    print(f"{name} has arrived, with {len(running)} still on the way")

print(f"Downloaded {total_mb} MB")
