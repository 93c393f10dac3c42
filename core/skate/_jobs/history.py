"""Job records, in SQLite. Each has a number that is never used again, which names its files."""

from __future__ import annotations

import sqlite3

import msgspec

from skate._jobs.details import JobDetails
from skate.exceptions import RaySystemError

SCHEMA_VERSION = 1

_SCHEMA = f"""
BEGIN;
CREATE TABLE jobs (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    submission_id TEXT NOT NULL UNIQUE,
    details TEXT NOT NULL
);
PRAGMA user_version = {SCHEMA_VERSION};
COMMIT;
"""


class UnknownJobError(Exception):
    pass


class History:
    def __init__(self, path: str) -> None:
        try:
            self._database = sqlite3.connect(path, isolation_level=None)
            (version,) = self._database.execute("PRAGMA user_version").fetchone()
            if version == 0:
                self._database.executescript(_SCHEMA)
        except sqlite3.Error as error:
            raise RaySystemError(
                f"Cannot read the job records in {path}: {error}. Move its folder away to begin without them."
            ) from None
        if version not in (0, SCHEMA_VERSION):
            self.close()
            raise RaySystemError(
                f"The job records in {path} have schema version {version}, and this Skate reads {SCHEMA_VERSION}. "
                "Upgrade Skate, or move their folder away to begin without them."
            )

    def add(self, job: JobDetails) -> int:
        try:
            self._database.execute("INSERT INTO jobs (details, submission_id) VALUES (?, ?)", _row(job))
        except sqlite3.IntegrityError:
            raise ValueError(
                f"A job with the submission_id {job.submission_id!r} already exists. Delete it, or choose another."
            ) from None
        return self.find(job.submission_id)[0]

    def update(self, job: JobDetails) -> None:
        self._database.execute("UPDATE jobs SET details = ? WHERE submission_id = ?", _row(job))

    def remove(self, number: int) -> None:
        self._database.execute("DELETE FROM jobs WHERE number = ?", (number,))

    def find(self, id: str) -> tuple[int, JobDetails]:
        found = self._database.execute("SELECT number, details FROM jobs WHERE submission_id = ?", (id,)).fetchone()
        if found is None:
            raise UnknownJobError(f"The job {id!r} does not exist. `skate job list` shows those that do.")
        return found[0], msgspec.json.decode(found[1], type=JobDetails)

    def all(self) -> list[JobDetails]:
        """Oldest first."""
        rows = self._database.execute("SELECT details FROM jobs ORDER BY number")
        return [msgspec.json.decode(details, type=JobDetails) for (details,) in rows]

    def close(self) -> None:
        self._database.close()


def _row(job: JobDetails) -> tuple[str, str]:
    return msgspec.json.encode(job).decode(), job.submission_id
