"""What identifies a user's metric. It is apart from the messages, since Ray's workers may lack msgspec."""

from typing import Literal, NamedTuple


class Series(NamedTuple):
    name: str
    kind: Literal["counter", "gauge", "histogram"]
    description: str
    boundaries: tuple[float, ...]
    tags: tuple[tuple[str, str], ...]
