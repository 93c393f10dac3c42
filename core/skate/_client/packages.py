"""Copies a `working_dir` or one of `py_modules` for a program's workers, and names the copy for its content."""

from __future__ import annotations

import hashlib
import os
import shutil
import types
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from skate._client.ignoring import wanted_files, wanted_of_archive
from skate._cluster import copies
from skate._cluster.folders import OUTPUTS_VARIABLE
from skate._wire.limits import PACKAGE_BYTES
from skate.exceptions import RuntimeEnvSetupError


def locate(source: Any) -> Path:
    if isinstance(source, types.ModuleType):
        found = next(iter(getattr(source, "__path__", ())), None) or getattr(source, "__file__", None)
        if found is None:
            raise ValueError(f"The module {source.__name__} in py_modules has no file.")
        source = found
    return Path(os.path.abspath(os.path.expanduser(source)))


def stage(key: str, path: Path, excludes: Sequence[str], packages: str) -> str:
    """Return the name of the copy, within the folder `packages`."""
    outputs = os.environ.get(OUTPUTS_VARIABLE)
    try:
        with copies.drafting(packages, outputs) as draft:
            content = copy(key, path, excludes, draft, temp_root=Path(packages).parents[2])
            copies.install(content, target := Path(packages, _digest(content)), outputs)
    except OSError as error:
        raise RuntimeEnvSetupError(f"Cannot copy {key} from {path}: {error}") from None
    return target.name


def copy(key: str, path: Path, excludes: Sequence[str], empty: Path, temp_root: Path) -> Path:
    """Put what is to be shipped in the folder `empty`, and return its top. Skate's `temp_root` is left out."""
    is_archive = path.suffix in (".zip", ".whl") and zipfile.is_zipfile(path)
    if not (path.is_dir() or is_archive or (key == "py_modules" and path.suffix == ".py" and path.is_file())):
        kinds = "a folder or a zip file" if key == "working_dir" else "a folder, a .py file, a zip file or a wheel"
        raise ValueError(f"{key} names {path}, which {'is not ' + kinds if path.exists() else 'does not exist'}.")
    try:
        if is_archive:
            return _unzip(key, path, excludes, empty)
        _copy(key, path, list(wanted_files(path, excludes, temp_root)) if path.is_dir() else [path], empty)
    except (OSError, zipfile.BadZipFile) as error:
        raise RuntimeEnvSetupError(f"Cannot copy {key} from {path}: {error}") from None
    return empty


def _copy(key: str, path: Path, found: list[Path], copy: Path) -> None:
    _check_size(key, path, {str(file): file.stat().st_size for file in found if file.is_file()})
    root = path if key == "working_dir" else path.parent
    for source in found:
        target = copy / source.relative_to(root)
        if source.is_dir():
            target.mkdir(0o700, exist_ok=True)
        else:
            shutil.copyfile(source, target)
            target.chmod(source.stat().st_mode & 0o100 | 0o600)


def _unzip(key: str, path: Path, excludes: Sequence[str], copy: Path) -> Path:
    with zipfile.ZipFile(path) as archive:
        _check_size(key, path, {member.filename: member.file_size for member in archive.infolist()})
        for member in archive.infolist():
            extracted = archive.extract(member, copy)
            if member.external_attr >> 16 & 0o100:
                os.chmod(extracted, 0o700)
    if key != "working_dir":
        return copy
    inside = [child for child in copy.iterdir() if child.name != "__MACOSX"]
    top = inside[0] if len(inside) == 1 and inside[0].is_dir() else copy
    for unwanted in sorted({*top.rglob("*")} - {*wanted_of_archive(top, excludes)}, reverse=True):
        unwanted.rmdir() if unwanted.is_dir() else unwanted.unlink()
    return top


def _check_size(key: str, path: Path, sizes: dict[str, int]) -> None:
    if (total := sum(sizes.values())) > PACKAGE_BYTES:
        largest = ", ".join(sorted(sizes, key=sizes.__getitem__, reverse=True)[:3])
        raise RuntimeEnvSetupError(
            f"{key} {path} holds {total:,} bytes, over the limit of {PACKAGE_BYTES:,}. "
            f"Leave large files out with excludes or .rayignore. The largest are {largest}."
        )


def _digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(folder.rglob("*")):
        content = hashlib.sha256(path.read_bytes()).digest() if path.is_file() else b""
        digest.update(os.fsencode(path.relative_to(folder)) + b"\0" + content)
    return digest.hexdigest()[:32]
