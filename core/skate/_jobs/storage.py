"""The folder of a head's job records and logs, which is found again by the head's port."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import os
import shutil
import socket
import time
from pathlib import Path

from skate._cluster.folders import STATE_REMEDY, state_dir, user_root
from skate._jobs.history import History, UnknownJobError
from skate.exceptions import RaySystemError

_HANDOVER_S = 10.0


def database_path(folder: str) -> str:
    return f"{folder}/jobs.sqlite3"


def log_path(folder: str, number: int) -> str:
    return f"{folder}/logs/{number}.log"


def claim(port: str, temp_dir: str | None) -> str:
    """Return the folder, which is locked until this process ends. It has the records of earlier heads on the port."""
    in_temp = f"{user_root(temp_dir)}/jobs/{port}"  # where the first release kept them
    has_older = os.path.exists(database_path(in_temp))
    if has_older:
        _lock(os.open(in_temp, os.O_RDONLY), in_temp)
        os.makedirs(f"{in_temp}/logs", 0o700, exist_ok=True)
        if temp_dir is not None:  # its user may have chosen it to outlast the home folder, as in a container
            return in_temp
    try:
        folder = _claim_lasting(port)
    except OSError as error:
        raise RaySystemError(f"Cannot keep job records in {state_dir()}: {error}. {STATE_REMEDY}") from None
    if has_older:
        _take_over(in_temp, folder)
    return folder


def _claim_lasting(port: str) -> str:
    """Machines may share a home folder, so a head whose port is taken there by another machine's adds its own name.

    The name is not always added, because a container has a new one each time that it starts.
    """
    host, usual = socket.gethostname(), f"{state_dir()}/jobs/{port}"
    folder = own if os.path.isdir(own := f"{usual}-{host}") or _holder(usual) not in ("", host) else usual
    for each in (state_dir(), os.path.dirname(folder), folder, f"{folder}/logs"):
        os.makedirs(each, 0o700, exist_ok=True)
    _lock(descriptor := os.open(f"{folder}/head", os.O_RDWR | os.O_CREAT, 0o600), folder)
    os.ftruncate(descriptor, os.write(descriptor, host.encode()))
    return folder


def _holder(folder: str) -> str:
    """The machine whose head has locked the folder, if any has."""
    with contextlib.suppress(FileNotFoundError), open(f"{folder}/head") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return file.read()
    return ""


def _lock(descriptor: int, folder: str) -> None:
    """The last head's server may still be on its way out."""
    deadline = time.monotonic() + _HANDOVER_S
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        time.sleep(0.05)
    raise RaySystemError(f"Another head keeps its jobs in {folder}. Give this one another --port or SKATE_STATE_DIR.")


def _take_over(source: str, target: str) -> None:
    """Move records and logs. If this is interrupted, the next start finishes it."""
    with (
        contextlib.closing(History(database_path(source))) as old,
        contextlib.closing(History(database_path(target))) as new,
    ):
        for job in old.all():
            log, number = Path(log_path(source, old.find(job.submission_id)[0])), None
            while number is None:
                try:
                    found, namesake = new.find(job.submission_id)
                except UnknownJobError:
                    number = new.add(job)
                else:
                    number = found if namesake == job else None
                    job = dataclasses.replace(job, submission_id=f"{job.submission_id}+")
            if log.exists():
                shutil.copyfile(log, log_path(target, number))
    os.unlink(database_path(source))  # first, or the next start might find records whose logs have gone
    shutil.rmtree(source, ignore_errors=True)
