"""Turns paths, folders and globs into a list of files in a fixed order."""

from __future__ import annotations

import contextlib
import fnmatch
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from pyarrow.fs import FileSelector, FileType

from skate.data._files.storage import Storage, locate

_COMPRESSIONS = {"gz": "gzip", "bz2": "bz2", "lz4": "lz4", "zst": "zstd"}
_WILDCARD = re.compile(r"[*?[]")


class BadFileError(ValueError):
    def __init__(self, path: str, cause: str) -> None:
        super().__init__(path, cause)

    def __str__(self) -> str:
        return f"Cannot read {self.args[0]}: {self.args[1]}"


@dataclass(frozen=True)
class File:
    storage: Storage
    path: str
    size_bytes: int
    compression: str | None

    def stream(self) -> Any:
        """Its content, decompressed."""
        with self._explained():
            return self.storage.files.open_input_stream(self.path, compression=self.compression)

    def seekable(self) -> Any:
        if self.compression:
            return pa.BufferReader(self.content())
        with self._explained():
            return self.storage.files.open_input_file(self.path)

    def content(self) -> bytes:
        with self.stream() as stream:
            content: bytes = stream.read()
        return content

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise FileNotFoundError(
                f"{self.path} was there when the dataset was made, but is not found now. If the nodes share no disk, "
                'use shared storage, or put "local://" before the path.'
            ) from None


def list_files(
    paths: Any,
    filesystem: Any,
    usual: Sequence[str] | None,
    chosen: Sequence[str] | None,
    ignores_missing: bool,
    compression: str | None,
) -> list[File]:
    """`usual` are the format's extensions, which apply only in folders. `chosen` are the user's, and apply to all."""
    given = list(paths) if isinstance(paths, list | tuple | Iterator) else [paths]
    found: list[File] = []
    storages: dict[tuple[str, str], Storage] = {}
    for one in given:
        storage, path = _located(one, filesystem, storages)
        info = storage.files.get_file_info(path)
        if info.type == FileType.Directory:
            infos = [
                each
                for each in _below(storage, path)
                if chosen or _extension(each.path) in (*(usual or ()), "") or not usual
            ]
        elif info.type == FileType.NotFound:
            infos = _matching(storage, path) if _WILDCARD.search(path) else []
            if not infos and not ignores_missing:
                raise FileNotFoundError(f"There is no file or folder {one}.")
        else:
            infos = [info]
        for info in infos:
            if not chosen or any(_has_extension(info.path, extension) for extension in chosen):
                detected = _COMPRESSIONS.get(info.path.rpartition(".")[2].lower())
                found.append(File(storage, info.path, info.size, detected if compression == "detect" else compression))
    if not found:
        kinds = f" with the extensions {list(chosen or usual or ())}. To read others, pass file_extensions"
        raise ValueError(f"There are no files in {paths!r:.300}{kinds if chosen or usual else ''}.")
    return found


def _located(location: Any, filesystem: Any, known: dict[tuple[str, str], Storage]) -> tuple[Storage, str]:
    """Making a client takes a request, so the files of one bucket share it."""
    parts = (
        re.fullmatch(r"((?:s3|gs|gcs)://(?:[^/]*@)?([^/]+))(/[^?]*)(\?.*)?", location)
        if isinstance(location, str)
        else None
    )
    if parts and (storage := known.get((parts[1], parts[4]))):
        return storage, (parts[2] + parts[3]).rstrip("/")
    storage, path = locate(location, filesystem)
    if parts:
        known[parts[1], parts[4]] = storage
    return storage, path


def _extension(path: str) -> str:
    stem, extension = os.path.splitext(path.lower())
    return (os.path.splitext(stem)[1] if extension[1:] in _COMPRESSIONS else extension)[1:]


def _has_extension(path: str, extension: str) -> bool:
    extension = extension.lower().lstrip(".")
    return _extension(path) == extension or path.lower().endswith(f".{extension}")


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def _natural(info: Any) -> list[Any]:
    """Part 2 comes before part 10."""
    return [int(text) if at % 2 else text for at, text in enumerate(re.split(r"([0-9]+)", info.path))]


def _below(storage: Storage, folder: str) -> list[Any]:
    infos = storage.files.get_file_info(FileSelector(folder, recursive=True, allow_not_found=True))
    files = (info for info in infos if info.type == FileType.File)
    return sorted((one for one in files if not any(map(_is_hidden, one.path[len(folder) :].split("/")))), key=_natural)


def _matching(storage: Storage, pattern: str) -> list[Any]:
    parts = pattern.split("/")
    fixed = next(at for at, part in enumerate(parts) if _WILDCARD.search(part))
    folder, parts = "/".join(parts[:fixed]) or "/", parts[fixed:]
    return sorted({info.path: info for info in _walk(storage, folder, parts)}.values(), key=_natural)


def _walk(storage: Storage, folder: str, patterns: list[str]) -> Iterator[Any]:
    if not patterns or patterns == ["**"]:
        yield from _below(storage, folder)
        return
    first, *rest = patterns
    if first == "**":
        yield from _walk(storage, folder, rest)
    for info in storage.files.get_file_info(FileSelector(folder, allow_not_found=True)):
        if fnmatch.fnmatchcase(info.base_name, first) and not (_is_hidden(info.base_name) and _WILDCARD.match(first)):
            if info.type == FileType.Directory:
                yield from _walk(storage, info.path, patterns if first == "**" else rest)
            elif not rest:
                yield info
