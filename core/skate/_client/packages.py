"""Copies a `working_dir` or one of `py_modules` into the session's folder, under the hash of its content."""

from __future__ import annotations

import hashlib
import os
import shutil
import tempfile
import types
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

from skate._wire.limits import PACKAGE_BYTES
from skate.exceptions import RuntimeEnvSetupError

_ALWAYS_SKIPPED = (".git", ".venv", "venv", "__pycache__")

Rules = list[tuple[Path, GitIgnoreSpec]]


def locate(source: Any) -> Path:
    if isinstance(source, types.ModuleType):
        found = next(iter(getattr(source, "__path__", ())), None) or getattr(source, "__file__", None)
        if found is None:
            raise ValueError(f"The module {source.__name__} in py_modules has no file.")
        source = found
    return Path(os.path.abspath(os.path.expanduser(source)))


def stage(key: str, path: Path, excludes: Sequence[str], packages: str) -> str:
    """Return the name of the copy, within the folder `packages`."""
    is_archive = path.suffix in (".zip", ".whl") and zipfile.is_zipfile(path)
    if not (path.is_dir() or is_archive or (key == "py_modules" and path.suffix == ".py" and path.is_file())):
        kinds = "a folder or a zip file" if key == "working_dir" else "a folder, a .py file, a zip file or a wheel"
        raise ValueError(f"{key} names {path}, which {'is not ' + kinds if path.exists() else 'does not exist'}.")
    for folder in (os.path.dirname(packages), packages):
        os.makedirs(folder, 0o700, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=packages) as scratch:
        copy = Path(scratch, "content")
        copy.mkdir(0o700)
        try:
            if is_archive:
                copy = _unzip(key, path, copy)
            else:
                _copy(key, path, excludes, copy, skipped=Path(packages).parents[2])
        except (OSError, zipfile.BadZipFile) as error:
            raise RuntimeEnvSetupError(f"Cannot copy {key} from {path}: {error}") from None
        target = Path(packages, _digest(copy))
        try:
            copy.rename(target)
        except OSError:
            if not target.is_dir():  # otherwise the same content is there already
                raise
    return target.name


def _copy(key: str, path: Path, excludes: Sequence[str], copy: Path, skipped: Path) -> None:
    rules = [(path, GitIgnoreSpec.from_lines([*_ALWAYS_SKIPPED, *excludes]))]
    found = list(_walk(path, rules, {skipped.resolve()})) if path.is_dir() else [path]
    _check_size(key, path, {str(file): file.stat().st_size for file in found if file.is_file()})
    root = path if key == "working_dir" else path.parent
    for source in found:
        target = copy / source.relative_to(root)
        if source.is_dir():
            target.mkdir(0o700, exist_ok=True)
        else:
            shutil.copyfile(source, target)
            target.chmod(source.stat().st_mode & 0o100 | 0o600)


def _walk(folder: Path, rules: Rules, above: set[Path]) -> Iterator[Path]:
    """Yield a folder and what is wanted in it. Links are followed, unless they lead back up."""
    if (real := folder.resolve()) in above:
        return
    yield folder
    if (ignore := folder / ".gitignore").is_file():
        rules = [*rules, (folder, GitIgnoreSpec.from_lines(ignore.read_text("utf-8-sig", "replace").splitlines()))]
    for child in sorted(folder.iterdir()):
        suffix = "/" if child.is_dir() else ""
        verdicts = [spec.check_file(child.relative_to(base).as_posix() + suffix).include for base, spec in rules]
        # As in git, the innermost file that has an opinion decides. None can bring back what `excludes` names.
        if verdicts[0] or next((verdict for verdict in reversed(verdicts) if verdict is not None), False):
            continue
        if suffix:
            yield from _walk(child, rules, above | {real})
        elif child.is_file():
            yield child


def _unzip(key: str, path: Path, copy: Path) -> Path:
    with zipfile.ZipFile(path) as archive:
        _check_size(key, path, {member.filename: member.file_size for member in archive.infolist()})
        archive.extractall(copy)
    inside = [child for child in copy.iterdir() if child.name != "__MACOSX"]
    return inside[0] if key == "working_dir" and len(inside) == 1 and inside[0].is_dir() else copy


def _check_size(key: str, path: Path, sizes: dict[str, int]) -> None:
    if (total := sum(sizes.values())) > PACKAGE_BYTES:
        largest = ", ".join(sorted(sizes, key=sizes.__getitem__, reverse=True)[:3])
        raise RuntimeEnvSetupError(
            f"{key} {path} holds {total:,} bytes, over the limit of {PACKAGE_BYTES:,}. "
            f"Leave large files out with excludes or .gitignore. The largest are {largest}."
        )


def _digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(folder.rglob("*")):
        content = hashlib.sha256(path.read_bytes()).digest() if path.is_file() else b""
        digest.update(os.fsencode(path.relative_to(folder)) + b"\0" + content)
    return digest.hexdigest()[:32]
