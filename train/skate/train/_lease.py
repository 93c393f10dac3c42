"""Keeps a second driver out of a folder that cannot be locked."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import threading
import time
import uuid
from pathlib import Path
from typing import Any

from skate.train._storage import Folder

logger = logging.getLogger("skate.train")

LEASE_FILE = ".driver.json"
LEASE_S = 60.0
_RENEWAL_S = 10.0


class Lease:
    """A file that names the driver, and is renewed. A driver that finds another's name there has lost, and stops.

    `what` is how messages call the folder's contents, and `error` is the class of the errors.
    """

    def __init__(self, folder: Folder, what: str = "run", error: type[Exception] = RuntimeError) -> None:
        self._folder, self._what, self._error = folder, what, error
        self._token = uuid.uuid4().hex
        self._is_lost = False
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._keep, name="skate-lease", daemon=True)

    def __enter__(self) -> Lease:
        if (holder := self._holder()) and self._is_alive(holder):
            raise self._error(
                f"Another driver, on {holder['host']}, is running the {self._what} in {self._folder}. "
                "Stop it, or give RunConfig another name."
            )
        self._write()
        self.verify()
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._ended.set()
        self._thread.join(_RENEWAL_S)
        with contextlib.suppress(OSError, self._error):
            self.verify()
            self._folder.delete_file(LEASE_FILE)

    def verify(self) -> None:
        """Look at the storage, and raise if another driver has taken over."""
        self._is_lost |= (holder := self._holder()) is not None and holder["token"] != self._token
        self.check()

    def check(self) -> None:
        """Raise if that has been seen already."""
        if self._is_lost:
            raise self._error(
                f"Another driver has taken over the {self._what} in {self._folder}, so this one has stopped."
            )

    def _is_alive(self, holder: dict[str, Any]) -> bool:
        """One on another machine is watched, so that a job that starts again at once after a crash is not refused."""
        if (left_s := min(LEASE_S, holder["time"] + LEASE_S - time.time())) <= 0:
            return False
        if holder.get("machine") == _machine():
            import psutil

            return psutil.pid_exists(holder["pid"]) and psutil.Process(holder["pid"]).status() != psutil.STATUS_ZOMBIE
        logger.warning("Waiting up to %.0f s to see whether the driver on %s is alive.", left_s, holder["host"])
        deadline = time.monotonic() + left_s
        while (latest := self._holder()) == holder and time.monotonic() < deadline:
            time.sleep(_RENEWAL_S / 10)
        return latest not in (None, holder)

    def _holder(self) -> dict[str, Any] | None:
        return json.loads(self._folder.read(LEASE_FILE)) if self._folder.exists(LEASE_FILE) else None

    def _write(self) -> None:
        holder = {"format_version": 1, "token": self._token, "host": os.uname().nodename, "time": time.time()}
        self._folder.write(LEASE_FILE, json.dumps(holder | {"machine": _machine(), "pid": os.getpid()}).encode())

    def _keep(self) -> None:
        while not (self._ended.wait(_RENEWAL_S) or self._is_lost):
            with contextlib.suppress(OSError, self._error):  # the driver's own writes report unreachable storage
                self.verify()
                self._write()


def _machine() -> str:
    """Equal for two processes only if a pid means the same to both. Containers may share a host name."""
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {os.readlink('/proc/self/ns/pid')}"
