"""Running means of metrics and of times."""

from __future__ import annotations

import contextlib
import math
import numbers
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

BATCH_COUNT = "batch_count"
BATCH_SIZE = "*batch_size"
"""In a config, the size of a batch over all workers. Each worker's config has its share."""
NUM_SAMPLES = "num_samples"


class AverageMeter:
    """The last value, and the mean of all."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.val: Any = 0
        self.sum: Any = 0
        self.count = 0

    def update(self, val: Any, n: int = 1) -> None:
        self.val = val
        self.sum += val * n
        self.count += n

    @property
    def avg(self) -> Any:
        return self.sum / self.count if self.count else 0


class AverageMeterCollection:
    """A meter for each metric of a run of batches."""

    def __init__(self) -> None:
        self._meters: dict[str, AverageMeter] = defaultdict(AverageMeter)
        self._batches = self.n = 0

    def update(self, metrics: Mapping[str, Any], n: int = 1) -> None:
        self._batches += 1
        self.n += n
        for name, value in metrics.items():
            self._meters[name].update(value, n)

    def summary(self) -> dict[str, Any]:
        summary: dict[str, Any] = {BATCH_COUNT: self._batches, NUM_SAMPLES: self.n}
        for name, meter in self._meters.items():
            summary |= {name: meter.avg, f"last_{name}": meter.val}
        return summary


class Timers:
    def __init__(self) -> None:
        self._meters: dict[str, AverageMeter] = defaultdict(AverageMeter)

    @contextlib.contextmanager
    def record(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._meters[name].update(time.perf_counter() - began)

    def take(self) -> dict[str, float]:
        """The mean times since this was last called."""
        means = {f"mean_{name}_s": meter.avg for name, meter in self._meters.items()}
        self._meters.clear()
        return means


def combine(results: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Sum the workers' samples and average their other numbers, leaving out NaN. The rest is the first worker's."""
    combined = dict(results[0])
    for name, first in results[0].items():
        values = [result[name] for result in results if name in result]
        if name == NUM_SAMPLES:
            combined[name] = sum(values)
        elif all(isinstance(value, numbers.Real) for value in values) and any(value != first for value in values):
            known = [value for value in values if not math.isnan(value)]
            combined[name] = sum(known) / len(known) if known else math.nan
    return combined
