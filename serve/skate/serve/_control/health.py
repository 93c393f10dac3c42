"""Tells a process that is wedged from one that is busy."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from skate.serve._loops import as_coroutine

FAILED_CHECKS = 3
"""In a row, before a replica is unhealthy."""

_COMPUTING_SHARE = 0.05
"""Of one CPU. A process that only waits, and answers for its pulse, takes far less."""
_COMPUTING_ALLOWANCE = 10
"""A long computation looks like an endless loop, so one gets this many timeouts to finish."""
_LOADING_SHARE = 0.005
"""Of one CPU. Even a slow download takes more."""
_LOADING_INTERVAL_S = 5.0


class Pulse(NamedTuple):
    beats: int
    """Rises whenever the process gets anything done."""
    failure: str | None = None
    cpu_s: float = 0


async def until_unwell(take_pulse: Callable[[], Any], limits: Callable[[], tuple[float, float]]) -> str | None:
    """Return the failure that the process reports, or None once it has done nothing for too long.

    `limits` gives the period and the timeout. Silence is counted in intervals rather than read from the clock, so that
    a pause of this process is not blamed on that one.
    """
    last, silent_s, asking = Pulse(-1), 0.0, None
    try:
        while True:
            period_s, timeout_s = limits()
            asking = asking or asyncio.create_task(as_coroutine(take_pulse()))
            await asyncio.sleep(interval_s := min(period_s, timeout_s / 4, 1))
            silent_s += interval_s
            if asking.done():
                pulse, asking = asking.result(), None
                if pulse.failure is not None:
                    return str(pulse.failure)
                if pulse.beats != last.beats:
                    silent_s = 0
                elif pulse.cpu_s - last.cpu_s > _COMPUTING_SHARE * interval_s:
                    silent_s -= interval_s * (1 - 1 / _COMPUTING_ALLOWANCE)
                last = pulse
            if silent_s > timeout_s + interval_s:
                return None
    finally:
        if asking is not None and not asking.cancel():
            asking.exception()  # seen, so that it is not logged


async def watch_loading(read_work_s: Callable[[], Any], on_work: Callable[[], object]) -> NoReturn:
    """Call `on_work` after each interval in which the replica's processes have not been idle."""
    cpu_s = 0.0
    while True:
        await asyncio.sleep(_LOADING_INTERVAL_S)
        before_s, cpu_s = cpu_s, await read_work_s()
        if cpu_s - before_s > _LOADING_SHARE * _LOADING_INTERVAL_S:
            on_work()
