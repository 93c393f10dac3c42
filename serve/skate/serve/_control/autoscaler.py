"""Decides how many replicas a deployment should have, from the load that its routers report."""

from __future__ import annotations

import math
from collections import deque

from skate.serve.config import AutoscalingConfig


class Autoscaler:
    def __init__(self) -> None:
        self._reports: dict[str, tuple[float, float]] = {}
        self._samples: deque[tuple[float, float]] = deque()
        self._direction, self._since = 0, 0.0

    def report(self, router: str, load: float, now: float) -> None:
        self._reports[router] = now, load

    def decide(self, config: AutoscalingConfig, count: int, now: float) -> int:
        """Call it at even intervals. A change must have been wanted for the whole of its delay."""
        lifetime_s = 3 * config.metrics_interval_s + 1  # a router that has died sends no last report
        self._reports = {router: report for router, report in self._reports.items() if now - report[0] < lifetime_s}
        current = sum(load for _, load in self._reports.values())
        self._samples.append((now, current))
        while now - self._samples[0][0] > config.look_back_period_s:
            self._samples.popleft()
        if count == 0:
            return 1 if current else 0
        needed = sum(load for _, load in self._samples) / len(self._samples) / config.target_ongoing_requests
        factor = config.upscaling_factor if needed > count else config.downscaling_factor
        wanted = math.ceil(count + (needed - count) * factor - 1e-9)
        if wanted >= count > math.ceil(needed):
            wanted = count - 1  # a small factor slows the descent, and must not stop it
        wanted = min(max(wanted, config.min_replicas, needed > 0), config.max_replicas)
        if wanted == 0 and count > 1:
            wanted = 1  # the last replica has a delay of its own
        direction = (wanted > count) - (wanted < count)
        if direction != self._direction:
            self._direction, self._since = direction, now
        if now - self._since < _delay_s(config, direction, wanted):
            return count
        self._direction = 0
        return int(wanted)


def _delay_s(config: AutoscalingConfig, direction: int, wanted: int) -> float:
    if direction > 0:
        return config.upscale_delay_s
    if wanted == 0 and config.downscale_to_zero_delay_s is not None:
        return config.downscale_to_zero_delay_s
    return config.downscale_delay_s
