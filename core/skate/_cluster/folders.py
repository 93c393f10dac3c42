"""The folder of each run, which holds its logs, and the folder for what must outlast a reboot."""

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
OUTPUTS_VARIABLE = "_SKATE_OUTPUTS"
"""Set in a submitted job, to FOLDER/PREFIX: its folder among the outputs, and how the names of its `copies` begin."""
STATE_REMEDY = "Set SKATE_STATE_DIR to a folder that you can write in, and that a reboot does not clear."
_FINISHED_RUNS_KEPT = 10


def state_dir() -> str:
    """Where jobs' records and the files that programs wrote are kept. It may not exist yet."""
    return os.path.abspath(os.path.expanduser(os.environ.get("SKATE_STATE_DIR") or "~/.skate"))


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
        with contextlib.suppress(OSError):  # then it stays, with whatever was written in it
            _rescue_written_files(folder)
            shutil.rmtree(folder, ignore_errors=True)


def _rescue_written_files(session_dir: str) -> None:
    """A node does this as it ends, unless it is killed."""
    if os.path.isdir(f"{session_dir}/packages"):
        from skate._cluster import copies

        for moved in copies.release_all(session_dir).values():
            for folder in moved:
                print(f"An earlier program was cut short. {copies.announce(folder)}", file=sys.stderr)


def _is_unused(folder: str) -> bool:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    finally:
        os.close(descriptor)
    return True
