"""What identifies a user's metric. It is apart from the messages, since Ray's workers may lack msgspec."""

from typing import Literal, NamedTuple

PROCESS_LABEL = "WorkerId"
"""Tells apart the gauges of a node's processes. Dashboards that were made for Ray know it by this name."""


class Series(NamedTuple):
    name: str
    kind: Literal["counter", "gauge", "histogram"]
    description: str
    boundaries: tuple[float, ...]
    tags: tuple[tuple[str, str], ...]
    """In the order of their keys."""
