"""Writes results for TensorBoard when an algorithm runs by itself. In a trial, Tune writes them."""

from __future__ import annotations

import math
import numbers
import re
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tensorboardX import RecordWriter
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary

_HOME = "~/ray_results"


def new_folder(algorithm: str, env: str) -> str:
    (home := Path(_HOME).expanduser()).mkdir(parents=True, exist_ok=True)
    name = re.sub(r"[^\w.-]+", "-", f"{algorithm}_{env}")[:80]
    return tempfile.mkdtemp(prefix=f"{name}_{time.strftime('%F_%H-%M-%S')}_", dir=home)


class EventFile:
    """Unlike a `SummaryWriter` it has no thread, and each result is on disk when `write` returns."""

    def __init__(self, folder: str) -> None:
        Path(folder).mkdir(parents=True, exist_ok=True)
        self._records = RecordWriter(f"{folder}/events.out.tfevents.{time.time():.6f}")
        self._append(file_version="brain.Event:2")

    def write(self, result: Mapping[str, Any], step: int) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in _scalars(result, "ray/tune/")]
        self._append(step=step, summary=Summary(value=values))

    def close(self) -> None:
        self._records.close()

    def _append(self, **fields: Any) -> None:
        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._records.flush()


def _scalars(result: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, float]]:
    for key, value in result.items():
        if isinstance(value, Mapping) and key != "config":
            yield from _scalars(value, f"{prefix}{key}/")
        elif isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value):
            yield f"{prefix}{key}", float(value)
