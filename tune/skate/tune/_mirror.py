"""Keeps remote storage up to date with the driver's disk."""

from __future__ import annotations

import contextlib
import logging
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from skate.train import SyncConfig
from skate.train._lease import Lease
from skate.train._storage import Folder
from skate.tune._database import FILE, Database
from skate.tune.error import TuneError

logger = logging.getLogger("skate.tune")

_SHORTEST_PERIOD_S = 0.05


class Mirror:
    """Uploads once at the start, and then on a thread of its own."""

    def __init__(self, database: Path, trial_files: Folder, folder: Folder, lease: Lease, sync: SyncConfig) -> None:
        self._database, self._trial_files, self._folder = database, trial_files, folder
        self._lease, self._sync = lease, sync
        self._lock, self._deleting, self._ended = threading.Lock(), threading.Lock(), threading.Event()
        self._changed = set() if trial_files == folder else set(trial_files.names())
        self._doomed: list[Folder | None] = []
        self._commits, self._uploaded = 0, -1
        if folder.exists(f"{database.name}-wal"):
            upload_snapshot(database, folder, database.name)
            folder.delete_file(f"{database.name}-wal")
        self._upload()
        self._thread = threading.Thread(target=self._keep_up, name="skate-tune-mirror", daemon=True)
        self._thread.start()

    def committed(self, doomed: list[Folder]) -> None:
        with self._lock:
            self._commits += 1
            self._doomed += doomed

    def files_changed(self, changed: set[str]) -> None:
        if self._trial_files != self._folder:
            with self._lock:
                self._changed |= changed

    def spare(self, folder: Folder) -> None:
        """A checkpoint's name is being used again."""
        with self._deleting, self._lock:
            self._doomed = [None if each == folder else each for each in self._doomed]

    def finish(self) -> bool:
        """Return whether the storage has everything."""
        self._ended.set()
        self._thread.join(self._sync.sync_timeout)
        if self._uploaded != self._commits:
            logger.error(
                "%s lacks the latest results. They are in %s, and Tuner.restore() on this machine will upload them.",
                self._folder,
                self._database,
            )
        return self._uploaded == self._commits

    def _keep_up(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._ended.wait(max(self._sync.sync_period, _SHORTEST_PERIOD_S))
            try:
                self._upload()
            except TuneError:
                return
            except Exception as error:
                logger.warning("Could not upload the experiment's records to %s: %s", self._folder, error)

    def _upload(self) -> None:
        """The files go up before a snapshot that describes them, and a checkpoint goes only after one without it."""
        with self._lock:
            commits, doomed = self._commits, len(self._doomed)
        if commits == self._uploaded:
            return
        with _snapshot(self._database) as snapshot:
            self._lease.verify()
            self._upload_trial_files()
            self._lease.verify()
            self._folder.write(self._database.name, snapshot.read_chunks(FILE))
        for position in range(doomed):
            with self._deleting:
                if (folder := self._doomed[position]) is not None:
                    folder.delete()
        with self._lock:
            del self._doomed[:doomed]
        self._uploaded = commits

    def _upload_trial_files(self) -> None:
        with self._lock:
            changed, self._changed = self._changed, set()
        try:
            for dirname in sorted(changed):
                (self._trial_files / dirname).copy_into(self._folder / dirname)
                changed.remove(dirname)
        finally:
            self.files_changed(changed)


def upload_snapshot(database: Path, folder: Folder, name: str) -> None:
    with _snapshot(database) as snapshot:
        folder.write(name, snapshot.read_chunks(FILE))


@contextlib.contextmanager
def _snapshot(path: Path) -> Iterator[Folder]:
    with tempfile.TemporaryDirectory(prefix=".snapshot-", dir=path.parent) as folder:
        with contextlib.closing(Database.open(path)) as database:
            database.copy_to(Path(folder, FILE))
        yield Folder(folder)
