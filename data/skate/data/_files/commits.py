"""The record that makes a write take effect all at once.

A write's files wait in a hidden folder until its record appears beside that folder. From then on the write counts:
readers take the files from wherever they are, and pass over those that they replace. Whoever finishes the write puts
its files in place, deletes the old ones, and deletes the record last. Each of those steps may be repeated.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
from pyarrow.fs import FileSelector, FileType

from skate.data._files.storage import Storage

STAGING, RECORD = ".skate-writing-", ".skate-commit-"


class Record(msgspec.Struct, frozen=True):
    """Paths are relative to the record's folder."""

    new: list[tuple[str, str, int]]
    """Each file's name in the hidden folder, its path, and its size."""
    old: list[str]
    """Files, and the folders that go if they are left empty."""
    version: int = 1


@dataclass(frozen=True)
class Commit:
    storage: Storage
    folder: str
    id: str
    record: Record

    @property
    def path(self) -> str:
        return f"{self.folder}/{RECORD}{self.id}"

    @property
    def staging(self) -> str:
        return f"{self.folder}/{STAGING}{self.id}"

    def new_files(self) -> list[tuple[str, str, int]]:
        return [(f"{self.staging}/{name}", f"{self.folder}/{path}", size) for name, path, size in self.record.new]

    def old_paths(self) -> list[str]:
        return [f"{self.folder}/{path}" for path in self.record.old]

    def publish(self) -> None:
        """An object appears whole by itself, and a file by being renamed."""
        files = self.storage.files
        draft = self.path if self.storage.is_object_store else f"{self.staging}/record"
        with files.open_output_stream(draft, compression=None) as file:
            file.write(msgspec.json.encode(self.record))
        if draft != self.path:
            files.move(draft, self.path)

    def clear(self) -> None:
        """Delete what the write replaces, once its files are all in place."""
        files, old = self.storage.files, self.old_paths()
        infos = [info for info in self.storage.each(files.get_file_info, old) if info.type != FileType.NotFound]
        links = {path for path in old if self.storage.is_local and os.path.islink(path)}
        folders = {info.path for info in infos if info.type == FileType.Directory} - links
        self.storage.each(self._delete, links | {info.path for info in infos} - folders)
        for path in sorted(folders, reverse=True):
            with contextlib.suppress(FileNotFoundError):  # on S3 a folder may go with its last file
                if not files.get_file_info(FileSelector(path)):
                    files.delete_dir(path)
        self._delete(self.path)
        with contextlib.suppress(OSError):
            files.delete_dir(self.staging)

    def _delete(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            (os.unlink if self.storage.is_local else self.storage.files.delete_file)(path)


def place(storage: Storage, staged: str, target: str) -> None:
    """Put one file where it belongs, unless another writer has."""
    files = storage.files
    try:
        if not storage.is_object_store:
            files.move(staged, target)
            return
        # S3 moves nothing over 5 GiB. And Arrow cannot abandon an upload, so none begins until all is at hand.
        with files.open_input_stream(staged, compression=None) as source:
            content = source.read_buffer(source.size()) if source.seekable() else source.read_buffer()
        with files.open_output_stream(target, compression=None) as sink:
            sink.write(content)
    except OSError:
        if files.get_file_info(staged).type != FileType.NotFound or not files.get_file_info(target).is_file:
            raise


def find_commits(storage: Storage, folder: str, below: Iterable[Any]) -> list[Commit]:
    """The unfinished ones among the entries `below` a folder, and those of the dataset that it is a partition of."""
    infos = list(below)
    while "=" in os.path.basename(folder):
        infos += storage.files.get_file_info(FileSelector(folder := os.path.dirname(folder), allow_not_found=True))
    paths = {info.path for info in infos if RECORD in info.path and info.base_name.startswith(RECORD)}
    return sorted(_opened(storage, paths), key=lambda commit: commit.id)


def _opened(storage: Storage, paths: Iterable[str]) -> Iterator[Commit]:
    for path in paths:
        try:
            with storage.files.open_input_stream(path, compression=None) as file:
                record = msgspec.json.decode(file.read(), type=Record)
        except FileNotFoundError:
            continue
        except msgspec.DecodeError as error:
            raise ValueError(f"{path} should be the record of an unfinished write, but is damaged: {error}.") from None
        named = [*record.old, *(path for one in record.new for path in one[:2])]
        if record.version != 1 or any(".." in name.split("/") for name in named):
            raise ValueError(f"{path} is the record of an unfinished write that this version of Skate did not make.")
        folder, _, name = path.rpartition("/")
        yield Commit(storage, folder, name.removeprefix(RECORD), record)
