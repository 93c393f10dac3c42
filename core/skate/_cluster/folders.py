"""The folder of each run, which holds its logs."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import socket
import stat
import sys
import tempfile
import time
from collections.abc import Iterator

from skate.exceptions import RaySystemError

TEMP_DIR_OPTIONS = "init's _temp_dir, or --temp-dir"
_FINISHED_RUNS_KEPT = 10


def root_path(temp_dir: str | None) -> str:
    return os.path.join(os.path.abspath(temp_dir or tempfile.gettempdir()), f"skate-{os.getuid()}")


def user_root(temp_dir: str | None) -> str:
    """A folder that only this user can enter."""
    root = root_path(temp_dir)
    os.makedirs(root, 0o700, exist_ok=True)
    found = os.lstat(root)
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid():
        raise RaySystemError(
            f"{root} is not a folder of this user's. Remove it, or choose another with {TEMP_DIR_OPTIONS}."
        )
    os.chmod(root, 0o700)
    return root


def make_session_dir(temp_dir: str | None) -> tuple[str, int]:
    """Return the new folder, and a descriptor that marks it as in use for as long as it is open."""
    root = user_root(temp_dir)
    _clear_old_runs(root)
    folder = tempfile.mkdtemp(prefix=time.strftime("session-%Y%m%d-%H%M%S-"), dir=root)
    lock = os.open(folder, os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_SH)
    os.mkdir(f"{folder}/logs", 0o700)
    return folder, lock


@contextlib.contextmanager
def session_socket(session_dir: str, visitors: str) -> Iterator[tuple[socket.socket, str]]:
    """A new socket, and the name where a node's `visitors` meet it. It is short however long the folder's is."""
    folder = os.open(session_dir, os.O_RDONLY)
    try:
        name = f"/proc/self/fd/{folder}" if sys.platform == "linux" else session_dir
        yield socket.socket(socket.AF_UNIX), f"{name}/{visitors}"
    finally:
        os.close(folder)


def _clear_old_runs(root: str) -> None:
    finished = []
    for entry in os.scandir(root):
        with contextlib.suppress(OSError):  # it is in use, or another driver has just cleared it
            if entry.name.startswith("session-") and _is_unused(entry.path):
                finished.append((entry.stat().st_mtime_ns, entry.path))
    for _, folder in sorted(finished)[:-_FINISHED_RUNS_KEPT]:
        shutil.rmtree(folder, ignore_errors=True)


def _is_unused(folder: str) -> bool:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    finally:
        os.close(descriptor)
    return True
