"""Tells a process that is wedged from one that is busy."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any, NamedTuple

from skate.serve._loops import as_coroutine


class Pulse(NamedTuple):
    beats: int
    """Rises whenever the process gets anything done."""
    failure: str | None = None


async def until_unwell(take_pulse: Callable[[], Any], limits: Callable[[], tuple[float, float]]) -> str | None:
    """Return the failure that the process reports, or None once it has done nothing for too long.

    `limits` gives the period and the timeout. Silence is counted in intervals rather than read from the clock, so that
    a pause of this process is not blamed on that one.
    """
    beats, silent_s, asking = -1, 0.0, None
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
                if pulse.beats != beats:
                    beats, silent_s = pulse.beats, 0
            if silent_s > timeout_s + interval_s:
                return None
    finally:
        if asking is not None and not asking.cancel():
            asking.exception()  # seen, so that it is not logged
