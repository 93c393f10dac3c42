"""Carries a checkpoint's files between a worker and a run's storage, whether or not the worker can see that."""

from __future__ import annotations

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import cloudpickle

import skate
from skate.train._checkpoint import Checkpoint, checkpoint_in, folder_of
from skate.train._storage import Folder

T = TypeVar("T")

_INBOX = ".incoming-"
_REPLACED = ".replaced-"
_MARKER = "open"


@dataclass(frozen=True)
class Parcel:
    """A copy of a checkpoint's files: in the storage's folder `staged`, or else in the object store.

    The process that packed it must live until it is unpacked, because on Ray its objects die with it.
    """

    staged: str | None = None
    folders: Sequence[str] = ()
    files: dict[str, list[skate.ObjectRef[bytes]]] = field(default_factory=dict)

    def unpack(self, target: Folder) -> Checkpoint:
        """Write the files that are in the object store."""
        for folder in ["", *self.folders]:
            (target / folder).make()
        for name, chunks in self.files.items():
            target.write_in_place(name, (skate.get(chunk) for chunk in chunks))
        return checkpoint_in(target)


def pack(checkpoint: Checkpoint, only: Mapping[str, str] | None = None) -> Parcel:
    """Copy a checkpoint's files, or `only` these under new names, into the object store, a chunk at a time."""
    source = folder_of(checkpoint)
    folders, names = source.select(only)
    files = {new_name: [skate.put(chunk) for chunk in source.read_chunks(name)] for name, new_name in names.items()}
    return Parcel(None, folders, files)


def if_portable(value: T) -> T | None:
    """None if the value cannot be sent to a worker. Some file systems exist only in the driver."""
    try:
        cloudpickle.dumps(value)
    except Exception:
        return None
    return value


class Inbox:
    """Where checkpoints wait until they are whole. The driver opens one for a run, and sends it to the workers."""

    def __init__(self, folder: Folder | None) -> None:
        self._staging = folder
        self._shared: bool | None = None

    @staticmethod
    def open(root: Folder) -> Inbox:
        """In the driver, which must be `root`'s only writer. It clears away what an earlier driver left half done."""
        for name in root.names():
            if name.startswith(_INBOX):
                (root / name).delete()
        staging = (root / f"{_INBOX}{uuid.uuid4().hex}").make()
        staging.write_in_place(_MARKER, [])
        return Inbox(staging)

    def __reduce__(self) -> tuple[Any, ...]:
        return Inbox, (if_portable(self._staging),)

    def is_shared(self) -> bool:
        """Whether this process sees the driver's storage. If so, it can also read stored checkpoints directly."""
        if self._shared is None:
            try:
                self._shared = self._staging is not None and self._staging.exists(_MARKER)
            except OSError:  # such as a worker without the bucket's credentials
                self._shared = False
        return self._shared

    def is_unused(self, name: str) -> bool:
        """In a worker: whether it sees the storage, and no folder `name` beside the inbox."""
        return self._staging is not None and self.is_shared() and not self._staging.parent.exists(name)

    def send(
        self, checkpoint: Checkpoint, *, straight_to: str | None = None, only: Mapping[str, str] | None = None
    ) -> Parcel:
        """In a worker. Once this returns, the checkpoint's own folder may be deleted.

        `straight_to` is an unused folder beside the inbox that the checkpoint is to have. A remote store cannot
        rename cheaply, so there the files go to it at once.
        """
        if self._staging is None or not self.is_shared():
            return pack(checkpoint, only)
        if straight_to is None or self._staging.is_local:
            target = self._staging / uuid.uuid4().hex
        else:
            target = self._staging.parent / straight_to
        folder_of(checkpoint).copy_into(target, only)
        return Parcel(target.path)

    def deliver(
        self, parcels: Sequence[Parcel], target: Folder, *, durable: bool = True, revision: str = ""
    ) -> Checkpoint:
        """In the driver: merge the parcels into `target`, replacing what it held.

        On a local disk the folder appears whole or not at all. Elsewhere, record it only after this has returned.
        Given the `revision` of the caller's records, a replaced checkpoint is kept until `recover` sees another.
        """
        assert self._staging is not None
        in_place = any(parcel.staged == target.path for parcel in parcels)
        replacing = not in_place and target.exists()
        draft = self._staging / uuid.uuid4().hex if target.is_local or replacing else target
        for parcel in reversed(parcels):
            if parcel.staged is None:
                parcel.unpack(draft)
            elif parcel.staged != target.path:
                Folder(parcel.staged, target.filesystem).move_into(draft)
        if durable and draft.is_local:
            folders, files = draft.walk()
            for name in [*files, *folders, ""]:
                draft.flush(name)
        if replacing:
            _replace(target, draft, revision)
        elif draft != target:
            draft.move_into(target)
        if durable:
            target.parent.flush()
        return checkpoint_in(target)

    def discard(self, parcel: Parcel) -> None:
        """In the driver, for a parcel that will not be delivered."""
        if self._staging is not None and parcel.staged is not None:
            Folder(parcel.staged, self._staging.filesystem).delete()

    def close(self) -> None:
        if self._staging is not None:
            self._staging.delete()


def _replace(target: Folder, draft: Folder, revision: str) -> None:
    """A folder that has files cannot be replaced in one step, so the old one is kept until the new one is there."""
    backup, marker = _backup_of(target)
    backup.delete()
    target.copy_into(backup)
    target.parent.write(marker, revision.encode())
    target.delete()
    draft.move_into(target)
    if not revision:
        target.parent.delete_file(marker)
        backup.delete()


def recover(target: Folder, revision: str = "") -> None:
    """Put back a checkpoint that a driver was replacing when it died, unless the records got to a later `revision`."""
    backup, marker = _backup_of(target)
    if target.parent.exists(marker):
        if target.parent.read(marker).decode() in ("", revision):
            target.delete()
            backup.copy_into(target)
        target.parent.delete_file(marker)
    backup.delete()


def _backup_of(target: Folder) -> tuple[Folder, str]:
    """The folder for a copy of `target`, and the name of the file beside it that says that the copy is whole."""
    return target.parent / f"{_REPLACED}{target.name}", f"{_REPLACED}{target.name}.whole"
