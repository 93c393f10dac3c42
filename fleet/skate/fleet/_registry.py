"""A fleet's folder, as its readers see it: an SQLite index, and the packs that hold the records.

A fit is never changed once it is stored, and a version is a list of fits. So a reader that holds on to a version's
number sees one whole fleet, whatever is published meanwhile.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import sqlite3
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from skate.fleet import _records as records
from skate.fleet._errors import FleetError, UnknownSeriesError
from skate.fleet._settings import Settings

FORMAT_VERSION = 2
APPLICATION_ID = int.from_bytes(b"SkFl", "big")
INDEX, PACKS = "index.sqlite", "packs"
SCHEMA = f"""
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE fits (
    id INTEGER PRIMARY KEY AUTOINCREMENT, digest BLOB NOT NULL,
    state TEXT NOT NULL, model TEXT NOT NULL, error TEXT, mae REAL, baseline_mae REAL, libraries TEXT NOT NULL,
    pack INTEGER NOT NULL, start INTEGER NOT NULL, size INTEGER NOT NULL, crc INTEGER NOT NULL,
    rmsse REAL, baseline_rmsse REAL
);
CREATE INDEX fits_by_digest ON fits (digest);
CREATE TABLE versions (
    number INTEGER PRIMARY KEY AUTOINCREMENT, published TEXT NOT NULL, settings TEXT NOT NULL, libraries TEXT NOT NULL,
    series INTEGER NOT NULL, reused INTEGER NOT NULL
);
CREATE TABLE members (version INTEGER, key TEXT, fit INTEGER NOT NULL, PRIMARY KEY (version, key)) WITHOUT ROWID;
CREATE TABLE current (version INTEGER);
INSERT INTO current VALUES (NULL);
"""
_UPGRADE = """
BEGIN;
ALTER TABLE fits ADD rmsse REAL;
ALTER TABLE fits ADD baseline_rmsse REAL;
PRAGMA user_version = 2;
COMMIT;
"""
_AS_IF_UPGRADED = "CREATE TEMP VIEW fits AS SELECT *, NULL AS rmsse, NULL AS baseline_rmsse FROM main.fits"
MEMBERS = "members JOIN fits ON fits.id = fit WHERE version = ?"
_ENTRY = "key, model, pack, start, size, crc"


class Version(NamedTuple):
    number: int
    published: str
    settings: Settings
    libraries: list[dict[str, str]]
    series: int
    reused: int


class Entry(NamedTuple):
    """Where a series' record is."""

    key: str
    model: str
    pack: int
    start: int
    size: int
    crc: int


def pack_path(folder: Path, number: int) -> Path:
    return folder.joinpath(PACKS, f"{number:06}.pack")


@contextlib.contextmanager
def opened(folder: Path, upgrades: bool = False) -> Iterator[Registry]:
    """For one thread. The journal is SQLite's plain one, which works in a folder that is read-only or on a network."""
    if not (index := folder / INDEX).is_file():
        raise FleetError(f"{folder} holds no fleet. Make one with `skate fleet fit`.")
    try:
        with contextlib.closing(sqlite3.connect(f"{index.as_uri()}?mode=rw", timeout=60, uri=True)) as database:
            ((application, version),) = database.execute("SELECT * FROM pragma_application_id, pragma_user_version")
            if application != APPLICATION_ID:
                raise FleetError(f"{index} is not a fleet's index. Choose another folder.")
            if version > FORMAT_VERSION:
                raise FleetError(f"{folder} has format {version}, and this Skate reads {FORMAT_VERSION}. Upgrade it.")
            if version == 1:
                database.executescript(_UPGRADE if upgrades else _AS_IF_UPGRADED)
            yield Registry(folder, database)
    except sqlite3.DatabaseError as error:
        raise FleetError(f"Cannot use {index}: {error}.") from error


@functools.lru_cache(16)
def _settings(text: str) -> Settings:
    return msgspec.json.decode(text, type=Settings)


class Registry:
    def __init__(self, folder: Path, database: sqlite3.Connection) -> None:
        self.folder, self.database = folder, database

    def query(self, statement: str, *values: object) -> list[Any]:
        """All rows at once, so that no lock is held against the writer."""
        return self.database.execute(statement, values).fetchall()

    def current(self) -> int | None:
        number: int | None = self.query("SELECT version FROM current")[0][0]
        return number

    def numbers(self) -> list[int]:
        return [number for (number,) in self.query("SELECT number FROM versions ORDER BY number")]

    def version(self, number: int | None = None) -> Version:
        """By default, the current one."""
        rows = self.query("SELECT * FROM versions WHERE number = coalesce(?, (SELECT version FROM current))", number)
        if rows:
            found, published, settings, libraries, *counts = rows[0]
            return Version(found, published, _settings(settings), json.loads(libraries), *counts)
        if numbers := self.numbers():
            raise FleetError(f"{self.folder} has no version {number}. It has {', '.join(map(str, numbers))}.")
        ((done,),) = self.query("SELECT count(*) FROM fits")
        raise FleetError(
            f"{self.folder} has no version yet, since no fit has finished. If none is running, start it again: "
            f"the {done:,} series that are done will be kept."
        )

    def entry(self, version: Version, key: str) -> Entry:
        storable = key.encode(errors="replace").decode()
        if storable == key and (rows := self.query(f"SELECT {_ENTRY} FROM {MEMBERS} AND key = ?", version.number, key)):
            return Entry(*rows[0])
        raise UnknownSeriesError(f"The fleet has no series {version.settings.layout.name(key)}.")

    def entries(self, version: Version) -> list[Entry]:
        return [Entry(*row) for row in self.query(f"SELECT {_ENTRY} FROM {MEMBERS} ORDER BY key", version.number)]

    def record(self, version: Version, entry: Entry) -> records.Record:
        try:
            return records.decode(self.content(*entry[2:]))
        except FleetError:  # pruning may have moved it since the entry was read
            return records.decode(self.content(*self.entry(version, entry.key)[2:]))

    def content(self, pack: int, start: int, size: int, crc: int) -> bytes:
        path, content = pack_path(self.folder, pack), b""
        with contextlib.suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
            content = os.pread(file.fileno(), size, start)
        if zlib.crc32(content) != crc:
            raise FleetError(f'{path} is missing or damaged. Restore it from a copy, or fit with refit="all".')
        return content
