"""How a replica that is leaving waits for its requests. Any thread may call `hurry`; the rest is its loop's."""

from __future__ import annotations

import asyncio
import math
import os
import time
from collections.abc import Callable

from skate.serve import _grace
from skate.serve._loops import logger
from skate.serve._replica.intake import Intake

_POLL_S, _SLOWEST_POLL_S = 0.01, 0.25
_FAREWELL_S = 2.0
"""How long an idle replica waits for its routers to let go."""


class Departure:
    def __init__(self, intake: Intake) -> None:
        self._intake = intake
        self._began_at = self._hurried_at = math.inf

    def hurry(self) -> None:
        """The replica is in the way, so what might never end gets a limit."""
        self._hurried_at = min(self._hurried_at, time.monotonic())

    async def drain(self, timeout_s: float | None) -> None:
        intake, self._began_at = self._intake, time.monotonic()
        intake.stop_admitting()
        callers = [session for session in intake.sessions if session.exchanges]
        if timeout_s is not None:
            if not await _until(lambda: not intake.exchanges, timeout_s):
                return
        elif not await _until(self._is_done, _grace.SHORT_S):
            logger.warning(
                "Process %d waits for %d requests before it leaves. graceful_shutdown_timeout_s would limit that.",
                os.getpid(),
                len(intake.exchanges),
            )
            await _until(self._is_done, math.inf)
        patience_s = _grace.LONG_S if timeout_s is None else timeout_s
        # A router lets go once it has the last replies, which takes long if its own loop is blocked.
        await _until(lambda: all(one.exchanges or one not in intake.sessions for one in callers), patience_s)
        await _until(lambda: not (intake.sessions or intake.parcels), _FAREWELL_S)
        await _until(lambda: not intake.parcels.claimed, patience_s)

    def _is_done(self) -> bool:
        now = time.monotonic()
        staying = [one for one in self._intake.exchanges if one.outlasts(now - self._began_at, now - self._hurried_at)]
        return not staying


async def _until(condition: Callable[[], bool], timeout_s: float) -> bool:
    began = time.monotonic()
    while not condition():
        if (waited_s := time.monotonic() - began) >= timeout_s:
            return False
        await asyncio.sleep(min(_POLL_S + waited_s / 50, _SLOWEST_POLL_S))
    return True
