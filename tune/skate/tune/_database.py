"""An experiment's SQLite file. All but the `pickles` table and `trials.config_pickle` can be read without any code."""

from __future__ import annotations

import contextlib
import json
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from skate._common.checks import check_folder_name
from skate.train._metrics import to_json
from skate.train._storage import Folder
from skate.tune import _endings
from skate.tune.error import TuneError
from skate.tune.experiment.trial import Row, StoredCheckpoint, Trial

FILE = "experiment.db"
SCHEMA_VERSION = 1
_APPLICATION_ID = int.from_bytes(b"SkTn", "big")

SUGGESTED, CLONED, EDITED = "suggested", "cloned", "edited"
"""The events whose data is a config. The last changes only the config of later reports, and not the trial's own."""
REPORTED = "reported"
"""Its data is the metrics."""
TERMINATED, FAILED, INTERRUPTED = "terminated", "failed", "interrupted"
"""Their data is the trial's `end_reason`, if that is known. The last is also recorded without one when it goes on."""

_SCHEMA = f"""
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {SCHEMA_VERSION};
CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE trials (
    id TEXT PRIMARY KEY, name TEXT NOT NULL, folder TEXT NOT NULL, tag TEXT NOT NULL, parameters TEXT NOT NULL,
    status TEXT NOT NULL, failures INTEGER NOT NULL, error TEXT, checkpoints_made INTEGER NOT NULL, config_pickle BLOB
);
CREATE TABLE events (
    number INTEGER PRIMARY KEY, trial TEXT NOT NULL, kind TEXT NOT NULL, data TEXT,
    superseded INTEGER NOT NULL DEFAULT 0
);
CREATE TABLE checkpoints (
    trial TEXT NOT NULL, name TEXT NOT NULL, event INTEGER NOT NULL, metrics TEXT NOT NULL, PRIMARY KEY (trial, name)
);
CREATE TABLE pickles (name TEXT PRIMARY KEY, event INTEGER NOT NULL, data BLOB NOT NULL);
"""


class Database:
    """Changes gather until `commit`, so a crash leaves the file as it was at one of those."""

    def __init__(self, connection: sqlite3.Connection, path: Path) -> None:
        self._connection, self._path = connection, path
        self._execute = connection.execute
        self.last_event: int = self._execute("SELECT coalesce(max(number), 0) FROM events").fetchone()[0]

    @staticmethod
    def create(path: Path) -> Database:
        """For a draft, which is flushed and renamed once it is whole."""
        connection = sqlite3.connect(path)
        connection.executescript(f"PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; {_SCHEMA}")
        return Database(connection, path)

    @staticmethod
    def open(path: Path, *, to_write: bool = False) -> Database:
        connection = sqlite3.connect(f"{path.absolute().as_uri()}?mode={'rw' if to_write else 'ro'}", uri=True)
        try:
            _check_format(connection, path)
            if to_write:
                # A commit then survives the process without waiting for the disk. A power cut can undo the last ones.
                connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")
            else:
                connection.execute("BEGIN")  # so that all reads see one moment of a running experiment
            return Database(connection, path)
        except BaseException as error:
            connection.close()
            if isinstance(error, sqlite3.DatabaseError):
                raise _unreadable(path, error) from None
            raise

    @property
    def has_changes(self) -> bool:
        return self._connection.in_transaction

    def commit(self) -> None:
        self._connection.commit()

    def close(self) -> None:
        """Drop what is not committed, and leave one file, which can be read on a disk that cannot be written."""
        self._connection.rollback()
        with contextlib.suppress(sqlite3.OperationalError):  # this is only a reader, or there is another one
            self._connection.executescript("PRAGMA busy_timeout = 0; PRAGMA journal_mode = DELETE")
        self._connection.close()

    def copy_to(self, path: Path) -> None:
        with contextlib.closing(sqlite3.connect(path)) as copy:
            self._connection.backup(copy)
            copy.execute("PRAGMA journal_mode = DELETE")

    def _select(self, query: str, *values: Any) -> Iterator[Any]:
        """SQLite finds a damaged page only when it reads that page."""
        try:
            yield from self._execute(f"SELECT {query}", values)
        except sqlite3.DatabaseError as error:
            raise _unreadable(self._path, error) from None

    def settings(self) -> dict[str, Any]:
        return {name: json.loads(value) for name, value in self._select("name, value FROM settings")}

    def put_settings(self, settings: Mapping[str, Any]) -> None:
        rows = [(name, to_json(value)) for name, value in settings.items()]
        self._connection.executemany("INSERT OR REPLACE INTO settings VALUES (?, ?)", rows)

    def pickles(self) -> dict[str, tuple[int, bytes]]:
        """Each with the number of the last event that it knows of."""
        return {name: (event, data) for name, event, data in self._select("name, event, data FROM pickles")}

    def put_pickle(self, name: str, data: bytes) -> None:
        self._execute("INSERT OR REPLACE INTO pickles VALUES (?, ?, ?)", (name, self.last_event, data))

    def add_trial(self, trial: Trial, parameters: str) -> None:
        names = map(_storable, (str(trial), trial._dirname, trial.experiment_tag))
        row = (trial.trial_id, *names, parameters, trial.status)
        self._execute("INSERT INTO trials VALUES (?, ?, ?, ?, ?, ?, 0, NULL, 0, NULL)", row)

    def update_trial(self, trial: Trial) -> None:
        error = None if trial.error is None else _storable(error_text(trial.error))
        self._execute(
            "UPDATE trials SET status = ?, failures = ?, error = ?, checkpoints_made = ? WHERE id = ?",
            (trial.status, trial.num_failures, error, trial._checkpoints_made, trial.trial_id),
        )

    def put_config_pickle(self, trial: Trial, data: bytes | None) -> None:
        self._execute("UPDATE trials SET config_pickle = ? WHERE id = ?", (data, trial.trial_id))

    def config_pickles(self) -> dict[str, bytes]:
        return dict(self._select("id, config_pickle FROM trials WHERE config_pickle IS NOT NULL"))

    def add_event(self, trial: Trial, kind: str, data: str | None = None) -> int:
        self.last_event += 1
        self._execute("INSERT INTO events VALUES (?, ?, ?, ?, 0)", (self.last_event, trial.trial_id, kind, data))
        return self.last_event

    def amend(self, row: Row) -> None:
        self._execute("UPDATE events SET data = ? WHERE number = ?", (row.metrics, row.event))

    def supersede(self, rows: Iterable[Row]) -> None:
        self._connection.executemany("UPDATE events SET superseded = 1 WHERE number = ?", ((r.event,) for r in rows))

    def events_after(self, number: int) -> Iterator[tuple[int, str, str, str]]:
        return self._select("number, trial, kind, data FROM events WHERE number > ? ORDER BY 1", number)

    def put_checkpoint(self, trial: Trial, checkpoint: StoredCheckpoint) -> None:
        metrics = to_json({name: value for name, value in checkpoint.metrics.items() if name != "config"})
        row = (trial.trial_id, checkpoint.name, checkpoint.event, metrics)
        self._execute("INSERT OR REPLACE INTO checkpoints VALUES (?, ?, ?, ?)", row)

    def drop_checkpoint(self, trial: Trial, name: str) -> None:
        self._execute("DELETE FROM checkpoints WHERE trial = ? AND name = ?", (trial.trial_id, name))

    def trials(self, folder: Folder) -> list[Trial]:
        """Their configs and metrics are as JSON has them."""
        trainable, trials = self.settings()["trainable"], {}
        columns = "id, name, folder, tag, parameters, status, failures, error, checkpoints_made"
        for trial_id, *row in self._select(f"{columns} FROM trials ORDER BY rowid"):
            trial = trials[trial_id] = Trial(trainable, trial_id, {}, folder)
            trial._name, trial._dirname, trial.experiment_tag, parameters, trial.status = row[:5]
            trial.num_failures, error, trial._checkpoints_made = row[5:]
            trial.evaluated_params, trial.error = json.loads(parameters), None if error is None else TuneError(error)
            check_folder_name("A trial's folder", trial._dirname)
        query = "number, trial, kind, data FROM events WHERE NOT superseded ORDER BY number"
        for number, trial_id, kind, data in self._select(query):
            trial = trials[trial_id]
            if kind == REPORTED:
                trial._rows.append(Row(number, data, trial._reported_config_text))
            elif kind in (SUGGESTED, CLONED):
                trial._config_text = trial._reported_config_text = data
                trial._cloned_at += (number,) if kind == CLONED else ()
            elif kind == EDITED:
                trial._reported_config_text = data
            elif kind in (TERMINATED, FAILED, INTERRUPTED):
                trial.end_reason = data or (_endings.FAILED if kind == FAILED else None)
        for trial in trials.values():
            trial.config = json.loads(trial._config_text)
            if trial._rows:
                trial.last_result = json.loads(trial._rows[-1].line)
                trial.last_result["done"] |= trial.status == Trial.TERMINATED
        for trial_id, name, event, metrics in self._select("* FROM checkpoints ORDER BY event, rowid"):
            check_folder_name("A checkpoint's name", name)
            trials[trial_id]._checkpoints.append(StoredCheckpoint(name, event, json.loads(metrics)))
        return list(trials.values())


def error_text(error: BaseException) -> str:
    return str(error) if isinstance(error, TuneError) else f"{type(error).__name__}: {error}"


def _unreadable(path: Path, error: sqlite3.DatabaseError) -> TuneError:
    return TuneError(
        f"Cannot read the experiment's records in {path}: {error}. Result.from_path() reads one trial's own folder."
    )


def _storable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _check_format(connection: sqlite3.Connection, path: Path) -> None:
    if connection.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
        raise TuneError(f"{path} is not the database of a Skate experiment.")
    if (version := connection.execute("PRAGMA user_version").fetchone()[0]) > SCHEMA_VERSION:
        raise TuneError(
            f"{path} has schema version {version}, and this Skate reads up to {SCHEMA_VERSION}. Upgrade it."
        )
