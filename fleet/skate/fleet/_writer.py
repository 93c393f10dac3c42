"""Changes a fleet's folder. One process does so at a time, and may be killed at any moment.

A record is on disk before the index names it, and a version appears in one transaction.
"""

from __future__ import annotations

import contextlib
import datetime
import os
import sqlite3
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from skate._common.locks import sole_writer
from skate.fleet import _registry as registry
from skate.fleet._errors import FleetError
from skate.fleet._records import Outcome
from skate.fleet._registry import INDEX, PACKS, Registry, pack_path
from skate.fleet._settings import Settings

_LOCK, _DRAFT = "lock", "index.draft"
_PACK_BYTES = 2**28
_COMMIT_S = 1.0
_FIT = ("digest", *Outcome._fields[1:-1], "pack", "start", "size", "crc")
_ADD_FIT = f"INSERT INTO fits ({', '.join(_FIT)}) VALUES ({', '.join('?' * len(_FIT))})"


def check_folder(folder: Path) -> None:
    if folder.exists() and not (folder / INDEX).exists():
        if not folder.is_dir():
            raise FleetError(f"{folder} is a file. A fleet is a folder.")
        if others := [name for name in os.listdir(folder) if not name.startswith((".", _LOCK, _DRAFT, PACKS))]:
            raise FleetError(f"{folder} holds no fleet, but other things such as {others[0]}. Choose an empty folder.")


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[Writer]:
    """It makes the folder, if there is none."""
    check_folder(folder)
    (folder / PACKS).mkdir(parents=True, exist_ok=True)
    taken = FleetError(f"Another program is writing to {folder}. Wait for it to finish.")
    with sole_writer(folder / _LOCK, taken):
        if not (folder / INDEX).exists():
            (folder / _DRAFT).unlink(missing_ok=True)
            with contextlib.closing(sqlite3.connect(folder / _DRAFT)) as draft:
                draft.executescript(f"PRAGMA journal_mode = OFF; {registry.SCHEMA}")
            (folder / _DRAFT).rename(folder / INDEX)
        with registry.opened(folder, upgrades=True) as index, contextlib.closing(Writer(index)) as writer:
            yield writer


class _Packs:
    """Appends to the last pack. What a killed writer left at its end is never read."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: BinaryIO | None = None
        self.number = max(self.numbers(), default=1)

    def numbers(self) -> list[int]:
        return [int(path.stem) for path in (self._folder / PACKS).glob("[0-9]*.pack")]

    def append(self, content: bytes) -> tuple[int, int]:
        while self._file is None or self._file.tell() >= _PACK_BYTES:
            if self._file:
                self.begin_another()
            self._file = open(pack_path(self._folder, self.number), "ab")  # noqa: SIM115
        start = self._file.tell()
        self._file.write(content)
        return self.number, start

    def begin_another(self) -> None:
        self.sync()
        self.number += 1

    def sync(self) -> None:
        if file := self._file:
            self._file = None
            with file:
                file.flush()
                os.fsync(file.fileno())
            folder = os.open(self._folder / PACKS, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)


class Writer:
    def __init__(self, index: Registry) -> None:
        self.index, self._database, self._packs = index, index.database, _Packs(index.folder)
        self._fits: list[tuple[str, tuple[Any, ...]]] = []
        self._kept: list[tuple[str, int]] = []
        self._committed = time.monotonic()
        self.reused = 0
        self._database.execute("CREATE TEMP TABLE staged (key TEXT PRIMARY KEY, fit INTEGER) WITHOUT ROWID")

    def close(self) -> None:
        """What has been fitted is kept for the next run, also after Ctrl-C."""
        self._commit()

    def reuse(self, key: str, digest: bytes, even_failed: bool) -> bool:
        """Put the latest fit with this digest in the next version, if there is one."""
        rows = self.index.query("SELECT id, state FROM fits WHERE digest = ? ORDER BY id DESC LIMIT 1", digest)
        if not rows or (rows[0][1] == "failed" and not even_failed):
            return False
        self._kept.append((key, rows[0][0]))
        self.reused += 1
        return True

    def add(self, digest: bytes, outcome: Outcome) -> None:
        record = outcome.record
        place = *self._packs.append(record), len(record), zlib.crc32(record)
        self._fits.append((outcome.key, (digest, *outcome[1:-1], *place)))

    def commit_if_due(self) -> None:
        if time.monotonic() - self._committed > _COMMIT_S:
            self._commit()

    def _commit(self) -> None:
        fits, kept, self._fits, self._kept = self._fits, self._kept, [], []
        self._packs.sync()
        with self._database as database:
            for key, row in fits:
                added = database.execute(_ADD_FIT, row)
                kept.append((key, added.lastrowid or 0))
            database.executemany("INSERT INTO staged VALUES (?, ?)", kept)
        self._committed = time.monotonic()

    def publish(self, settings: Settings) -> bool:
        """Make what has been added and reused the current version, unless it is that already."""
        self._commit()
        query, staged = self.index.query, "staged JOIN fits ON fits.id = fit"
        states = {state: rest for state, *rest in query(f"SELECT state, count(*), error FROM {staged} GROUP BY state")}
        is_any_fitted = f"SELECT 1 FROM {staged} WHERE state = 'fitted' OR (state = 'short' AND model != ?) LIMIT 1"
        if "failed" in states and not query(is_any_fitted, settings.method.baseline):
            with self._database as database:  # since the cause is likely to be mended outside the table and the model
                database.execute("DELETE FROM fits WHERE id IN (SELECT fit FROM staged EXCEPT SELECT fit FROM members)")
            raise FleetError(f"No series could be fitted, so nothing was published. For one: {states['failed'][1]}")
        count = sum(count for count, _ in states.values())
        if (current := self.index.current()) and (version := self.index.version(current)).settings == settings:
            news = query("SELECT * FROM staged EXCEPT SELECT key, fit FROM members WHERE version = ? LIMIT 1", current)
            if version.series == count and not news:
                return False
        libraries = f"[{','.join(text for (text,) in query(f'SELECT DISTINCT libraries FROM {staged}'))}]"
        now = datetime.datetime.now().astimezone().isoformat(timespec="seconds")
        row = now, msgspec.json.encode(settings).decode(), libraries, count, self.reused
        with self._database as database:
            number = database.execute("INSERT INTO versions VALUES (NULL, ?, ?, ?, ?, ?)", row).lastrowid
            database.execute("INSERT INTO members SELECT ?, key, fit FROM staged", [number])
            database.execute("UPDATE current SET version = ?", [number])
        return True

    def roll_back(self, number: int | None) -> int:
        if number is None:
            current = self.index.version().number
            if not (earlier := [one for one in self.index.numbers() if one < current]):
                raise FleetError(f"{self.index.folder} has no version before {current}, which is the current one.")
            number = earlier[-1]
        with self._database as database:
            database.execute("UPDATE current SET version = ?", [self.index.version(number).number])
        return number

    def prune(self, keep: int) -> list[int]:
        """The records that stay are copied into new packs, so that the old ones can go."""
        current, old_packs = self.index.version().number, self._packs.numbers()
        dropped = [number for number in self.index.numbers()[:-keep] if number != current]
        with self._database as database:
            database.executemany("DELETE FROM versions WHERE number = ?", [[number] for number in dropped])
            database.execute("DELETE FROM members WHERE version NOT IN (SELECT number FROM versions)")
            database.execute("DELETE FROM fits WHERE id NOT IN (SELECT fit FROM members)")
        self._packs.begin_another()
        places = self.index.query("SELECT id, pack, start, size, crc FROM fits ORDER BY pack, start")
        moves = [(*self._packs.append(self.index.content(*place)), fit) for fit, *place in places]
        self._packs.sync()
        with self._database as database:
            database.executemany("UPDATE fits SET pack = ?, start = ? WHERE id = ?", moves)
        for number in old_packs:
            pack_path(self.index.folder, number).unlink()
        return dropped
