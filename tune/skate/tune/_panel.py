"""Tune's panel on the dashboard. Each driver posts a line about its experiment in the key-value store."""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Callable, Mapping
from typing import Any

from skate.exceptions import RayError
from skate.util import kv

_PREFIX = "tune/1/experiment/"
"""The number is the version of the format."""
_PERIOD_S, _SILENCE_S = 2.0, 60.0
_KEPT = 20


class Notice:
    def __init__(self, folder: str) -> None:
        self._folder, self._key, self._due = folder, f"{_PREFIX}{time.time_ns()}", 0.0

    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def post(self, status: str, summary: str) -> None:
        with contextlib.suppress(RayError, ValueError):  # an experiment is not failed over its panel
            for old in kv.keys(_PREFIX)[: 1 - _KEPT] if not self._due else ():
                kv.delete(old)
            kv.put(self._key, json.dumps([time.time(), self._folder, status, summary]).encode())
        self._due = time.monotonic() + _PERIOD_S


def panel(read: Callable[[str], Mapping[str, bytes]]) -> dict[str, Any] | None:
    rows = [
        [folder, "SILENT" if status == "RUNNING" and time.time() - posted > _SILENCE_S else status, summary]
        for posted, folder, status, summary in map(json.loads, reversed(list(read(_PREFIX).values())))
    ]
    return {"title": "Tune experiments", "columns": ["Experiment", "Status", "Trials"], "rows": rows} if rows else None
