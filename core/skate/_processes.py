"""Starting Skate's own processes, and making sure that none outlives its parent."""

from __future__ import annotations

import contextlib
import ctypes
import glob
import itertools
import os
import signal
import sys
import time
from collections.abc import Container
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from subprocess import Popen

libc = ctypes.CDLL(None, use_errno=True)

_MFD_CLOEXEC = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36

_TRACKERS = (b".resource_tracker import main", b"/torch_shm_manager\0")
"""In the command lines of multiprocessing's and loky's resource trackers, and of torch's."""
_TRACKER_PATIENCE_S = 2.0


def python_command(module: str, *arguments: object, python: str = sys.executable) -> list[str]:
    """The command that runs `module.main()` with this very copy of Skate, wherever its imports come from."""
    # The current directory comes off the path, so that a user's `random.py` cannot break the runtime.
    script = (
        "import sys; sys.path = [p for p in sys.path if p]; "
        f"sys.path += [p for p in {_absolute_path()!r} if p not in sys.path]; "
        f"from {module} import main; main()"
    )
    return [python, "-c", script, *map(str, arguments)]


def _absolute_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path]


def memory_file(name: str) -> int:
    """As `os.memfd_create`, which conda's builds of Python lack."""
    if (descriptor := int(libc.memfd_create(name.encode(), _MFD_CLOEXEC))) < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return descriptor


def keep_freed_memory(block_bytes: int, total_bytes: int) -> None:
    """Have glibc reuse blocks up to this size. It would give them back to the system, and fault them in again."""
    if hasattr(libc, "mallopt"):
        libc.mallopt(_M_MMAP_THRESHOLD, block_bytes)
        libc.mallopt(_M_TRIM_THRESHOLD, total_bytes)


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent dies, so that it can be found."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def fork_sibling() -> bool:
    """Fork, and return whether this is the copy, which becomes a child of the ancestor that adopts orphans.

    It is for a process that adopts them itself, and briefly does not. It does again before the copy goes on.
    """
    waiting, release = os.pipe()
    _prctl(_PR_SET_CHILD_SUBREAPER, 0)
    with contextlib.suppress(OSError):  # there is then no copy
        if between := os.fork():
            os.waitpid(between, 0)
        else:
            with contextlib.suppress(OSError):
                if os.fork() == 0:
                    os.close(release)
                    os.read(waiting, 1)
                    os.close(waiting)
                    return True
            os._exit(0)
    adopt_orphans()
    os.close(release)
    os.close(waiting)
    return False


def die_with(parent: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def outlive_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, 0)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        libc.prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def children_of(pid: int) -> list[int]:
    """On Linux, a process's children, without the scan of every process that psutil makes."""
    children: list[int] = []
    for path in glob.glob(f"/proc/{pid}/task/*/children"):
        with contextlib.suppress(OSError), open(path) as listing:
            children += map(int, listing.read().split())
    return children


def kill_strays(own: Container[int] = ()) -> None:
    """End every child but `own`, and then those that each leaves to this process.

    A resource tracker gets a moment to end by itself. It empties `/dev/shm` of what the others had, once they are gone.
    """
    spared: set[int] = set()
    deadline = time.monotonic() + _TRACKER_PATIENCE_S
    while strays := [pid for pid in children_of(os.getpid()) if pid not in own and pid not in spared]:
        if time.monotonic() < deadline and not (strays := list(itertools.filterfalse(_is_tracker, strays))):
            time.sleep(0.002)
        for pid in strays:
            try:
                os.kill(pid, signal.SIGKILL)
            except OSError:  # it runs as another user
                spared.add(pid)
        for pid in set(strays) - spared:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, 0)


def _is_tracker(pid: int) -> bool:
    """One that has exited has no command line."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
        command = file.read()
        return any(mark in command for mark in _TRACKERS)
    return False


def wait_for_exit(process: Popen[bytes]) -> int:
    """A handler whose signal comes just before a blocking call runs only after it, so this never blocks for long."""
    while (code := process.poll()) is None:
        time.sleep(0.05)
    return code


def kill_group(leader: int) -> None:
    with contextlib.suppress(OSError):
        os.killpg(leader, signal.SIGKILL)


def deleted_folder_note() -> str:
    """A sentence for an error's message if this process's working folder has been deleted, and otherwise nothing."""
    with contextlib.suppress(OSError):
        if (folder := os.readlink("/proc/self/cwd")).endswith(" (deleted)"):
            return (
                f"Its working folder, {folder.removesuffix(' (deleted)')}, has been deleted, which breaks relative "
                "paths and some imports. Keep that folder while Skate runs, or start Skate from another."
            )
    return ""


def describe_exit(code: int) -> str:
    """Finish the sentence "The process ...", given a return code as `subprocess` has it."""
    if code >= 0:
        return f"ended with exit code {code}"
    try:
        return f"was killed by {signal.Signals(-code).name}"
    except ValueError:
        return f"was killed by signal {-code}"
