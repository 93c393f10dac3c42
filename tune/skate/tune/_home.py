"""Where an experiment's database is, and who may write to it."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from skate._common.locks import sole_writer
from skate.train import SyncConfig
from skate.train._lease import Lease
from skate.train._storage import Folder
from skate.tune._database import FILE, Database
from skate.tune._mirror import Mirror, upload_snapshot
from skate.tune.error import TuneError

logger = logging.getLogger("skate.tune")

_NETWORK_FILE_SYSTEMS = frozenset(
    "9p afs beegfs ceph cifs fuse glusterfs gpfs lustre nfs nfs4 panfs smb3 smbfs virtiofs wekafs".split()  # noqa: SIM905
)
_COMPANIONS = ("", "-wal", "-shm", "-journal")
_EARLIER = "experiment-"


class Home:
    """An experiment's folder, held against other drivers until `close`.

    SQLite is not safe across a network. So for such storage the database is in a folder on this machine, which a
    `Mirror` copies from. That folder outlives a crash, and is then newer than the storage.
    """

    def __init__(self, folder: Folder, file: str) -> None:
        self.folder = folder.make()
        self.is_mirrored = is_far(folder)
        self._live = _live_folder(folder) if self.is_mirrored else Path(folder.path)
        self.database_path = self._live / file
        self._live_trials = Folder(str(self._live / ("trials" if file == FILE else f"trials-{file}")))
        self.trial_files = folder if folder.is_local else self._live_trials
        self.continues_here = False
        """Whether the database is one that a driver left on this machine."""
        self._mirror: Mirror | None = None
        with contextlib.ExitStack() as held:
            held.enter_context(_sole_writer(self._live, folder))
            if self.is_mirrored:
                self._lease = held.enter_context(Lease(folder, "experiment", TuneError))
                self._fetch_unless_newer_here()
            self._held = held.pop_all()

    def _fetch_unless_newer_here(self) -> None:
        with _downloaded(self.folder, self.database_path.name, self._live) as fetched:
            if fetched.exists() and self.database_path.exists() and _run(fetched) == _run(self.database_path):
                self.continues_here = True
                return
            self._delete_database()
            self._live_trials.delete()
            if fetched.exists():
                with contextlib.closing(Database.open(fetched)) as database, self.draft() as draft:
                    database.copy_to(draft)

    @contextlib.contextmanager
    def draft(self) -> Iterator[Path]:
        """Give a path at which to make a database. That then takes the place of any earlier one, which is kept."""
        draft = self._live / ".draft.db"
        draft.unlink(missing_ok=True)
        yield draft
        Folder(str(self._live)).flush(draft.name)
        if self.database_path.exists():
            name = f"{_EARLIER}{time.strftime('%F_%H-%M-%S')}-{uuid.uuid4().hex[:4]}.db"
            upload_snapshot(self.database_path, self.folder, name)
            self._delete_database()
            logger.warning(
                "There already was an experiment in %s. To read or restore that one, give the path %r.",
                self.folder,
                (self.folder / name).path,
            )
        draft.rename(self.database_path)

    def _delete_database(self) -> None:
        for suffix in _COMPANIONS:
            Path(f"{self.database_path}{suffix}").unlink(missing_ok=True)

    def begin_mirroring(self, sync: SyncConfig) -> None:
        if self.is_mirrored:
            self._mirror = Mirror(self.database_path, self.trial_files, self.folder, self._lease, sync)

    def files_changed(self, dirnames: set[str]) -> None:
        """Hear of trials' files, before the commit that describes them."""
        if self._mirror is not None:
            self._mirror.files_changed(dirnames)

    def committed(self, doomed: list[Folder]) -> None:
        """Delete the checkpoints that the records have let go, once no copy of the records needs them."""
        if self._mirror is not None:
            self._mirror.committed(doomed)
        else:
            for folder in doomed:
                folder.delete()

    def spare(self, folder: Folder) -> None:
        if self._mirror is not None:
            self._mirror.spare(folder)

    def check(self) -> None:
        if self.is_mirrored:
            self._lease.check()

    def close(self) -> None:
        with self._held:
            if self._mirror is not None and self._mirror.finish():
                self._delete_database()
                self._live_trials.delete()


def is_far(folder: Folder) -> bool:
    if not folder.is_local:
        return True
    import psutil

    path = Path(folder.path).resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    nearest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return nearest is not None and nearest.fstype.partition(".")[0] in _NETWORK_FILE_SYSTEMS


@contextlib.contextmanager
def reading(location: str | os.PathLike[str], filesystem: Any = None) -> Iterator[tuple[Folder, Database]]:
    """Open an experiment, named by its folder or by one of its database files, without disturbing its driver."""
    folder, name = locate(location, filesystem)
    check_holds_experiment(folder, name)
    with contextlib.ExitStack() as held:
        path = held.enter_context(_downloaded(folder, name, None)) if is_far(folder) else Path(folder.path, name)
        yield folder, held.enter_context(contextlib.closing(Database.open(path)))


def locate(location: str | os.PathLike[str], filesystem: Any) -> tuple[Folder, str]:
    """An experiment's folder and the name of its database, given the path of either."""
    folder = Folder.at(location, filesystem)
    is_file = folder.name.endswith(".db") and not folder.exists(FILE)
    return (folder.parent, folder.name) if is_file else (folder, FILE)


def earlier_experiments(folder: Folder) -> list[str]:
    """The databases of those that had this folder before the present one, oldest first."""
    return [name for name in folder.names() if name.startswith(_EARLIER) and name.endswith(".db")]


def check_holds_experiment(folder: Folder, name: str = FILE) -> None:
    if folder.exists(name):
        return
    names = folder.names()
    if inside := [each for each in names[:1000] if (folder / each).exists(FILE)]:
        remedy = f"Give one of the experiments in it: {', '.join(inside[:10])}."
    elif any(each.startswith("experiment_state") for each in names):
        remedy = "Ray made this one, and Skate cannot read Ray's records."
    else:
        remedy = "Give the folder that was a ResultGrid's experiment_path: storage_path, then the run's name."
    raise FileNotFoundError(f"There is no {name} in {folder}. {remedy}")


@contextlib.contextmanager
def _downloaded(folder: Folder, name: str, parent: Path | None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=parent) as copy:
        for each in (name, f"{name}-wal"):  # a crashed experiment may have been moved here from a local disk
            if folder.exists(each):
                Folder(copy).write_in_place(each, folder.read_chunks(each))
        yield Path(copy, name)


def _run(path: Path) -> str:
    """A driver that starts from the storage's database gives it a new mark, and uploads that at once."""
    with contextlib.closing(Database.open(path)) as database:
        return str(database.settings()["run"])


def _live_folder(folder: Folder) -> Path:
    root = Path(tempfile.gettempdir(), f"skate-tune-{os.getuid()}")
    root.mkdir(mode=0o700, exist_ok=True)
    if (status := root.lstat()).st_uid != os.getuid() or status.st_mode & 0o077:
        raise PermissionError(f"{root} must be a folder that only you can enter. Remove it, or set TMPDIR.")
    live = root / hashlib.sha256(os.fsencode(str(folder))).hexdigest()[:24]
    live.mkdir(exist_ok=True)
    return live


def _sole_writer(live: Path, folder: Folder) -> contextlib.AbstractContextManager[bool]:
    taken = TuneError(f"Another driver is running the experiment in {folder}. Stop it, or give RunConfig another name.")
    return sole_writer(live / ".lock", taken)
