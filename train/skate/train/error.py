"""The errors of a training run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from skate.train._result import Result

__all__ = ["TrainingFailedError", "WorkerGroupError"]


class TrainingFailedError(RuntimeError):
    """A run could not be finished. `result` has what it had reported and stored by then."""

    result: Result | None = None


class WorkerGroupError(TrainingFailedError):
    """Workers raised, died or fell out of step. `worker_failures` has the first cause, by rank."""

    def __init__(self, error_message: str, worker_failures: Mapping[int, BaseException]) -> None:
        super().__init__(error_message)
        self.worker_failures = dict(worker_failures)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.worker_failures)
