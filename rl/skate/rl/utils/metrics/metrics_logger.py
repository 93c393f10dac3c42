"""Where callbacks record numbers of their own."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from skate.rl._options import NONE, one_of, whole

__all__ = ["MetricsLogger"]

Key = str | tuple[str, ...]

_REDUCTIONS: dict[str, Callable[[Sequence[float]], float]] = {
    "mean": statistics.fmean,
    "min": min,
    "max": max,
    "sum": math.fsum,
    "lifetime_sum": math.fsum,
    "item": lambda values: values[-1],
}


@dataclass
class _Series:
    reduce: str
    window: int | None
    values: list[float] = field(default_factory=list)
    is_reported: bool = False

    def extend(self, values: Sequence[float]) -> None:
        if self.is_reported and self.window is None:
            self.values = [self.value] if self.reduce == "lifetime_sum" else []
        self.values += values
        self.is_reported = False

    @property
    def value(self) -> float:
        return _REDUCTIONS[self.reduce](self.values[-(self.window or 0) :])


class MetricsLogger:
    def __init__(self) -> None:
        self._series: dict[tuple[str, ...], _Series] = {}

    def log_value(self, key: Key, value: Any, *, reduce: str = "mean", window: int | None = None) -> None:
        """A result reduces the last `window` values, or else those since the result before. A tuple nests the key."""
        if (path := _path(key)) not in self._series:
            one_of(*_REDUCTIONS).check("reduce", reduce)
            (whole(1) | NONE).check("window", window)
            self._series[path] = _Series(reduce, window)
        self._series[path].extend([float(value)])

    def log_dict(self, values: Mapping[str, Any], *, key: Key = (), **options: Any) -> None:
        for name, value in values.items():
            if isinstance(value, Mapping):
                self.log_dict(value, key=(*_path(key), name), **options)
            else:
                self.log_value((*_path(key), name), value, **options)

    def peek(self, key: Key, default: Any = None) -> Any:
        return self._series[_path(key)].value if _path(key) in self._series else default

    def _take(self) -> MetricsLogger:
        """Move everything to a new logger, for a runner to send."""
        taken = MetricsLogger()
        taken._series, self._series = self._series, {}
        return taken

    def _merge(self, other: MetricsLogger) -> None:
        for path, series in other._series.items():
            self._series.setdefault(path, _Series(series.reduce, series.window)).extend(series.values)

    def _report(self, result: dict[str, Any]) -> None:
        """Put each value into `result`. One that nothing was added to since the last result stays, unless a sum."""
        for (*parents, name), series in self._series.items():
            place = result
            for parent in parents:
                place = place.setdefault(parent, {})
            is_spent = series.is_reported and series.reduce == "sum" and series.window is None
            place[name] = 0.0 if is_spent else series.value
            series.values, series.is_reported = series.values[-(series.window or 0) :], True


def _path(key: Key) -> tuple[str, ...]:
    return (key,) if isinstance(key, str) else tuple(key)
