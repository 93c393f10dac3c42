"""Rules that end a trial or a whole experiment."""

from __future__ import annotations

import logging
import statistics
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any

from skate._common.checks import check_amount, check_choice, check_count, check_type
from skate.train._metrics import flatten, score
from skate.tune._progress import reported_names

__all__ = [
    "CombinedStopper",
    "ExperimentPlateauStopper",
    "FunctionStopper",
    "MaximumIterationStopper",
    "Stopper",
    "TimeoutStopper",
    "TrialPlateauStopper",
]

logger = logging.getLogger("skate.tune")


class Stopper:
    """An instance must pickle, since it is stored with the experiment."""

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        """Whether the trial that made this report should end."""
        return False

    def stop_all(self) -> bool:
        """Whether the experiment should end."""
        return False

    def _forget_trials(self) -> None:
        """A new experiment begins, which must not be stopped for what an earlier one did."""

    def _parts(self) -> Sequence[Stopper]:
        return ()

    def _limited_metrics(self) -> list[str]:
        """Those that have a limit in `stop={...}`."""
        return []


class FunctionStopper(Stopper):
    def __init__(self, function: Callable[[str, dict[str, Any]], bool]) -> None:
        self._function = function

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return self._function(trial_id, result)


class CombinedStopper(Stopper):
    """Stops when any of `stoppers` would."""

    def __init__(self, *stoppers: Stopper) -> None:
        for stopper in stoppers:
            check_type("Each of CombinedStopper's arguments", stopper, Stopper, "a Stopper")
        self._stoppers = stoppers

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        verdicts = [stopper(trial_id, result) for stopper in self._stoppers]  # each must see every report
        return any(verdicts)

    def stop_all(self) -> bool:
        return any(stopper.stop_all() for stopper in self._stoppers)

    def _forget_trials(self) -> None:
        for stopper in self._stoppers:
            stopper._forget_trials()

    def _parts(self) -> Sequence[Stopper]:
        return self._stoppers


class MaximumIterationStopper(Stopper):
    def __init__(self, max_iter: int) -> None:
        check_count("max_iter", max_iter, 1)
        self._max_iter = max_iter

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return bool(result["training_iteration"] >= self._max_iter)


class TimeoutStopper(Stopper):
    """Ends the experiment after it has run for `timeout`, not counting any time between a stop and its restore."""

    def __init__(self, timeout: float | timedelta) -> None:
        self._left_s = self._timeout_s = seconds("timeout", timeout)
        self._checked_at: float | None = None

    def _forget_trials(self) -> None:
        self._left_s, self._checked_at = self._timeout_s, None

    def stop_all(self) -> bool:
        now = time.monotonic()
        self._left_s -= 0 if self._checked_at is None else now - self._checked_at
        self._checked_at = now
        return self._left_s <= 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_checked_at": None}


class TrialPlateauStopper(Stopper):
    """Ends a trial when the standard deviation of its last `num_results` values is under `std`.

    With `metric_threshold`, the metric must also have got past that, in the direction of `mode`.
    """

    def __init__(
        self,
        metric: str,
        std: float = 0.01,
        num_results: int = 4,
        grace_period: int = 4,
        metric_threshold: float | None = None,
        mode: str | None = None,
    ) -> None:
        check_amount("std", std)
        check_count("num_results", num_results, 1)
        check_count("grace_period", grace_period, 0)
        check_choice("mode", mode, ("min", "max") if metric_threshold is not None else ("min", "max", None))
        self._metric, self._std, self._window, self._least = metric, std, num_results, max(num_results, grace_period)
        self._threshold, self._sign = metric_threshold, 1 if mode == "max" else -1
        self._recent: defaultdict[str, deque[float]] = defaultdict(deque)
        self._counts: Counter[str] = Counter()

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        if (value := _finite(self, result, self._metric)) is None:
            return False
        recent = self._recent[trial_id]
        recent.append(value)
        if len(recent) > self._window:
            recent.popleft()
        self._counts[trial_id] += 1
        is_good_enough = self._threshold is None or self._sign * (value - self._threshold) >= 0
        return self._counts[trial_id] >= self._least and is_good_enough and statistics.pstdev(recent) < self._std


class ExperimentPlateauStopper(Stopper):
    """Ends the experiment once the `top` best values have been within `std` for `patience` reports."""

    def __init__(self, metric: str, std: float = 0.001, top: int = 10, mode: str = "min", patience: int = 0) -> None:
        check_amount("std", std)
        check_count("top", top, 2)
        check_choice("mode", mode, ("min", "max"))
        check_count("patience", patience, 0)
        self._metric, self._std, self._top, self._mode, self._patience = metric, std, top, mode, patience
        self._forget_trials()

    def _forget_trials(self) -> None:
        self._best: list[float] = []
        self._flat_for = 0

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        if (value := _finite(self, result, self._metric)) is not None:
            self._best = sorted([*self._best, value], reverse=self._mode == "max")[: self._top]
            is_flat = len(self._best) == self._top and statistics.pstdev(self._best) <= self._std
            self._flat_for = self._flat_for + 1 if is_flat else 0
        return self.stop_all()

    def stop_all(self) -> bool:
        return self._flat_for >= max(1, self._patience)


class _Limits(Stopper):
    """Ends a trial when any metric is at or above its limit."""

    def __init__(self, limits: Mapping[str, Any]) -> None:
        self._limits = flatten(limits)
        for name, limit in self._limits.items():
            check_type(f"stop[{name!r}]", limit, (int, float), "a number")
        self._unseen = set(self._limits)

    def _limited_metrics(self) -> list[str]:
        return list(self._limits)

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        # A metric may first appear in a later report, so a missing one cannot be an error.
        if self._unseen and (missing := sorted(self._unseen - flatten(result).keys())):
            logger.warning("stop has limits on %s, but the first report has only %s.", missing, reported_names(result))
        self._unseen.clear()
        return any((value := score(result, name)) is not None and value >= at for name, at in self._limits.items())


def as_stopper(stop: Any) -> Stopper:
    if stop is None or isinstance(stop, Stopper):
        return stop or Stopper()
    if isinstance(stop, type):
        raise TypeError(f"stop needs an instance, such as {stop.__name__}(...), and not the class.")
    return _Limits(stop) if isinstance(stop, Mapping) else FunctionStopper(stop)


def seconds(name: str, duration: float | timedelta) -> float:
    return check_amount(name, duration.total_seconds() if isinstance(duration, timedelta) else duration)


def _finite(stopper: Stopper, result: dict[str, Any], metric: str) -> float | None:
    if metric not in flatten(result):
        raise ValueError(f"{type(stopper).__name__} needs {metric!r}, but the metrics are {reported_names(result)}.")
    value = score(result, metric)
    return None if value is None or abs(value) == float("inf") else value
