"""The files beside a trial's checkpoints. They only repeat the database, so they can always be written again."""

from __future__ import annotations

import csv
import io
import json
import os
from collections.abc import Iterable
from typing import Any

from skate._common.text import spreadsheet_text
from skate.train import _tensorboard
from skate.train._metrics import flatten
from skate.train._result import CONFIG_FILE, ERROR_FILE, HISTORY_FILE
from skate.train._storage import Folder
from skate.tune._artifacts import EARLIER_ERRORS_FILE, EVENTS_FILE, TABLE_FILE
from skate.tune._database import error_text
from skate.tune._progress import own_metrics
from skate.tune.experiment.trial import Trial

TAG_PREFIX = "ray/tune/"


class TrialFiles:
    def __init__(self, root: Folder) -> None:
        self._root = root
        self._columns: dict[Trial, list[str]] = {}
        """Of the trials whose files are there to be appended to."""
        self._untidy: set[Trial] = set()
        self._sizes: dict[Trial, dict[str, int]] = {}
        """A file of another size has been written by the trial itself, and is left to it."""
        self.changed: set[str] = set()

    def write_config(self, trial: Trial) -> None:
        text = trial._rows[-1].config if trial._has_untried_config else trial._config_text
        self._put(trial, CONFIG_FILE, "wb", json.dumps(json.loads(text), indent=2).encode())

    def add_last_row(self, trial: Trial) -> None:
        if (columns := self._columns.get(trial)) is None:
            self.rewrite(trial)
            return
        metrics = json.loads(trial._rows[-1].metrics)
        flat = flatten(metrics)
        if not flat.keys() <= set(columns):
            self._untidy.add(trial)
        self._put(trial, HISTORY_FILE, "ab", f"{trial._rows[-1].line}\n".encode())
        self._put(trial, TABLE_FILE, "ab", _table([[flat.get(name) for name in columns]]))
        self._put(trial, EVENTS_FILE, "ab", _scalars(metrics))

    def rewrite(self, trial: Trial) -> None:
        results = [json.loads(row.metrics) for row in trial._rows]
        flat = list(map(flatten, results))
        columns = list({name: None for row in flat for name in row})
        self._put(trial, HISTORY_FILE, "wb", "".join(f"{row.line}\n" for row in trial._rows).encode())
        self._put(trial, TABLE_FILE, "wb", _table([columns, *([row.get(name) for name in columns] for row in flat)]))
        self._put(trial, EVENTS_FILE, "wb", _tensorboard.header() + b"".join(map(_scalars, results)))
        self._untidy.discard(trial)
        if columns:
            self._columns[trial] = columns

    def forget(self, trial: Trial) -> None:
        """Some of the trial's rows have changed, so the next one cannot simply be appended."""
        self._columns.pop(trial, None)
        self.amended(trial)

    def amended(self, trial: Trial) -> None:
        self._untidy.add(trial)

    def tidy(self, trial: Trial) -> None:
        """For a trial that has stopped running."""
        if trial in self._untidy:
            self.rewrite(trial)
        if trial.is_finished():
            self._columns.pop(trial, None)
            self._sizes.pop(trial, None)

    def write_error(self, trial: Trial, error: BaseException) -> None:
        text = f"Failure {trial.num_failures}\n{error_text(error)}\n\n"
        self._put(trial, ERROR_FILE, "ab", text.encode(errors="backslashreplace"))

    def clear_error(self, trial: Trial) -> None:
        """`error.txt` marks a trial as failed. What it overcame is kept under another name."""
        for folder in {self._root / trial._dirname, trial._folder}:
            if folder.exists(ERROR_FILE):
                folder.write_in_place(EARLIER_ERRORS_FILE, [folder.read(ERROR_FILE)])
                folder.delete_file(ERROR_FILE)

    def folder_to_change(self, trial: Trial) -> Folder:
        folder = self._root / trial._dirname
        if trial._dirname not in self.changed:
            self.changed.add(trial._dirname)
            folder.make()
        return folder

    def _put(self, trial: Trial, name: str, mode: str, data: bytes) -> None:
        folder = self.folder_to_change(trial).path
        if (sizes := self._sizes.get(trial)) is None:  # the trial has yet to run, so what is there can be replaced
            sizes = self._sizes[trial] = {
                each.name: each.stat(follow_symlinks=False).st_size for each in os.scandir(folder)
            }
        with open(os.path.join(folder, name), "ab") as file:
            if (size := file.tell()) != sizes.get(name, 0) and name != ERROR_FILE:
                sizes[name] = -1
                return
            if mode == "wb" and size:
                size = file.truncate(0)
            sizes[name] = size + file.write(data)


def _table(rows: Iterable[list[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows([spreadsheet_text(cell) if type(cell) is str else cell for cell in row] for row in rows)
    return text.getvalue().encode(errors="backslashreplace")


def _scalars(result: dict[str, Any]) -> bytes:
    shown = own_metrics(result) | {name: result[name] for name in ("time_this_iter_s", "time_total_s")}
    step = result.get("timesteps_total") or result["training_iteration"]
    return _tensorboard.scalars(
        shown, int(step) if isinstance(step, int | float) else 0, result["timestamp"], TAG_PREFIX
    )
