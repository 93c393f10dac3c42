"""TensorBoard's event files. `SummaryWriter` would cost a thread and a queue for each of thousands of trials."""

from __future__ import annotations

import numbers
import os
import socket
import struct
import time
from collections.abc import Mapping
from typing import Any

from skate.train._checks import require
from skate.train._metrics import flatten


def file_name() -> str:
    """A name for a new event file. TensorBoard reads a folder's files in the order of their names."""
    return f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}.{os.getpid()}"


def header() -> bytes:
    """What a file starts with."""
    return _record(wall_time=time.time(), file_version="brain.Event:2")


def scalars(metrics: Mapping[str, Any], step: int, wall_time: float | None = None, prefix: str = "") -> bytes:
    """A record of the metrics that are numbers, to append to a file."""
    values = [
        {"tag": name, "simple_value": float(value)}
        for name, value in flatten(metrics, prefix).items()
        if isinstance(value, numbers.Real) and not isinstance(value, bool)
    ]
    return _record(wall_time=time.time() if wall_time is None else wall_time, step=step, summary={"value": values})


def _record(**fields: Any) -> bytes:
    checksum = require("tensorboardX.record_writer").masked_crc32c
    event: bytes = require("tensorboardX.proto.event_pb2").Event(**fields).SerializeToString()
    length = struct.pack("<Q", len(event))
    return length + struct.pack("<I", checksum(length)) + event + struct.pack("<I", checksum(event))
