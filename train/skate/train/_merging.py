"""Makes one checkpoint of all ranks' files, and gives each rank its own back.

A name belongs to the first rank that has it. Another rank's file of that name is stored only if it differs, and then
in `.ranks/RANK/`.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

from skate.train._checkpoint import Checkpoint, checkpoint_in, folder_of
from skate.train._storage import Folder

_RANKS = ".ranks"

Files = Mapping[str, Hashable]
"""Each of a rank's files, with a value that is equal on two ranks only if the contents are."""


def identify(folder: Folder) -> dict[str, Hashable]:
    """`Files` that say where each file is. Ranks often share a folder, and then nothing needs to be read."""

    def place(name: str) -> Hashable:
        if not folder.is_local:
            return os.uname().nodename, os.getpid()
        found = os.stat((folder / name).path)
        return os.uname().nodename, found.st_dev, found.st_ino, found.st_size, found.st_ctime_ns

    # A folder that began as a copy of a stored checkpoint has the other ranks' old files, which must not come back.
    return {name: place(name) for name in folder.walk()[1] if not name.startswith(f"{_RANKS}/")}


def digests(folder: Folder, names: Iterable[str]) -> dict[str, Hashable]:
    """`Files` that say what each of these holds."""

    def digest(name: str) -> bytes:
        hashed = hashlib.sha256()
        for chunk in folder.read_chunks(name):
            hashed.update(chunk)
        return hashed.digest()

    return {name: digest(name) for name in names}


def contested(ranks: Sequence[Files]) -> set[str]:
    """The names that may stand for different contents."""
    first: dict[str, Hashable] = {}
    return {name for files in ranks for name, mark in files.items() if first.setdefault(name, mark) != mark}


def destinations(ranks: Sequence[Files]) -> list[dict[str, str]]:
    """For each rank, the files that it is to send, with their names in the stored checkpoint."""
    first: dict[str, Hashable] = {}
    sent: list[dict[str, str]] = [{} for _ in ranks]
    for rank, files in enumerate(ranks):
        for name, mark in files.items():
            if name not in first:
                first[name], sent[rank][name] = mark, name
            elif first[name] != mark:
                sent[rank][name] = f"{_RANKS}/{rank}/{name}"
    return sent


def as_saved_by(rank: int, stored: Checkpoint, new_folder: Callable[[], Folder]) -> Checkpoint:
    """The checkpoint with this rank's own files under their names. If it has any, that takes a new local folder."""
    source, own = folder_of(stored), f"{_RANKS}/{rank}/"
    if not source.exists(own.rstrip("/")):
        return stored
    folders, files = source.walk()
    view = new_folder()
    for folder in folders:
        if folder.partition("/")[0] != _RANKS:
            (view / folder).make()
    origins = {name: name for name in files if not name.startswith(f"{_RANKS}/")}
    origins |= {name.removeprefix(own): name for name in files if name.startswith(own)}
    for name, origin in origins.items():
        (view / name).parent.make()
        if source.is_local:
            os.symlink((source / origin).path, (view / name).path)
        else:
            view.write_in_place(name, source.read_chunks(origin))
    return checkpoint_in(view)
