"""A checkpoint is a folder of files, wherever it is."""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import cloudpickle

from skate._common.checks import check_type
from skate._common.scratch import scratch_dir
from skate.train._storage import Folder

METADATA_FILE = ".metadata.json"
DICT_FILE = "dict_checkpoint.pkl"


class Checkpoint:
    """Names a folder on the local disk, at a URI, or on a PyArrow file system. It holds no data itself."""

    def __init__(self, path: str | os.PathLike[str], filesystem: Any = None) -> None:
        self._folder = Folder.at(path, filesystem)

    @property
    def path(self) -> str:
        return self._folder.path

    @property
    def filesystem(self) -> Any:
        return self._folder.arrow_filesystem

    @classmethod
    def from_directory(cls, path: str | os.PathLike[str]) -> Checkpoint:
        return cls(path)

    @classmethod
    def from_dict(cls, data: Mapping[Any, Any]) -> Checkpoint:
        """Pickle a dict into a checkpoint, as older programs do."""
        check_type("A checkpoint's data", data, Mapping, "a dict")
        return _InMemory(cloudpickle.dumps(dict(data)))

    def to_dict(self) -> dict[Any, Any]:
        """Unpickle what `from_dict` was given. Like any pickle, that can run code."""
        self._check_exists()
        if not self._folder.exists(DICT_FILE):
            raise ValueError(f"{self} was not made by from_dict(). Read its files through as_directory().")
        return dict(pickle.loads(self._folder.read(DICT_FILE)))

    def to_directory(self, path: str | os.PathLike[str] | None = None) -> str:
        """Copy the files into `path`, or into a new temporary folder that is the caller's to delete."""
        self._check_exists()
        target = Folder.at(tempfile.mkdtemp(prefix="checkpoint-") if path is None else path)
        if target != self._folder:
            self._folder.copy_into(target)
        return target.path

    @contextlib.contextmanager
    def as_directory(self) -> Iterator[str]:
        """Give a local folder to read: the checkpoint itself if it is local, or else a copy that is then deleted."""
        self._check_exists()
        if self._folder.is_local:
            yield self.path
        else:
            with tempfile.TemporaryDirectory(prefix="checkpoint-", dir=scratch_dir()) as copy:
                yield self.to_directory(copy)

    def get_metadata(self) -> dict[str, Any]:
        return dict(json.loads(self._folder.read(METADATA_FILE))) if self._folder.exists(METADATA_FILE) else {}

    def set_metadata(self, metadata: Mapping[str, Any]) -> None:
        check_type("metadata", metadata, Mapping, "a dict")
        self._check_exists()
        self._folder.write(METADATA_FILE, json.dumps(dict(metadata)).encode())

    def update_metadata(self, metadata: Mapping[str, Any]) -> None:
        self.set_metadata({**self.get_metadata(), **metadata})

    def _check_exists(self) -> None:
        if not self._folder.exists():
            raise FileNotFoundError(
                f"There is no checkpoint at {self._folder}. It may be on another machine, or have been deleted: "
                "num_to_keep removes old ones, and a temporary folder goes when its `with` block ends."
            )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Checkpoint) and self._folder == other._folder

    def __hash__(self) -> int:
        return hash(self._folder)

    def __repr__(self) -> str:
        kind = "local" if self._folder.is_local else self.filesystem.type_name
        return f"Checkpoint(filesystem={kind}, path={self.path})"

    def __fspath__(self) -> str:
        raise TypeError("A Checkpoint is not a path, since it may be remote. Use as_directory() or to_directory().")


class _InMemory(Checkpoint):
    """Has a temporary folder for as long as it lives, and takes its contents along when it is pickled."""

    def __init__(self, pickled: bytes, metadata: Mapping[str, Any] | None = None) -> None:
        super().__init__(tempfile.mkdtemp(prefix="checkpoint-", dir=scratch_dir()))
        weakref.finalize(self, _delete_in, os.getpid(), self.path)
        self._folder.write_in_place(DICT_FILE, [pickled])
        if metadata:
            self.set_metadata(metadata)

    def __reduce__(self) -> tuple[Any, ...]:
        return _InMemory, (self._folder.read(DICT_FILE), self.get_metadata())


def _delete_in(pid: int, path: str) -> None:
    if os.getpid() == pid:  # a forked child, such as a data loader's, must leave its parent's files alone
        shutil.rmtree(path, ignore_errors=True)


def folder_of(checkpoint: Checkpoint) -> Folder:
    return checkpoint._folder


def checkpoint_in(folder: Folder) -> Checkpoint:
    return Checkpoint(folder.path, folder.filesystem)


def checkpoint_name(index: int) -> str:
    return f"checkpoint_{index:06d}"
