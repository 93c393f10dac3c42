"""One config, with all that is known of its training."""

from __future__ import annotations

import json
import math
from typing import Any, NamedTuple

from skate.train import Checkpoint
from skate.train._checkpoint import checkpoint_in
from skate.train._metrics import flatten, score
from skate.train._result import ERROR_FILE
from skate.train._storage import Folder
from skate.tune import _endings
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

    end_reason: str | None = None
    """Why it ended or was cut short, such as "finished", "scheduler" or "time_budget_s". None while it goes on."""
    _cloned_at: tuple[int, ...] = ()
    """The events at which it was given a new config and a copy of another trial's checkpoint."""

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
        """The latest that it made with the config of its last report."""
        return self._latest_of(self._matching_checkpoints())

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
        return [(checkpoint_in(self._folder / each.name), each.metrics) for each in self._matching_checkpoints()]

    def _latest_of(self, checkpoints: list[StoredCheckpoint]) -> Checkpoint | None:
        return checkpoint_in(self._folder / checkpoints[-1].name) if checkpoints else None

    @property
    def _status_text(self) -> str:
        return f"{self.status} ({self.end_reason})" if _endings.is_notable(self.end_reason) else self.status

    # A trial that is cloned trains several models in turn. Its result is about the one that made its last report.

    def _last_model_span(self) -> tuple[float, float]:
        """The events between which it trained that model."""
        last = self._rows[-1].event if self._rows else 0
        earlier, later = (at for at in self._cloned_at if at < last), (at for at in self._cloned_at if at > last)
        return max(earlier, default=-1), min(later, default=math.inf)

    def _matching_checkpoints(self) -> list[StoredCheckpoint]:
        start, end = self._last_model_span()
        return [each for each in self._checkpoints if start < each.event < end]

    def _matching_rows(self) -> list[Row]:
        start, _ = self._last_model_span()
        return [row for row in self._rows if row.event > start]

    def _is_borrowed(self, checkpoint: StoredCheckpoint) -> bool:
        return checkpoint.event in self._cloned_at

    @property
    def _has_untried_config(self) -> bool:
        """Whether it has been cloned since its last report."""
        return bool(self._cloned_at and self._rows) and self._cloned_at[-1] > self._rows[-1].event

    def _set_config(self, config: dict[str, Any]) -> None:
        flat, self.config = flatten(config), config
        self.evaluated_params = {name: flat.get(name, old) for name, old in self.evaluated_params.items()}

    def _forget_untried_config(self) -> None:
        """For a trial that will not run again in this process. The records keep that config for a restore."""
        if self._has_untried_config:
            self._set_config(self.last_result["config"])


AVERAGES = {"avg": slice(None), "last-5-avg": slice(-5, None), "last-10-avg": slice(-10, None)}
