"""Finds the processes that a trial has left running."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import psutil


def running_subprocesses() -> set[psutil.Process]:
    """This process's descendants, but for the one that `multiprocessing` or joblib keeps to clean up after it."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)  # psutil would read about every process
    except ChildProcessError:
        return set()
    import psutil

    found = set()
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            if process.status() != psutil.STATUS_ZOMBIE and ".resource_tracker " not in " ".join(process.cmdline()):
                found.add(process)
    return found


def kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        import psutil

        with contextlib.suppress(psutil.Error):
            for each in [*process.children(recursive=True), process]:
                each.kill()
