"""Hooks that run in the process that called `fit`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from skate.train._checkpoint import Checkpoint
from skate.train._config import RunConfig, ScalingConfig


@dataclass(frozen=True)
class RunContext:
    run_config: RunConfig
    train_loop_config: Mapping[str, Any] | None
    scaling_config: ScalingConfig

    def get_run_config(self) -> RunConfig:
        return self.run_config


class UserCallback:
    """Subclass it, and list an instance in `RunConfig(callbacks=...)`. An exception from a hook ends the run."""

    def after_report(
        self, run_context: RunContext, metrics: list[dict[str, Any]], checkpoint: Checkpoint | None
    ) -> None:
        """Called with each rank's metrics and the stored checkpoint, while the ranks wait."""

    def after_exception(self, run_context: RunContext, worker_exceptions: dict[int, BaseException]) -> None:
        """Called after each failure, whether or not the group will restart."""
