"""The figures that programs record with `util.metrics`, added up over a node's processes."""

from __future__ import annotations

from skate._node.clients import Client
from skate._wire import limits
from skate._wire.messages import Measured
from skate._wire.series import Series


class Meters:
    def __init__(self) -> None:
        self.values: dict[Series, list[float]] = {}
        self.dropped = 0
        """The updates of series that there was no room for."""

    def on_measured(self, client: Client, measured: Measured) -> None:
        if measured.number <= client.measured:  # a client that was interrupted may send it again
            return
        client.measured = measured.number
        for series, values in zip(measured.series, measured.values, strict=True):
            if (held := self.values.get(series)) is None and len(self.values) >= limits.METRIC_SERIES:
                self.dropped += 1
            elif held is None or series.kind == "gauge":
                self.values[series] = values
            else:
                self.values[series] = [sum(pair) for pair in zip(held, values, strict=True)]
