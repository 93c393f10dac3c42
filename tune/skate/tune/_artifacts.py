"""The files that a trial writes for itself, when its folder in the storage is not on a disk that it can use."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import skate
from skate._common.scratch import scratch_dir
from skate.train._delivery import Parcel
from skate.train._result import CONFIG_FILE, ERROR_FILE, HISTORY_FILE
from skate.train._storage import Folder

TABLE_FILE = "progress.csv"
EVENTS_FILE = "events.out.tfevents.0.skate"
EARLIER_ERRORS_FILE = "earlier_errors.txt"
DRIVER_FILES = frozenset({CONFIG_FILE, HISTORY_FILE, TABLE_FILE, EVENTS_FILE, ERROR_FILE, EARLIER_ERRORS_FILE})
"""What the driver writes in a trial's folder."""

_CHECKPOINT = re.compile(r"checkpoint_\d{6}/")
_OWN = "own_"
"""In the storage, this keeps a trial's own folder of such a name apart from the checkpoints."""
_UNKNOWN = (-1, -1)
"""A file's time and size, as no file has them."""


class Shipment(NamedTuple):
    """What has changed in a working folder, apart from the files that the trial's process has stored itself."""

    parcel: Parcel
    removed: list[str]
    problems: list[str]


class WorkingFolder:
    """A temporary folder on a trial's node. `stored` is the trial's folder in the storage, if the node can reach it."""

    def __init__(self, dirname: str, stored: Folder | None) -> None:
        self.node_id = skate.get_runtime_context().get_node_id()
        self._parent = tempfile.mkdtemp(prefix="trial-", dir=scratch_dir())
        self._folder, self._stored = (Folder(self._parent) / dirname).make(), stored
        self._sent: dict[str, tuple[int, int]] = {}

    @property
    def path(self) -> str:
        return self._folder.path

    def fill(self, earlier: Parcel | list[str]) -> None:
        """With what the trial wrote before it was paused or failed: a parcel, or names in `stored`."""
        if isinstance(earlier, Parcel):
            earlier.unpack(self._folder)
        elif self._stored is not None:
            for name in earlier:
                _copy(self._stored, name, self._folder, _working_name(name))
        self._sent = dict(self._versions())

    def send(self) -> Shipment:
        """What could not be sent is tried again the next time."""
        versions, packed, problems = dict(self._versions()), [], []
        for name, version in versions.items():
            if self._sent.get(name) == version:
                continue
            try:
                if self._stored is None or name in DRIVER_FILES:
                    packed.append((_stored_name(name), _chunks(self._folder, name)))
                else:
                    _copy(self._folder, name, self._stored, _stored_name(name))
                self._sent[name] = version
            except OSError as error:
                self._sent[name] = _UNKNOWN  # the storage may have a part of it
                problems += [f"{name}: {error}"] if self._folder.exists(name) else []
        removed = [_stored_name(name) for name in self._sent if name not in versions]
        self._sent = {name: version for name, version in self._sent.items() if name in versions}
        return Shipment(_parcel(packed), removed, problems)

    def send_and_delete(self) -> Shipment:
        shipment = self.send()
        shutil.rmtree(self._parent, ignore_errors=True)
        return shipment

    def _versions(self) -> Iterator[tuple[str, tuple[int, int]]]:
        """Links are left out, since one may lead to a whole data set."""
        for parent, _, names in os.walk(self.path):
            for path in (os.path.join(parent, name) for name in names):
                with contextlib.suppress(FileNotFoundError):  # another of the trial's threads has removed it
                    status, name = os.lstat(path), os.path.relpath(path, self.path)
                    if stat.S_ISREG(status.st_mode):
                        yield name, (status.st_mtime_ns, status.st_size)


def earlier_files(stored: Folder, checkpoints: Collection[str], *, is_reachable: bool) -> Parcel | list[str]:
    """In the driver: what `WorkingFolder.fill` needs."""
    names = [
        name
        for name in (stored.walk()[1] if stored.exists() else ())
        if not (name in DRIVER_FILES or _CHECKPOINT.match(name) or _is_in_any(name, checkpoints))
    ]
    return names if is_reachable else _parcel((_working_name(name), _chunks(stored, name)) for name in names)


def receive(shipment: Shipment, stored: Folder, driver_copy: Folder, checkpoints: Collection[str]) -> None:
    """In the driver. What it writes itself goes through `driver_copy`, whose files would replace those in `stored`."""
    for name, chunks in shipment.parcel.files.items():
        _parcel([(name, chunks)]).unpack(driver_copy if name in DRIVER_FILES else stored)
    for name in shipment.removed:
        if name not in DRIVER_FILES and not _is_in_any(name, checkpoints) and stored.exists(name):
            stored.delete_file(name)


def _is_in_any(name: str, folders: Collection[str]) -> bool:
    return any(name.startswith(f"{folder}/") for folder in folders)


def _stored_name(name: str) -> str:
    return _OWN + name if _CHECKPOINT.match(name) else name


def _working_name(name: str) -> str:
    return name.removeprefix(_OWN) if _CHECKPOINT.match(name.removeprefix(_OWN)) else name


def _copy(source: Folder, name: str, target: Folder, new_name: str) -> None:
    (target / os.path.dirname(new_name)).make()
    target.write_in_place(new_name, source.read_chunks(name))


def _chunks(source: Folder, name: str) -> list[skate.ObjectRef[bytes]]:
    return [skate.put(chunk) for chunk in source.read_chunks(name)]


def _parcel(files: Iterable[tuple[str, list[skate.ObjectRef[bytes]]]]) -> Parcel:
    by_name = dict(files)
    return Parcel(None, sorted({os.path.dirname(name) for name in by_name} - {""}), by_name)
