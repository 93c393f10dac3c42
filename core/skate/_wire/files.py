"""Writing into the store's files, as both clients and nodes do."""

import os


def write_at(descriptor: int, data: memoryview, position: int) -> None:
    """One call writes under 2 GiB, and less when the disk is nearly full."""
    while data:
        written = os.pwrite(descriptor, data, position)
        data, position = data[written:], position + written
