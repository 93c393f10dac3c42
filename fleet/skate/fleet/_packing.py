"""Packs series into tasks by what they have cost so far, and finds the one that hangs or kills its worker."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import skate
from skate import exceptions
from skate.fleet._candidates import Candidate
from skate.fleet._records import Outcome
from skate.fleet._selection import fit_series, with_baseline
from skate.fleet._series import Series
from skate.fleet._settings import Method

_TASK_S = 0.2
"""Long enough to hide a task's overhead, and short enough for the workers to finish together."""
_PATIENCE_S = 3 * _TASK_S
"""After this long a task hands back the series that it has not begun."""
_MOST_SERIES, _MOST_BYTES = 1000, 2**23
_MISHAPS = (exceptions.TaskTimeoutError, exceptions.WorkerCrashedError, exceptions.OutOfMemoryError)


@dataclass(frozen=True)
class Needs:
    """What one series' fit may use."""

    num_cpus: float
    num_gpus: float
    timeout_s: float


class Packer:
    """It only decides."""

    def __init__(self, series: Iterator[Series]) -> None:
        self._series = series
        self._returned: deque[Series] = deque()
        self._suspects: deque[Series] = deque()
        self._seconds = self._bytes = 0.0
        self._most = 1

    def next_batch(self) -> list[Series]:
        if self._suspects:
            return [self._suspects.popleft()]
        room = min(_MOST_BYTES, _TASK_S * self._bytes / self._seconds) if self._seconds else 1
        batch: list[Series] = []
        while room > 0 and len(batch) < self._most:
            if (one := self._returned.popleft() if self._returned else next(self._series, None)) is None:
                break
            batch.append(one)
            room -= len(one.content)
        return batch

    def note_done(self, batch: Sequence[Series], count: int, seconds: float) -> None:
        """The first `count` took this long. Older measurements fade."""
        self._seconds = self._seconds / 2 + seconds
        self._bytes = self._bytes / 2 + sum(len(one.content) for one in batch[:count])
        self._most = min(_MOST_SERIES, max(self._most, 2 * count))
        self._returned += batch[count:]

    def note_mishap(self, batch: Sequence[Series]) -> None:
        """Any of them may be the cause, so each is tried alone."""
        self._suspects += batch


def _fit_batch(job: tuple[list[Candidate], Method], batch: list[Series]) -> tuple[list[Outcome], float]:
    began, outcomes = time.perf_counter(), []
    for series in batch:
        outcomes.append(fit_series(series, *job))
        if time.perf_counter() - began > _PATIENCE_S:
            break
    return outcomes, time.perf_counter() - began


def fit_all(
    series: Iterator[Series], candidates: list[Candidate], method: Method, needs: Needs
) -> Generator[list[Outcome]]:
    """Outcomes as they come. While none do, it yields an empty list now and then."""
    # By default a worker that has used a GPU is not used again.
    task = skate.remote(num_cpus=needs.num_cpus, num_gpus=needs.num_gpus, max_calls=0)(_fit_batch)
    together = task.options(timeout_s=needs.timeout_s + _PATIENCE_S, max_retries=0)
    alone = task.options(timeout_s=needs.timeout_s, max_retries=2)  # since a death may be the node's fault
    job, packer = skate.put((candidates, method)), Packer(series)
    running: dict[skate.ObjectRef[Any], list[Series]] = {}
    width, measured = 0, 0.0
    try:
        while True:
            if time.monotonic() - measured > 5:
                width, measured = _width(needs), time.monotonic()
            while len(running) < 2 * width and (batch := packer.next_batch()):
                running[(together if len(batch) > 1 else alone).remote(job, batch)] = batch
            if not running:
                return
            ready, _ = skate.wait(list(running), timeout=0.5)
            yield _concluded(ready[0], running.pop(ready[0]), packer, method, needs) if ready else []
    finally:
        with contextlib.suppress(exceptions.RayError):
            for ref in running:
                skate.cancel(ref, force=True)


def _concluded(
    ref: skate.ObjectRef[Any], batch: list[Series], packer: Packer, method: Method, needs: Needs
) -> list[Outcome]:
    try:
        outcomes, seconds = skate.get(ref)
    except (exceptions.NodeDiedError, exceptions.ObjectLostError):
        packer.note_mishap(batch)
        return []
    except _MISHAPS as error:
        if len(batch) > 1:
            packer.note_mishap(batch)
            return []
        is_late = isinstance(error, exceptions.TaskTimeoutError)
        cause = f"It was stopped after timeout_s, which is {needs.timeout_s:g}." if is_late else f"{error!s:.500}"
        return [with_baseline(batch[0], method, "failed", f"{type(error).__name__}: {cause}")]
    packer.note_done(batch, len(outcomes), seconds)
    return list(outcomes)


def _width(needs: Needs) -> int:
    cluster, asked = skate.cluster_resources(), {"CPU": needs.num_cpus, "GPU": needs.num_gpus}
    return max(1, int(min(cluster.get(name, 0) / amount for name, amount in asked.items() if amount)))
