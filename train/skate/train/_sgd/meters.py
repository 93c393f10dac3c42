"""Running means of metrics and of times."""

from __future__ import annotations

import contextlib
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
    """Sum the workers' samples, and average their other numbers as one worker would have, over all those samples."""
    counts = [result.get(NUM_SAMPLES) for result in results]
    known = [count for count in counts if isinstance(count, int | float)]
    combined: dict[str, Any] = _mean(results, known if len(known) == len(counts) and any(known) else [1] * len(counts))
    return combined | ({NUM_SAMPLES: sum(known)} if known else {})


def _mean(values: Sequence[Any], weights: Sequence[float]) -> Any:
    """What is not made of numbers is the first worker's. A NaN counts, or a worker that has diverged would not show."""
    if all(isinstance(value, Mapping) for value in values):
        parts: dict[Any, list[tuple[Any, float]]] = defaultdict(list)
        for mapping, weight in zip(values, weights, strict=True):
            for name, value in mapping.items():
                parts[name].append((value, weight))
        return {name: _mean(*zip(*pairs, strict=True)) for name, pairs in parts.items()}
    if all(isinstance(value, numbers.Real) for value in values):
        can_differ = any(value != values[0] for value in values)
    else:
        can_differ = all(_is_float_array(value) and value.shape == values[0].shape for value in values)
    if not (can_differ and any(weights)):
        return values[0]
    return sum(value * weight for value, weight in zip(values, weights, strict=True) if weight) / sum(weights)


def _is_float_array(value: Any) -> bool:
    return hasattr(value, "shape") and "float" in str(getattr(value, "dtype", ""))
