"""The outcome of a training run or of one trial."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from skate._common.checks import check_choice
from skate._common.packages import require
from skate.train._checkpoint import Checkpoint, checkpoint_in
from skate.train._manifest import Manifest
from skate.train._metrics import flatten, parse_lines, score
from skate.train._retention import ranking
from skate.train._storage import Folder

HISTORY_FILE = "result.json"
CONFIG_FILE = "params.json"
ERROR_FILE = "error.txt"

Row = dict[str, Any]


@dataclass(frozen=True)
class Unsent:
    """Stands for a return value that could not reach the driver."""

    cause: str

    def __str__(self) -> str:
        return (
            f"What the training function returned cannot reach the driver: {self.cause}. "
            "Return plain values, such as a state_dict(), or put it in a checkpoint."
        )


class Result:
    """`metrics` is the last report and `checkpoint` the latest. `best_checkpoints` has those kept, with their metrics.

    `history` gives every report, and is called on first use. By default it reads them from `path`.
    """

    def __init__(
        self,
        metrics: Row | None,
        checkpoint: Checkpoint | None,
        error: BaseException | None,
        path: str,
        metrics_dataframe: Any = None,
        best_checkpoints: Sequence[tuple[Checkpoint, Row]] | None = None,
        _storage_filesystem: Any = None,
        return_value: Any = None,
        *,
        config: Mapping[str, Any] | None = None,
        history: Sequence[Row] | Callable[[], Sequence[Row]] | None = None,
    ) -> None:
        self.metrics, self.checkpoint, self.error, self.path = metrics, checkpoint, error, path
        self.best_checkpoints = list(best_checkpoints or ())
        self.return_value = return_value
        self.config = (metrics or {}).get("config") if config is None else config
        self._filesystem, self._dataframe, self._history = _storage_filesystem, metrics_dataframe, history

    @classmethod
    def from_path(cls, path: str | os.PathLike[str], storage_filesystem: Any = None) -> Result:
        """Read a run's or a trial's folder. It needs neither the training code nor a cluster."""
        folder = Folder.at(path, storage_filesystem)
        manifest = Manifest.read(folder)
        if manifest is None and not folder.exists(HISTORY_FILE):
            raise FileNotFoundError(f"{folder} holds no run. Give the folder that was a result's `path`.")
        rows = read_history(folder)
        last = rows[-1] if rows else None
        if manifest is not None:
            stored = {entry.name: entry.metrics for entry in manifest.checkpoints}
            last = last if manifest.status == "running" else manifest.metrics
        else:
            # A trial that was cloned has trained other models before this one.
            own = itertools.takewhile(lambda row: _same_config(row, rows[-1]), reversed(rows))
            stored = {row["checkpoint_dir_name"]: row for row in own if row.get("checkpoint_dir_name")}
            stored = dict(reversed(stored.items()))
        kept = [(checkpoint_in(folder / name), metrics) for name, metrics in stored.items() if folder.exists(name)]
        return cls(
            last,
            kept[-1][0] if kept else None,
            RuntimeError(folder.read(ERROR_FILE).decode(errors="replace")) if folder.exists(ERROR_FILE) else None,
            folder.path,
            best_checkpoints=kept,
            _storage_filesystem=folder.filesystem,
            config=json.loads(folder.read(CONFIG_FILE)) if folder.exists(CONFIG_FILE) else None,
            history=rows,
        )

    @property
    def return_value(self) -> Any:
        """What rank 0's training function returned. Raises `RuntimeError` if that could not be sent to the driver."""
        if isinstance(value := vars(self)["return_value"], Unsent):
            raise RuntimeError(str(value))
        return value

    @return_value.setter
    def return_value(self, value: Any) -> None:
        vars(self)["return_value"] = value

    @property
    def filesystem(self) -> Any:
        return Folder(self.path, self._filesystem).arrow_filesystem

    @property
    def metrics_history(self) -> list[Row]:
        """Every report, oldest first."""
        if self._history is None:
            self._history = read_history(Folder(self.path, self._filesystem))
        elif callable(self._history):
            self._history = self._history()
        return list(self._history)

    @property
    def metrics_dataframe(self) -> Any:
        """Every report as a row of a pandas frame, with nested metrics in columns named `a/b`."""
        if self._dataframe is None:
            self._dataframe = require("pandas", "train").DataFrame([flatten(row) for row in self.metrics_history])
        return self._dataframe

    def get_best_checkpoint(self, metric: str, mode: str) -> Checkpoint:
        """The kept checkpoint that was reported with the best value of `metric`. NaN is never the best."""
        check_choice("mode", mode, ("max", "min"))
        if not self.best_checkpoints:
            raise RuntimeError(f"The run at {self.path} has no checkpoint. Pass one to report().")
        reports = [metrics for _, metrics in self.best_checkpoints]
        best = ranking(reports, metric, mode)[-1]
        if score(reports[best], metric) is None:
            names = sorted({name for metrics in reports for name in flatten(metrics)})
            raise RuntimeError(f"No checkpoint has a number for {metric!r}. They were reported with {names}.")
        return self.best_checkpoints[best][0]

    def __repr__(self) -> str:
        metrics = self.metrics and {key: value for key, value in self.metrics.items() if key != "config"}
        error = f"error={type(self.error).__name__}, " if self.error else ""
        return f"Result({error}metrics={metrics}, checkpoint={self.checkpoint}, path={self.path!r})"


def read_history(folder: Folder) -> list[Row]:
    try:
        return parse_lines(folder.read(HISTORY_FILE)) if folder.exists(HISTORY_FILE) else []
    except ValueError as error:
        raise ValueError(f"{folder / HISTORY_FILE} is damaged. {error} Mend or delete it.") from None


def _same_config(one: Row, other: Row) -> bool:
    """As text, in which NaN equals itself."""
    return json.dumps(one.get("config"), sort_keys=True) == json.dumps(other.get("config"), sort_keys=True)
