"""Adds up what this process records with `util.metrics`, until its next message takes it to the node."""

from __future__ import annotations

import bisect
import math

from skate._client.ledger import Ledger
from skate._client.link import Link
from skate._wire.messages import Measured
from skate._wire.series import Series


class Meters:
    def __init__(self, link: Link, ledger: Ledger) -> None:
        self._link, self._ledger = link, ledger
        self._batch = Measured(0, [], [])
        self._values: dict[tuple[object, ...], list[float]] = {}

    def measure(self, series: Series, value: float) -> None:
        name, kind, _, boundaries, tags = series
        key = (name, tags) if kind == "gauge" else series  # a gauge with two descriptions has one latest value
        with self._link.lock:
            if not any(note is self._batch for note in self._ledger.notes):
                self._batch, self._values = Measured(self._batch.number + 1, [], []), {}
                self._ledger.notes.append(self._batch)
                self._ledger.inbox.put(None)  # in case no other message comes along
            if (values := self._values.get(key)) is None:
                values = self._values[key] = [0.0] * (len(boundaries) + 2 if boundaries else 1)
                self._batch.series.append(series)
                self._batch.values.append(values)
            if boundaries:  # NaN is under no boundary
                values[-2 if math.isnan(value) else bisect.bisect_left(boundaries, value)] += 1
            values[-1] = value if kind == "gauge" else values[-1] + value
