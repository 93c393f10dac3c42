"""Turns paths, folders and globs into a list of files in a fixed order."""

from __future__ import annotations

import contextlib
import fnmatch
import lzma
import os
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
from pyarrow.fs import FileSelector, FileType

from skate.data._files.commits import find_commits
from skate.data._files.storage import Storage, locate

_COMPRESSIONS = {"gz": "gzip", "bzip2": "bz2", "br": "brotli", "zst": "zstd", "lzma": "xz"}
_COMPRESSIONS |= {name: name for name in ("gzip", "bz2", "brotli", "lz4", "zstd", "xz", "zip", "snappy")}
_UNREADABLE = re.compile(r"\d+|7z|rar|z|lz|lzo|sz|deflate|tar(\.\w+)?|tgz|gpg|pgp|enc")
"""Endings after a format's own, which show a file of rows and not its checksum or its backup."""
_NOTES = re.compile(r"(?i)(read_?me|licen[cs]e|copying|notice|changelog|(sha\d+|md5|check)sums?)(\.txt)?|~\$.*")
_WRITTEN = re.compile(r"/\d{16}-[0-9a-f]{8}-\d{6,}((?:\.[^./]+)*?)\.(?:parquet|csv|json)(?:\.\w+)?$")
EXACT = "exact"
_MOST_LISTINGS = 20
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
    staged: str | None = None
    """Where it is until the write that made it has been finished."""

    @property
    def _tags(self) -> list[str]:
        return found[1].split(".")[1:] if (found := _WRITTEN.search(self.path)) else []

    @property
    def is_own(self) -> bool:
        """Whether any release of Skate wrote it, so that it has no title, no totals and no decorated numbers."""
        return bool(_WRITTEN.search(self.path))

    @property
    def is_exact(self) -> bool:
        """Whether Skate wrote it so that all that is quoted in it is text."""
        return EXACT in self._tags

    @property
    def type_tags(self) -> list[str]:
        """The types of the partition columns that Skate wrote it with."""
        return [tag for tag in self._tags if tag != EXACT]

    def stream(self) -> Any:
        """Its content, decompressed."""
        if self.compression == "xz":
            return pa.input_stream(lzma.open(replace(self, compression=None).stream()), compression=None)
        if self.compression == "zip":
            try:
                archive = zipfile.ZipFile(replace(self, compression=None).seekable())
            except zipfile.BadZipFile as error:
                raise BadFileError(self.path, f"{error}.") from None
            names = [name for name in archive.namelist() if not any(map(is_hidden, name.split("/")))]
            if len(names := [name for name in names if not name.endswith("/")]) != 1:
                raise BadFileError(self.path, f"it must hold one file, but holds {names!r:.100}. Unpack it first.")
            return pa.input_stream(archive.open(names[0]), compression=None)
        if self.compression == "snappy":
            raise BadFileError(self.path, "Arrow cannot unpack a Snappy stream. Unpack it first.")
        return self._open(lambda path: self.storage.files.open_input_stream(path, compression=self.compression))

    def seekable(self) -> Any:
        return pa.BufferReader(self.content()) if self.compression else self._open(self.storage.files.open_input_file)

    def content(self) -> bytes:
        with self.stream() as stream:
            content: bytes = stream.read()
        return content

    def _open(self, open_path: Callable[[str], Any]) -> Any:
        if self.staged:
            with contextlib.suppress(FileNotFoundError):
                return open_path(self.staged)
        try:
            return open_path(self.path)
        except FileNotFoundError:
            raise FileNotFoundError(
                f"{self.path} was there when the dataset was made, but is not found now. If it was overwritten, read "
                'it again. If the nodes share no disk, use shared storage, or put "local://" before the path.'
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
            files = _committed(storage, path, ["**"])
            files = [file for file in files if chosen or not usual or _is_usual(file.path, usual)]
        elif info.type == FileType.NotFound:
            files = _matching(storage, path) if _WILDCARD.search(path) else []
            if not files and not ignores_missing:
                raise FileNotFoundError(f"There is no file or folder {one}.")
            files = [file for file in files if chosen or not usual or not _is_notes(file.path)]
        else:
            files = [File(storage, info.path, info.size, None)]
        for file in files:
            if not chosen or any(_has_extension(file.path, extension) for extension in chosen):
                detected = _COMPRESSIONS.get(file.path.rpartition(".")[2].lower())
                codec = detected if compression == "detect" else compression
                found.append(replace(file, compression=codec) if codec else file)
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


def _is_notes(path: str) -> bool:
    """Also the lock file that Excel keeps beside an open workbook."""
    return bool(_NOTES.fullmatch(path.rpartition("/")[2]))


def _is_usual(path: str, usual: Sequence[str]) -> bool:
    if extension_of(path) in usual or (not extension_of(path) and not path.lower().endswith(".zip")):
        return not _is_notes(path)
    name = path.rpartition("/")[2].lower()
    for extension in usual:
        rest = name.partition(f".{extension}.")[2]
        if _UNREADABLE.fullmatch(rest) or _UNREADABLE.fullmatch(rest.rpartition(".")[0]):
            raise BadFileError(
                path,
                f"its name says that it holds rows, but not how to read them. Rename or unpack it. To leave it out, "
                f'pass file_extensions=["{extension}"].',
            )
    return False


def extension_of(path: str) -> str:
    stem, extension = os.path.splitext(path.lower())
    return (os.path.splitext(stem)[1] if extension[1:] in _COMPRESSIONS else extension)[1:]


def _has_extension(path: str, extension: str) -> bool:
    extension = extension.lower().lstrip(".")
    return extension_of(path) == extension or path.lower().endswith(f".{extension}")


def is_hidden(name: str) -> bool:
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def _natural(file: File) -> list[Any]:
    """Part 2 comes before part 10."""
    return [int(text) if at % 2 else text for at, text in enumerate(re.split(r"([0-9]+)", file.path))]


def _matching(storage: Storage, pattern: str) -> list[File]:
    parts = pattern.split("/")
    fixed = next(at for at, part in enumerate(parts) if _WILDCARD.search(part))
    return _committed(storage, "/".join(parts[:fixed]) or "/", parts[fixed:])


def _committed(storage: Storage, folder: str, patterns: list[str]) -> list[File]:
    """A listing takes time, so a write may commit in the middle of one. Two that agree were not disturbed."""
    before: set[str] | None = None
    for _ in range(_MOST_LISTINGS):
        files = _listed(storage, folder, patterns)
        written = set(filter(_WRITTEN.search, files))
        if written == before or (files and not written):
            return sorted(files.values(), key=_natural)
        before = written
    raise OSError(f"The files in {folder} changed each time that they were listed. Read it when fewer writes are on.")


def _listed(storage: Storage, folder: str, patterns: list[str]) -> dict[str, File]:
    infos = list(_walk(storage, folder, patterns))
    files = {info.path: File(storage, info.path, info.size, None) for info in infos if info.type == FileType.File}
    for commit in find_commits(storage, folder, infos):
        old = set(commit.old_paths())
        # What a link leads to is replaced along with the link.
        links = tuple(f"{path}/" for path in old if storage.is_local and os.path.islink(path))
        files = {path: file for path, file in files.items() if path not in old and not path.startswith(links)}
        files |= {path: File(storage, path, size, None, staged) for staged, path, size in commit.new_files()}
    prefix = folder.rstrip("/") + "/"
    below = {path: path.removeprefix(prefix).split("/") for path in files if path.startswith(prefix)}
    return {path: files[path] for path, names in below.items() if _fits(names, patterns)}


def _walk(storage: Storage, folder: str, patterns: list[str]) -> Iterator[Any]:
    """All that is in the folders that may hold a match."""
    is_deep = patterns == ["**"]
    for info in storage.files.get_file_info(FileSelector(folder, allow_not_found=True, recursive=is_deep)):
        yield info
        if info.type == FileType.Directory and not is_deep:
            for rest in _after(info.base_name, patterns):
                yield from _walk(storage, info.path, rest)


def _after(name: str, patterns: list[str]) -> Iterator[list[str]]:
    """The patterns that may be left for what is inside the folder of this name."""
    first, *rest = patterns
    if first == "**" and rest:
        yield from _after(name, rest)
    if fnmatch.fnmatchcase(name, first) and not (is_hidden(name) and _WILDCARD.match(first)):
        yield patterns if first == "**" else rest or ["**"]


def _fits(names: list[str], patterns: list[str]) -> bool:
    if patterns == ["**"]:
        return not any(map(is_hidden, names))
    if len(names) > 1:
        return any(_fits(names[1:], rest) for rest in _after(names[0], patterns))
    *leading, last = patterns
    return set(leading) <= {"**"} and any(_after(names[0], [last]))
