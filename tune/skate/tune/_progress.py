"""Counts a trial's iterations and time, and adds them to its reports."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from typing import Any

import skate.util
from skate.train._metrics import flatten

ANONYMOUS_METRIC = "_metric"
"""The name of a number that was reported without one."""

COUNTERS = ("training_iteration", "time_total_s", "timesteps_total", "episodes_total")

ADDED_KEYS = frozenset(
    "checkpoint_dir_name config date done experiment_tag hostname iterations_since_restore node_ip pid "  # noqa: SIM905
    "time_since_restore time_this_iter_s time_total_s timestamp training_iteration trial_id".split()
)


class Progress:
    def __init__(self, start: Mapping[str, Any] | None = None) -> None:
        self.counters = {"training_iteration": 0, "time_total_s": 0.0} | counters_of(start or {})
        self._iterations_here, self._time_here = 0, 0.0

    def stamp(self, metrics: Mapping[str, Any], elapsed_s: float) -> dict[str, Any]:
        result, counters = dict(metrics), self.counters
        if result.get("time_this_iter_s") is not None:
            elapsed_s = result["time_this_iter_s"]
        counters["training_iteration"] += 1
        counters["time_total_s"] += elapsed_s
        self._iterations_here += 1
        self._time_here += elapsed_s
        for unit in ("timesteps", "episodes"):
            if (count := result.get(f"{unit}_this_iter")) is not None:
                counters[f"{unit}_total"] = counters.get(f"{unit}_total", 0) + count
        return {
            **result,
            **{name: result.get(name, value) for name, value in counters.items()},
            "done": bool(result.get("done")),
            "date": time.strftime("%Y-%m-%d_%H-%M-%S"),
            "timestamp": int(time.time()),
            "time_this_iter_s": elapsed_s,
            "time_total_s": counters["time_total_s"],
            "pid": os.getpid(),
            "hostname": os.uname().nodename,
            "node_ip": skate.util.get_node_ip_address(),
            "time_since_restore": self._time_here,
            "iterations_since_restore": self._iterations_here,
        }


def counters_of(result: Mapping[str, Any]) -> dict[str, Any]:
    return {name: result[name] for name in COUNTERS if isinstance(result.get(name), int | float)}


def own_metrics(result: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in result.items() if name not in ADDED_KEYS}


def reported_names(result: Mapping[str, Any]) -> list[str]:
    """For an error about a metric that is missing."""
    return [*sorted(flatten(own_metrics(result))), "training_iteration", "time_total_s"]
