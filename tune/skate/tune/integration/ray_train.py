"""Reports from a trainer that is run inside a trial's function."""

from __future__ import annotations

from typing import Any

from skate.train import Checkpoint, UserCallback, get_context, report

__all__ = ["CHECKPOINT_PATH_KEY", "TuneReportCallback"]

CHECKPOINT_PATH_KEY = "checkpoint_path"


class TuneReportCallback(UserCallback):
    """Passes on rank 0's metrics. A checkpoint stays in the trainer's storage, and only its path is reported."""

    def __init__(self) -> None:
        if get_context().trial_id is None:
            raise RuntimeError("TuneReportCallback works only in a function that Tune is running.")

    def after_report(self, run_context: Any, metrics: list[dict[str, Any]], checkpoint: Checkpoint | None) -> None:
        report(metrics[0] | ({} if checkpoint is None else {CHECKPOINT_PATH_KEY: checkpoint.path}))
