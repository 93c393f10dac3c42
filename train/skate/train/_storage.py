"""Folders on the local disk or on any PyArrow file system. Local ones never import PyArrow."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

from skate._common.checks import check_type
from skate._common.packages import require

CHUNK_BYTES = 32 * 2**20
_OBJECT_STORE = re.compile(r"\b(s3a?|gcs|gs|abfss?|az)\b")


@dataclass(frozen=True)
class Folder:
    """A folder that need not exist yet. `filesystem` is None for the local disk. Make the first with `Folder.at`."""

    path: str
    filesystem: Any = None

    @staticmethod
    def at(location: str | os.PathLike[str], filesystem: Any = None) -> Folder:
        """The folder that a local path, a URI, or a path on `filesystem` names."""
        check_type("A folder's location", location, (str, os.PathLike), "a path or a URI")
        path = os.fspath(location)
        if filesystem is not None or "://" in path:
            arrow = require("pyarrow.fs", "train")
            if filesystem is None:
                filesystem, path = arrow.FileSystem.from_uri(path)
            check_type("The file system", filesystem, arrow.FileSystem, "a pyarrow.fs.FileSystem")
            if "://" in path:
                raise ValueError(f"With a file system, give the path without its scheme: {path.partition('://')[2]!r}.")
            if not isinstance(filesystem, arrow.LocalFileSystem):
                return Folder(path.rstrip("/"), filesystem)
        return Folder(os.path.abspath(os.path.expanduser(path)))

    def __truediv__(self, name: str) -> Folder:
        return Folder(self._join(name), self.filesystem)

    def __hash__(self) -> int:
        return hash(self.path)

    def __str__(self) -> str:
        return self.path if self.is_local else f"{self.path} on {self.filesystem.type_name}"

    @property
    def is_local(self) -> bool:
        return self.filesystem is None

    @property
    def is_object_store(self) -> bool:
        """Whether a file appears whole when it is closed, and cannot be renamed. S3 copies it instead, up to 5 GiB."""
        filesystem = self.filesystem
        while hasattr(filesystem, "base_fs"):
            filesystem = filesystem.base_fs
        return filesystem is not None and _OBJECT_STORE.search(filesystem.type_name) is not None

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> Folder:
        return Folder(os.path.dirname(self.path), self.filesystem)

    @property
    def arrow_filesystem(self) -> Any:
        return require("pyarrow.fs", "train").LocalFileSystem() if self.is_local else self.filesystem

    def exists(self, name: str = "") -> bool:
        """Whether the folder, or the entry `name` in it, is there."""
        if self.is_local:
            return os.path.exists(self._join(name))
        return bool(
            self.filesystem.get_file_info(self._join(name)).type != require("pyarrow.fs", "train").FileType.NotFound
        )

    def make(self) -> Folder:
        if self.is_local:
            os.makedirs(self.path, exist_ok=True)
        else:
            self.filesystem.create_dir(self.path)
        return self

    def names(self) -> list[str]:
        """What is directly inside, in order. A missing folder has nothing."""
        if self.is_local:
            return sorted(os.listdir(self.path)) if os.path.isdir(self.path) else []
        return sorted(info.base_name for info in self._list(recursive=False))

    def walk(self) -> tuple[list[str], list[str]]:
        """The relative paths of all folders, parents first, and of all files. Links are followed."""
        if not self.exists():
            raise FileNotFoundError(f"There is no folder {self}.")
        folders: list[str] = []
        files: list[str] = []
        if self.is_local:
            for parent, below, names in os.walk(self.path, onerror=_raise, followlinks=True):
                folders += (os.path.relpath(os.path.join(parent, name), self.path) for name in below)
                files += (os.path.relpath(os.path.join(parent, name), self.path) for name in names)
        else:
            for info in self._list(recursive=True):
                (files if info.is_file else folders).append(os.path.relpath(f"/{info.path}", f"/{self.path}"))
        return sorted(folders), sorted(files)

    def read(self, name: str) -> bytes:
        return b"".join(self.read_chunks(name))

    def read_chunks(self, name: str) -> Iterator[bytes]:
        with self._open(name, "rb") as file:
            while chunk := file.read(CHUNK_BYTES):
                yield chunk

    def write(self, name: str, data: bytes | Iterable[bytes], *, durable: bool = True) -> None:
        """Replace a file whole or not at all. With `durable`, it also survives a power cut. The folder must exist."""
        if self.is_object_store:
            # Arrow cannot abandon an upload, so a source that failed halfway would replace the file with that half.
            self.write_in_place(name, [data if isinstance(data, bytes) else b"".join(data)])
            return
        draft = os.path.join(os.path.dirname(name), f".draft-{uuid.uuid4().hex}")
        try:
            self.write_in_place(draft, [data] if isinstance(data, bytes) else data)
            if durable:
                self.flush(draft)
            self._move(draft, self._join(name))
        except BaseException:
            with contextlib.suppress(OSError):
                self.delete_file(draft)
            raise
        if durable:
            self.flush(os.path.dirname(name))

    def write_in_place(self, name: str, chunks: Iterable[bytes]) -> None:
        with self._open(name, "wb") as file:
            for chunk in chunks:
                file.write(chunk)

    def flush(self, name: str = "") -> None:
        """Wait until a local file, or a folder's list of names, is on the disk."""
        if self.is_local:
            descriptor = os.open(self._join(name), os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def copy_into(self, target: Folder, only: Iterable[str] | None = None) -> None:
        """Copy what `select` chooses, over any files of the same names."""
        folders, files = self.select(only)
        for folder in ["", *folders]:
            (target / folder).make()
        for name, new_name in files.items():
            if self.is_local and target.is_local:
                shutil.copy(self._join(name), target._join(new_name))
            else:
                target.write_in_place(new_name, self.read_chunks(name))

    def select(self, only: Iterable[str] | None = None) -> tuple[list[str], dict[str, str]]:
        """A copy's folders, and the name in it of all files or of `only` these. A mapping gives them new names."""
        folders, files = self.walk()
        names = dict(only) if isinstance(only, Mapping) else {name: name for name in (files if only is None else only)}
        return sorted({*folders, *map(os.path.dirname, names.values())} - {""}), names

    def move_into(self, target: Folder) -> None:
        """Move everything to a folder on the same file system. If that is local and new, this is one atomic step.

        An object store's files pass through this process, so write them where they belong if you can.
        """
        if self.is_local and not target.exists():
            target.parent.make()
            os.rename(self.path, target.path)
            return
        folders, files = self.walk()
        for folder in ["", *folders]:
            (target / folder).make()
        for name in files:
            if self.is_object_store:
                target.write_in_place(name, self.read_chunks(name))
            else:
                self._move(name, target._join(name))
        self.delete()

    def delete(self) -> None:
        """Remove the folder with all that it holds, if it is there."""
        if self.exists():
            (shutil.rmtree if self.is_local else self.filesystem.delete_dir)(self.path)

    def delete_file(self, name: str) -> None:
        (os.unlink if self.is_local else self.filesystem.delete_file)(self._join(name))

    def _join(self, name: str) -> str:
        return os.path.join(self.path, name) if name else self.path

    def _move(self, name: str, path: str) -> None:
        (os.replace if self.is_local else self.filesystem.move)(self._join(name), path)

    def _open(self, name: str, mode: str) -> BinaryIO:
        opener: Any = open
        if self.is_local:
            file: BinaryIO = opener(self._join(name), mode)
        else:
            opener = self.filesystem.open_input_stream if mode == "rb" else self.filesystem.open_output_stream
            file = opener(self._join(name), compression=None)  # or Arrow would go by a name such as x.gz
        return file

    def _list(self, *, recursive: bool) -> list[Any]:
        selector = require("pyarrow.fs", "train").FileSelector(self.path, allow_not_found=True, recursive=recursive)
        return list(self.filesystem.get_file_info(selector))


def _raise(error: OSError) -> None:
    raise error
