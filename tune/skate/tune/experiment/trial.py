"""One config, with all that is known of its training."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from skate.train import Checkpoint
from skate.train._checkpoint import checkpoint_in
from skate.train._metrics import flatten, score
from skate.train._result import ERROR_FILE
from skate.train._storage import Folder
from skate.tune.execution.placement_groups import PlacementGroupFactory

__all__ = ["Trial"]


class Row(NamedTuple):
    """A report, as JSON. Rows share the text of their config."""

    event: int
    metrics: str
    config: str

    @property
    def line(self) -> str:
        return f'{self.metrics[:-1]}, "config": {self.config}}}'


class StoredCheckpoint(NamedTuple):
    name: str
    event: int
    """Later reports are repeated by a trial that goes on from here."""
    metrics: dict[str, Any]


class Trial:
    """Tune makes and changes these. Callbacks, schedulers and analyses read them."""

    PENDING = "PENDING"
    RUNNING = "RUNNING"
    PAUSED = "PAUSED"
    TERMINATED = "TERMINATED"
    ERROR = "ERROR"

    def __init__(self, trainable_name: str, trial_id: str, config: dict[str, Any], experiment: Folder) -> None:
        self.trainable_name, self.trial_id, self.config = trainable_name, trial_id, config
        self.status = self.PENDING
        self.experiment_tag = ""
        self.evaluated_params: dict[str, Any] = {}
        self.last_result: dict[str, Any] = {}
        self.num_failures = 0
        self.error: BaseException | None = None
        self.placement_group_factory: PlacementGroupFactory | None = None
        self._name = self._dirname = f"{trainable_name}_{trial_id}"
        self._experiment = experiment
        self._config_text = self._reported_config_text = "{}"
        """The second has the changes that the trial's function has made."""
        self._rows: list[Row] = []
        self._checkpoints: list[StoredCheckpoint] = []
        self._checkpoints_made = 0

    @property
    def path(self) -> str:
        return self._folder.path

    local_path = logdir = path

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The latest."""
        return checkpoint_in(self._folder / self._checkpoints[-1].name) if self._checkpoints else None

    @property
    def error_file(self) -> str | None:
        return None if self.error is None else (self._folder / ERROR_FILE).path

    @property
    def metric_analysis(self) -> dict[str, dict[str, float]]:
        """For each metric that is a number: its `max`, `min`, `avg`, `last`, `last-5-avg` and `last-10-avg`."""
        rows = [flatten(json.loads(row.metrics)) for row in self._rows]
        names = {name: None for row in rows for name in row}
        columns = {name: [value for row in rows if (value := score(row, name)) is not None] for name in names}
        return {
            name: {"max": max(values), "min": min(values), "last": values[-1]}
            | {scope: sum(values[span]) / len(values[span]) for scope, span in AVERAGES.items()}
            for name, values in columns.items()
            if values
        }

    def is_finished(self) -> bool:
        return self.status in (self.TERMINATED, self.ERROR)

    def __repr__(self) -> str:
        return self._name

    @property
    def _folder(self) -> Folder:
        return self._experiment / self._dirname

    def _history(self) -> list[dict[str, Any]]:
        return [json.loads(row.line) for row in self._rows]

    def _kept_checkpoints(self) -> list[tuple[Checkpoint, dict[str, Any]]]:
        return [(checkpoint_in(self._folder / each.name), each.metrics) for each in self._checkpoints]


AVERAGES = {"avg": slice(None), "last-5-avg": slice(-5, None), "last-10-avg": slice(-10, None)}
