"""The lanes that have tasks, in the order that they are served."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator

from skate._node.lanes import Lane


class WaitingLanes:
    """Lanes that differ only in amounts or environment are kept in one line.

    A program may give every task a `memory` of its own, and so a lane of its own. Once a resource that a whole line
    needs is used up, none of its other lanes has to be looked at.
    """

    def __init__(self) -> None:
        self._lines: dict[object, OrderedDict[Lane, None]] = {}
        self.count = 0

    def __iter__(self) -> Iterator[Lane]:
        return (lane for line in self._lines.values() for lane in line)

    def add(self, lane: Lane) -> None:
        if (line := self._lines.get(lane.kind)) is None:
            line = self._lines[lane.kind] = OrderedDict()
        line[lane] = None
        lane.is_waiting, self.count = True, self.count + 1

    def discard(self, lane: Lane) -> None:
        if lane.is_waiting:
            line = self._lines[lane.kind]
            del line[lane]
            if not line:
                del self._lines[lane.kind]
            lane.is_waiting, self.count = False, self.count - 1

    def send_to_back(self, lane: Lane) -> None:
        if lane.is_waiting:
            self._lines[lane.kind].move_to_end(lane)

    def firsts(self) -> list[Lane]:
        return [next(iter(line)) for line in self._lines.values()]

    def behind(self, first: Lane, is_shut_out: Callable[[Lane], bool]) -> Iterator[Lane]:
        """The other lanes of a line, for as long as they have a chance."""
        line = self._lines.get(first.kind)
        if line is not None and not is_shut_out(first):
            for lane in list(line):
                if lane is not first:
                    yield lane
                    if is_shut_out(lane):
                        return
