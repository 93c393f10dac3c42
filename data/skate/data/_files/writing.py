"""Writes a dataset so that readers see all of a write or none of it.

Tasks write under new names in a hidden folder. Once all have finished, the driver commits the files of the attempts
that counted, as `commits` describes.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from pyarrow.fs import FileSelector, FileType

from skate._common.checks import check_choice
from skate.data import _batches as batches
from skate.data import _tables as tables
from skate.data._files.commits import RECORD, STAGING, Commit, Record, find_commits, place
from skate.data._files.listing import EXACT, is_hidden
from skate.data._files.partitions import folder_name, hive_texts, tagged_type, type_tag, typed
from skate.data._files.storage import Storage
from skate.data._memory import store
from skate.data._operators.keys import Keys
from skate.data._options import make_demand
from skate.data._plan import Plan, Stored
from skate.data._steps import Step, blaming
from skate.data._streams import PlanStream
from skate.data._tables import Chunk

_STAGED = pa.schema(
    dict.fromkeys(["name", "folder", "types", "exact"], pa.string()) | dict.fromkeys(["size", "rows"], pa.int64())
)
_MODES = ("append", "overwrite", "overwrite_partitions", "error", "ignore")


@dataclass
class Write(Step):
    """Its rows describe the files that it has staged."""

    storage: Storage
    staging: str
    encode: Callable[[pa.Table, Any], bool]
    compression: str | None
    partitions: tuple[str, ...]
    most_rows: int | None
    least_rows: int = 1

    def apply(self, chunks: Iterator[Chunk], block_bytes: int) -> Iterator[Chunk]:
        for table, sources in tables.coalesce(chunks, block_bytes if self.least_rows == 1 else 2**62):
            with blaming(self.name, sources):
                staged = [
                    self._write(rows.slice(start, self.most_rows))
                    | {"folder": folder, "types": self._types(table), "rows": len(rows)}
                    for folder, rows in self._divided(table)
                    for start in range(0, max(1, len(rows)), self.most_rows or max(1, len(rows)))
                ]
            yield Chunk(pa.Table.from_pylist(staged, _STAGED), sources)

    def _types(self, table: pa.Table) -> str:
        tags = [type_tag(name, table[name].type) for name in self.partitions]
        return "" if set(tags) == {"string"} else "".join(f".{tag}" for tag in tags)

    def _divided(self, table: pa.Table) -> Iterator[tuple[str, pa.Table]]:
        if not self.partitions:
            yield from [("", table)] if table.num_columns else []
            return
        keys = Keys(self.partitions)
        for group in keys.groups(keys.sort(table)):
            if group.num_columns == len(self.partitions):
                raise ValueError("partition_cols names every column, which would leave the files with none.")
            values = batches.to_rows(group.select(self.partitions).slice(0, 1))[0]
            folder = "".join(f"{folder_name(name, value)}/" for name, value in values.items())
            yield folder, group.drop_columns(list(self.partitions))

    def _write(self, table: pa.Table) -> dict[str, Any]:
        if self.storage.is_local and not os.path.isdir(self.staging):
            raise FileNotFoundError(
                f"This node does not see the folder {os.path.dirname(self.staging)} as the driver does. If the nodes "
                'share no disk, write to shared storage, or put "local://" before the path.'
            )
        files, path = self.storage.files, f"{self.staging}/{(name := uuid.uuid4().hex)}"
        with files.open_output_stream(path, compression=self.compression) as file:
            is_exact = self.encode(table, file)
        return {"name": name, "size": files.get_file_info(path).size, "exact": f".{EXACT}" * is_exact}


@dataclass
class Place(Step):
    """Its rows name staged files and their targets. On an object store, each file passes through a task."""

    storage: Storage

    def transform(self, table: pa.Table) -> Iterator[pa.Table]:
        for row in table.to_pylist():
            place(self.storage, **row)
        yield table


class Destination:
    def __init__(self, storage: Storage, folder: str, mode: Any, partitions: Sequence[str] = ()) -> None:
        self._mode = getattr(mode, "value", mode)
        check_choice("mode", self._mode, _MODES)
        if self._mode == "overwrite_partitions" and not partitions:
            raise ValueError('mode="overwrite_partitions" needs partition_cols, to tell which rows it replaces.')
        self._storage, self._folder, self._partitions = storage, folder, list(partitions)
        # Later writes sort after earlier ones, so that appended rows are read last.
        self._id = f"{time.time_ns() // 1000}-{uuid.uuid4().hex[:8]}"
        self.staging = f"{folder}/{STAGING}{self._id}"

    def is_wanted(self) -> bool:
        if self._storage.files.get_file_info(self._folder).type == FileType.File:
            raise NotADirectoryError(f"{self._folder} is a file. A dataset is written to a folder, as several files.")
        if self._mode not in ("error", "ignore") or not self._contents():
            return True
        if self._mode == "error":
            raise FileExistsError(f'{self._folder} is not empty. Pass mode="append" or mode="overwrite".')
        self._finish_earlier()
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
                    if not files.get_file_info(f"{self._folder}/{RECORD}{self._id}").is_file:
                        files.delete_dir(self.staging)
                    break

    def commit(self, staged: Sequence[dict[str, Any]], extension: str) -> None:
        """A dataset without rows still gets one file, which keeps its columns."""
        files = self._storage.files
        staged = [one for one in staged if one["rows"]] or staged[:1]
        new = [
            (one["name"], f"{one['folder']}{self._id}-{at:06}{one['types']}{one['exact']}.{extension}", one["size"])
            for at, one in enumerate(staged)
        ]
        if lost := {one["name"] for one in staged} - {info.base_name for info in self._entries(self.staging)}:
            raise FileNotFoundError(f"{self.staging}/{min(lost)} was deleted during the write, so nothing was changed.")
        with self._turn():
            self._finish_earlier()
            old = [path.removeprefix(f"{self._folder}/") for path in self._replaced(staged)]
            folders = {f"{self._folder}/{one['folder']}".rstrip("/") for one in staged if one["folder"]}
            self._check_no_links(old, folders)
            self._storage.each(files.create_dir, folders)
            (commit := Commit(self._storage, self._folder, self._id, Record(new, old))).publish()
            try:
                self._finish(commit)
            except Exception as error:
                raise OSError(
                    f"The rows are written to {self._folder} and Skate reads them, so do not append them again. But "
                    f"other programs will misread the folder until the next write has put its files in order: {error}"
                ) from error

    def _check_no_links(self, old: Sequence[str], folders: set[str]) -> None:
        """The new files would be put behind the link, and be lost along with it."""
        for link in filter(os.path.islink, (f"{self._folder}/{path}" for path in old if self._storage.is_local)):
            if any(f"{folder}/".startswith(f"{link}/") for folder in folders):
                raise OSError(f"Cannot replace the partition {link}, which is a link. Remove the link first.")

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Two overwrites that each listed the folder before the other's commit would both keep their rows."""
        with contextlib.ExitStack() as held:
            if self._storage.is_local:
                held.callback(os.close, descriptor := os.open(self._folder, os.O_RDONLY))
                with contextlib.suppress(OSError):  # some network file systems lock no folders
                    fcntl.flock(descriptor, fcntl.LOCK_EX)
                    held.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
            yield

    def _finish_earlier(self) -> None:
        below = self._entries(self._folder) if self._mode == "append" else self._contents()
        for commit in find_commits(self._storage, self._folder, below):
            self._finish(commit)

    def _finish(self, commit: Commit) -> None:
        moves = [{"staged": staged, "target": target} for staged, target, _ in commit.new_files()]
        if self._storage.is_object_store and moves:
            plan = Plan(Stored(store([pa.Table.from_pylist(moves)], min(len(moves), 256))))
            list(PlanStream(plan.then(Place(self._storage), make_demand("write", {}))).tables())
        else:
            self._storage.each(lambda move: place(self._storage, **move), moves)
        commit.clear()

    def _replaced(self, staged: Sequence[dict[str, Any]]) -> list[str]:
        if self._mode == "overwrite":
            return [info.path for info in self._contents()]
        if self._mode != "overwrite_partitions":
            return []
        written: dict[str, set[tuple[Any, ...]]] = {}
        for one in staged:
            written.setdefault(one["types"], set()).add(self._key(one["folder"], one["types"]))
        return [
            info.path
            for info in self._contents()
            if self._is_in_partition(path := info.path.removeprefix(f"{self._folder}/"), info.is_file)
            and any(self._key(path, types) in keys for types, keys in written.items())
        ]

    def _is_in_partition(self, path: str, is_file: bool) -> bool:
        folders = path.split("/")[: -1 if is_file else None][: len(self._partitions)]
        if list(hive_texts(folders)) == self._partitions:
            return True
        is_table = is_file and {"parquet", "csv", "json"} & {*path.split(".")[1:]}
        if is_table and not any(map(is_hidden, path.split("/"))):
            raise ValueError(
                f"{self._folder}/{path} is not partitioned by {self._partitions}, so its rows could not be replaced. "
                'Pass the partition_cols that the dataset has, or write all of it with mode="overwrite".'
            )
        return False

    def _key(self, path: str, types: str) -> tuple[Any, ...]:
        """Values and not texts, since another program may have written the month 1 as 01."""
        texts = hive_texts(path.split("/")[: len(self._partitions)]).values()
        kinds = [tagged_type(tag.replace("null", "string")) for tag in types.split(".")[1:] or ["string"] * len(texts)]
        try:
            return tuple(typed(text, kind).as_py() for text, kind in zip(texts, kinds, strict=True))
        except ValueError as error:
            raise ValueError(
                f"The folders of {self._folder}/{path} hold other types than the rows that are written: {error}. Give "
                "the partition columns the types that the dataset has."
            ) from None

    def _entries(self, folder: str) -> list[Any]:
        entries: list[Any] = self._storage.files.get_file_info(FileSelector(folder, allow_not_found=True))
        return entries

    def _contents(self) -> list[Any]:
        """What is below the folder, but for writes that are under way and for what links lead to."""
        found, folders = [], [self._folder]
        while folders:
            for info in self._entries(folders.pop()):
                if not info.base_name.startswith(STAGING):
                    found.append(info)
                    if info.type == FileType.Directory and not (self._storage.is_local and os.path.islink(info.path)):
                        folders.append(info.path)
        return found
