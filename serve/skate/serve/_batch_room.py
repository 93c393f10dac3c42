"""How many requests this process must take at once to fill its batches, and those of the deployments that it calls.

It is learned as they are used, since a batched function can be anywhere and can change its size. Any thread may ask.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable

on_change: Callable[[int], object] | None = None
"""A replica sets this, and gets the total."""

_rooms: dict[Hashable, int] = {}


def ask(who: Hashable, room: int) -> None:
    if on_change is not None and _rooms.get(who) != room:
        _rooms[who] = room
        on_change(sum(_rooms.values()))
