"""TensorBoard's event files, as bytes to append.

A `SummaryWriter` costs a thread for each run, and importing one takes longer than a sweep of cheap trials. Scalars
need only a few fields of the `Event` message, so they are encoded here.
"""

from __future__ import annotations

import functools
import math
import os
import struct
import time
from collections.abc import Mapping
from typing import Any

from skate.train._metrics import flatten, number

_LARGEST_FLOAT32 = 3.4028234e38


def file_name() -> str:
    """A name for a new event file. TensorBoard reads a folder's files in the order of their names."""
    return f"events.out.tfevents.{time.time():.6f}.{os.uname().nodename}.{os.getpid()}"


def header() -> bytes:
    """What a file starts with."""
    return _event(time.time(), 0, _field(3, b"brain.Event:2"))


def scalars(metrics: Mapping[str, Any], step: int, wall_time: float | None = None, prefix: str = "") -> bytes:
    """A record of the metrics that are numbers."""
    summary = b"".join(
        _field(1, _field(1, name.encode(errors="replace")) + b"\x15" + _float32(amount))
        for name, value in flatten(metrics, prefix).items()
        if not isinstance(value, bool | list | tuple) and (amount := number(value)) is not None
    )
    return _event(time.time() if wall_time is None else wall_time, step, _field(5, summary))


def restart(step: int) -> bytes:
    """A record that makes TensorBoard forget `step` and all later ones."""
    return _event(time.time(), step, _field(7, b"\x08\x01"))  # SessionLog(status=START)


def _event(wall_time: float, step: int, content: bytes) -> bytes:
    event = b"\x09" + struct.pack("<d", wall_time) + b"\x10" + _varint(step % 2**64) + content
    length = struct.pack("<Q", len(event))
    return length + _checksum(length) + event + _checksum(event)


def _field(number: int, content: bytes) -> bytes:
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def _float32(value: float) -> bytes:
    if abs(value) > _LARGEST_FLOAT32:
        value = math.inf if value > 0 else -math.inf
    return struct.pack("<f", value)


def _varint(number: int) -> bytes:
    encoded = bytearray()
    while number > 127:
        encoded.append(number & 127 | 128)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def _checksum(data: bytes) -> bytes:
    """CRC-32C, masked as TFRecord files have it."""
    table, crc = _crc_table(), 0xFFFFFFFF
    for byte in data:
        crc = table[(crc ^ byte) & 255] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


@functools.cache
def _crc_table() -> list[int]:
    table = list(range(256))
    for _ in range(8):
        table = [entry >> 1 ^ (0x82F63B78 if entry & 1 else 0) for entry in table]
    return table
