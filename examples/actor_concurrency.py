"""How many calls an actor runs at once: one by default, more with threads, and many with `async def`."""

import asyncio
import time
from typing import Any

import skate
from skate.actor import ActorHandle

CALLS = 6
PAUSE_S = 0.2


@skate.remote
class Clerk:
    def serve(self) -> tuple[float, float]:
        started = time.monotonic()
        time.sleep(PAUSE_S)
        return started, time.monotonic()


@skate.remote
class AsyncClerk:
    async def serve(self) -> tuple[float, float]:
        started = time.monotonic()
        await asyncio.sleep(PAUSE_S)
        return started, time.monotonic()


def report(label: str, clerks: list[ActorHandle[Any]]) -> None:
    spans = skate.get([clerks[call % len(clerks)].serve.remote() for call in range(CALLS)])
    overlap = max(sum(start <= moment < end for start, end in spans) for moment, _ in spans)
    print(f"{label}: {overlap} at a time")


skate.init()

report("One actor", [Clerk.remote()])
report("Two actors", [Clerk.remote(), Clerk.remote()])
report("One actor with three threads", [Clerk.options(max_concurrency=3).remote()])
report("One async actor", [AsyncClerk.remote()])
