"""A program's copies of its `working_dir` and `py_modules`, and the files that it writes in them.

Each copy has a list of the files that were shipped. When the program ends, those go if they are unchanged, and all
others stay, under `outputs_root()`. A submitted job's copies are there from the start, behind a link in the session's
folder, so that the paths that the job prints stay valid and a crash of the machine loses nothing.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from skate._cluster.folders import STATE_REMEDY, state_dir

_BACKDATED_S = 10
"""Some file systems keep whole seconds, and a write must change a file's time however soon it comes."""


def outputs_root() -> Path:
    return Path(state_dir(), "outputs")


@contextlib.contextmanager
def drafting(packages: str, outputs: str | None) -> Iterator[Path]:
    """An empty folder to fill, on the file system where `install` will want it."""
    for folder in (os.path.dirname(packages), packages):
        os.makedirs(folder, 0o700, exist_ok=True)
    parent = Path(packages) if outputs is None else _make_private((outputs_root() / outputs).parent)
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=parent) as scratch:
        (draft := Path(scratch, "content")).mkdir(0o700)
        yield draft


def install(draft: Path, target: Path, outputs: str | None) -> None:
    """Make `draft` the copy at `target`, unless another process has put the same content there meanwhile."""
    with _locked(target.parent):
        if target.is_dir():
            return
        if outputs is not None:
            start = outputs_root() / outputs
            target.unlink(missing_ok=True)  # a link to a folder that its user has removed
            target.symlink_to(tempfile.mkdtemp(prefix=f"{start.name}-", dir=start.parent))
        folder = target.resolve()
        _list_of(folder).write_text(json.dumps(_stamp(draft)))
        draft.rename(folder)


def mark_shipped(folder: Path) -> None:
    """Note that all of a folder has been chosen for shipping already."""
    _list_of(folder).write_text(json.dumps(_stamp(folder)))


def shipped(folder: Path) -> dict[str, list[int]]:
    """Each path that was shipped to a copy, with its size and time then. Any other folder has none."""
    try:
        listed: dict[str, list[int]] = json.loads(_list_of(folder.resolve()).read_bytes())
    except (OSError, ValueError):
        return {}
    return listed


def release(packages: str) -> list[Path]:
    """Clear a program's folder of packages. Return where its written files went, unless they were in place already."""
    moved = []
    with contextlib.suppress(FileNotFoundError), _locked(folder := Path(packages)):
        for copy in sorted(folder.iterdir()):
            if _list_of(real := copy.resolve()).exists():
                _remove_shipped(real)
                if copy.is_symlink():
                    copy.unlink()
                elif copy.exists():
                    moved.append(_move_out(copy))
                _list_of(real).unlink(missing_ok=True)
        for other in folder.iterdir():
            if not other.is_symlink():
                shutil.rmtree(other, ignore_errors=True) if other.is_dir() else other.unlink()
        _remove_if_empty(folder)
    return moved


def release_all(session_dir: str) -> dict[str, list[Path]]:
    """Do so for each program of a node that has ended. The result is by their ids."""
    packages = Path(session_dir, "packages")
    moved = {program.name: release(str(program)) for program in sorted(packages.glob("*/"))}
    _remove_if_empty(packages)
    return moved


def announce(folder: Path) -> str:
    return (
        f"Workers wrote files in their copy of working_dir or py_modules. Those are in {folder}, "
        f"on {socket.gethostname()}, until you remove them."
    )


def of_job(name: str) -> list[Path]:
    """The folders that a submitted job has on this machine."""
    if not name.strip(".") or "/" in name:
        raise ValueError(f"{name!r} is not the name of a job's folder.")
    return sorted(path.resolve() for path in (outputs_root() / name).glob("[!.]*"))


def delete_job(name: str, spared: list[str]) -> None:
    """Remove a submitted job's folders, but for those named."""
    for folder in of_job(name):
        if folder.name not in spared:
            shutil.rmtree(folder, ignore_errors=True)  # nodes that share a home folder all do this at once
            _list_of(folder).unlink(missing_ok=True)
    if not of_job(name):
        shutil.rmtree(outputs_root() / name, ignore_errors=True)


def _list_of(folder: Path) -> Path:
    return folder.parent / f".{folder.name}.shipped"


def _stamp(folder: Path) -> dict[str, list[int]]:
    then, listed = time.time() - _BACKDATED_S, {}
    for path in folder.rglob("*"):
        os.utime(path, (then, then))
        listed[str(path.relative_to(folder))] = _signature(path)
    return listed


def _signature(path: Path) -> list[int]:
    found = path.lstat()
    return [found.st_size, found.st_mtime_ns]


def _remove_shipped(copy: Path) -> None:
    """What a link leads to stays, since the program made that link."""
    listed = shipped(copy)
    linked = {Path(os.path.realpath(path)) for path in copy.rglob("*") if path.is_symlink()}
    for parent, _, names in os.walk(copy, topdown=False):
        for path in (Path(parent, name) for name in names):
            is_bytecode = path.suffix == ".pyc" and path.parent.name == "__pycache__"
            with contextlib.suppress(OSError):  # then it stays
                is_unchanged = listed.get(str(path.relative_to(copy))) == _signature(path)
                if is_bytecode or (is_unchanged and linked.isdisjoint((path, *path.parents))):
                    path.unlink()
        _remove_if_empty(Path(parent))


def _move_out(copy: Path) -> Path:
    """Leave a link behind, since the program may have printed or stored paths that lead into the copy."""
    prefix = time.strftime("%Y%m%d-%H%M%S-")
    try:
        kept = Path(tempfile.mkdtemp(prefix=prefix, dir=_make_private(outputs_root())))
        _move(copy, kept)
    except OSError:  # the home folder is full or read-only, so they go beside the sessions, where nothing prunes them
        kept = Path(tempfile.mkdtemp(prefix=f"outputs-{prefix}", dir=copy.parents[3]))
        copy.rename(kept)
    with contextlib.suppress(OSError):
        copy.symlink_to(kept)
    return kept


def _move(source: Path, empty: Path) -> None:
    """Unlike `shutil.move`, it raises only while the source is whole, and then leaves no half of a copy."""
    try:
        source.rename(empty)
    except OSError:
        try:
            shutil.copytree(source, empty, symlinks=True, dirs_exist_ok=True)
        except OSError:
            shutil.rmtree(empty, ignore_errors=True)
            raise
        shutil.rmtree(source, ignore_errors=True)


def _make_private(folder: Path) -> Path:
    try:
        for each in (Path(state_dir()), outputs_root(), folder):
            each.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise OSError(f"Cannot make {folder}, for the files that jobs write: {error}. {STATE_REMEDY}") from None
    return folder


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # a child that was forked meanwhile shares the descriptor
        os.close(descriptor)
