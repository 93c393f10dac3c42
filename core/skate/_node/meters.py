"""The figures that programs record with `util.metrics`.

Counters and histograms are added up over a node's processes. A gauge has a value for each process that sets it.
"""

from __future__ import annotations

from skate._node.clients import Client, Worker
from skate._wire import limits
from skate._wire.messages import Measured
from skate._wire.series import PROCESS_LABEL, Series


class Meters:
    def __init__(self) -> None:
        self.dropped = 0
        """The updates of series that there was no room for."""
        self._values: dict[tuple[Series, bytes], list[float]] = {}
        """By the series, without its description, and for a gauge by its process."""
        self._descriptions: dict[str, str] = {}
        self._gauges_of: dict[bytes, list[Series]] = {}
        self._setters: dict[Series, set[bytes]] = {}
        self._left_by: dict[Series, bytes] = {}
        """The process that has ended, for each gauge that no living one has set."""

    def rows(self) -> list[tuple[Series, list[float]]]:
        rows = []
        for (series, process), values in self._values.items():
            tags = (*series.tags, (PROCESS_LABEL, process.hex())) if process else series.tags
            rows.append((series._replace(description=self._descriptions.get(series.name, ""), tags=tags), values))
        return rows

    def on_measured(self, client: Client, measured: Measured) -> None:
        if measured.number <= client.measured:  # a client that was interrupted may send it again
            return
        client.measured = measured.number
        for given, values in zip(measured.series, measured.values, strict=True):
            series = _as_prometheus_sees(given)
            process = client.id if series.kind == "gauge" else b""
            if process and (ended := self._left_by.pop(series, None)):
                del self._values[series, ended]
            if (held := self._values.get((series, process))) is not None:
                held[:] = values if process else [sum(pair) for pair in zip(held, values, strict=True)]
            elif len(self._values) >= limits.METRIC_SERIES:
                self.dropped += 1
                continue
            else:
                self._values[series, process] = values
                if process:
                    self._gauges_of.setdefault(process, []).append(series)
                    self._setters.setdefault(series, set()).add(process)
            if given.description:
                self._descriptions.setdefault(series.name, given.description)

    def on_exit(self, client: Client) -> None:
        """An actor's gauges tell of that actor. A task's or a program's last value stays until another is set."""
        is_actor = isinstance(client, Worker) and client.actor is not None
        for series in self._gauges_of.pop(client.id, ()):
            (others := self._setters[series]).remove(client.id)
            if not others:
                del self._setters[series]
            if others or is_actor:
                del self._values[series, client.id]
            else:
                self._left_by[series] = client.id


def _as_prometheus_sees(series: Series) -> Series:
    """There, a description is no part of a series, and an empty label is no label."""
    name = series.name.removesuffix("_total") + "_total" if series.kind == "counter" else series.name
    return Series(name, series.kind, "", series.boundaries, tuple(tag for tag in series.tags if tag[1]))
