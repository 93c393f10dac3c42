"""Writing into the store's files, as both clients and nodes do."""

import os

_MAPPED_A_READ = 64 * 1024


def write_at(descriptor: int, data: memoryview, position: int) -> None:
    """One call writes under 2 GiB, and less when the disk is nearly full."""
    while data:
        written = os.pwrite(descriptor, data, position)
        data, position = data[written:], position + written


def copy_into(window: memoryview, data: bytes | memoryview, position: int) -> None:
    """For pages that exist. Linux maps them sixteen to a fault when they are read, but one when they are written."""
    span = window[position : position + len(data)]
    span[::_MAPPED_A_READ].tobytes()
    span[:] = data
