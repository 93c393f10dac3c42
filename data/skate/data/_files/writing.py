"""Writes a dataset so that readers never see a part of a file, or any file of a write that failed.

Tasks write under new names in a hidden folder. Once all have finished, the driver moves the files of the attempts
that counted into place, and only then deletes what they replace.
"""

from __future__ import annotations

import contextlib
import os
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import pyarrow as pa
from pyarrow.fs import FileSelector, FileType

from skate._common.checks import check_choice
from skate.data import _batches as batches
from skate.data import _tables as tables
from skate.data._files.storage import Storage
from skate.data._operators.keys import Keys
from skate.data._steps import Step, blaming
from skate.data._tables import Chunk
from skate.data.datasource import _NULL_FOLDER

_STAGING = ".skate-writing-"
_STAGED = pa.schema([("name", pa.string()), ("folder", pa.string()), ("rows", pa.int64())])


@dataclass
class Write(Step):
    """Its rows describe the files that it has staged."""

    storage: Storage
    staging: str
    encode: Callable[[pa.Table, Any], None]
    compression: str | None
    partitions: tuple[str, ...]
    most_rows: int | None
    least_rows: int = 1

    def apply(self, chunks: Iterator[Chunk], block_bytes: int) -> Iterator[Chunk]:
        for table, sources in tables.coalesce(chunks, block_bytes if self.least_rows == 1 else 2**62):
            with blaming(self.name, sources):
                staged = [
                    {"name": self._write(rows.slice(start, self.most_rows)), "folder": folder, "rows": len(rows)}
                    for folder, rows in self._divided(table)
                    for start in range(0, max(1, len(rows)), self.most_rows or max(1, len(rows)))
                ]
            yield Chunk(pa.Table.from_pylist(staged, _STAGED), sources)

    def _divided(self, table: pa.Table) -> Iterator[tuple[str, pa.Table]]:
        if not self.partitions:
            yield from [("", table)] if table.num_columns else []
            return
        keys = Keys(self.partitions)
        for group in keys.groups(keys.sort(table)):
            if group.num_columns == len(self.partitions):
                raise ValueError("partition_cols names every column, which would leave the files with none.")
            values = batches.to_rows(group.select(self.partitions).slice(0, 1))[0]
            folder = "".join(f"{quote(name, safe=' ')}={_folder_value(value)}/" for name, value in values.items())
            yield folder, group.drop_columns(list(self.partitions))

    def _write(self, table: pa.Table) -> str:
        if self.storage.is_local and not os.path.isdir(self.staging):
            raise FileNotFoundError(
                f"This node does not see the folder {os.path.dirname(self.staging)} as the driver does. If the nodes "
                'share no disk, write to shared storage, or put "local://" before the path.'
            )
        name = uuid.uuid4().hex
        with self.storage.files.open_output_stream(f"{self.staging}/{name}", compression=self.compression) as file:
            self.encode(table, file)
        return name


def _folder_value(value: Any) -> str:
    return _NULL_FOLDER if value is None or value != value else quote(str(value), safe="")


class Destination:
    def __init__(self, storage: Storage, folder: str, mode: Any) -> None:
        self._mode = getattr(mode, "value", mode)
        check_choice("mode", self._mode, ("append", "overwrite", "error", "ignore"))
        self._storage, self._folder = storage, folder
        # Later writes sort after earlier ones, so that appended rows are read last.
        self._id = f"{time.time_ns() // 1000}-{uuid.uuid4().hex[:8]}"
        self.staging = f"{folder}/{_STAGING}{self._id}"

    def is_wanted(self) -> bool:
        if self._storage.files.get_file_info(self._folder).type == FileType.File:
            raise NotADirectoryError(f"{self._folder} is a file. A dataset is written to a folder, as several files.")
        if self._mode in ("append", "overwrite") or not self._contents():
            return True
        if self._mode == "error":
            raise FileExistsError(f'{self._folder} is not empty. Pass mode="append" or mode="overwrite".')
        return False

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        files = self._storage.files
        files.create_dir(self.staging)
        try:
            yield
        finally:
            for _ in range(3):  # a task that has been cancelled may still be adding a file
                with contextlib.suppress(OSError):
                    files.delete_dir(self.staging)
                    break

    def commit(self, staged: Sequence[dict[str, Any]], extension: str) -> None:
        """A dataset without rows still gets one file, which keeps its columns."""
        files, old = self._storage.files, self._contents() if self._mode == "overwrite" else []
        staged = [one for one in staged if one["rows"]] or staged[:1]
        moves = [
            (f"{self.staging}/{one['name']}", f"{self._folder}/{one['folder']}{self._id}-{at:06}.{extension}")
            for at, one in enumerate(staged)
        ]
        folders = {f"{self._folder}/{one['folder']}".rstrip("/") for one in staged if one["folder"]}
        try:
            self._storage.each(files.create_dir, folders)
            self._storage.each(lambda move: files.move(*move), moves)
        except BaseException:
            for _, target in moves:
                with contextlib.suppress(OSError):
                    files.delete_file(target)
            raise
        self._storage.each(files.delete_file, [info.path for info in old if info.type != FileType.Directory])
        for path in sorted((info.path for info in old if info.type == FileType.Directory), reverse=True):
            if self._storage.is_local and os.path.islink(path):
                os.unlink(path)
            elif not files.get_file_info(FileSelector(path, allow_not_found=True)):
                with contextlib.suppress(FileNotFoundError):  # on S3 a folder may go with its last file
                    files.delete_dir(path)

    def _contents(self) -> list[Any]:
        """What is below the folder, but for writes that are under way and for what links lead to."""
        found, folders = [], [self._folder]
        while folders:
            for info in self._storage.files.get_file_info(FileSelector(folders.pop(), allow_not_found=True)):
                if not info.base_name.startswith(_STAGING):
                    found.append(info)
                    if info.type == FileType.Directory and not (self._storage.is_local and os.path.islink(info.path)):
                        folders.append(info.path)
        return found
