"""The actor that runs a job's command. As a worker it adopts orphans, so it can find all that the command starts."""

from __future__ import annotations

import contextlib
import json
import os
import re
import selectors
import subprocess
import sys
import threading
import time
import zipfile
from pathlib import Path
from typing import Any, cast

import psutil

from skate._client.engine import ClientEngine
from skate._jobs import archives
from skate._jobs.details import DriverInfo
from skate._jobs.inheritance import CONFIG_VARIABLE, REPORT_KEY
from skate._processes import kill_group, kill_strays
from skate._session import connected_engine
from skate._wire.launch import package_folder

_GRACE_VARIABLE, _USUAL_GRACE_S = "RAY_JOB_STOP_WAIT_TIME_S", "3"
_CHUNK_BYTES = 64 * 1024


class Supervisor:
    """One thread calls `start`, then `read` until the end, then `wait`. Another may call `stop`."""

    def start(
        self, command: str, runtime_env: dict[str, Any], metadata: dict[str, str], variables: dict[str, str | None]
    ) -> str:
        """Return this node's id. A variable that is None is taken away."""
        if not re.fullmatch(r"\d+(\.\d*)?", grace := os.environ.get(_GRACE_VARIABLE, _USUAL_GRACE_S)):
            raise ValueError(f"{_GRACE_VARIABLE} must be a number of seconds, not {grace!r}.")
        self._grace_s = float(grace)
        engine = cast(ClientEngine, connected_engine())
        welcome, env = engine.welcome, engine.environments.base
        folder = Path(package_folder(welcome.session_dir, welcome.job))
        folder.mkdir(0o700, parents=True, exist_ok=True)
        os.mkfifo(reports := folder / "drivers", 0o600)
        # The job's drivers are given this node's copies. A zip file is how py_modules takes a folder of modules.
        if env.working_dir:
            runtime_env["working_dir"] = os.getcwd()
        for package in env.py_modules:
            archives.pack(folder / package, folder / f"{package}.zip", zipfile.ZIP_STORED)
            runtime_env.setdefault("py_modules", []).append(f"{folder}/{package}.zip")
        variables |= {
            CONFIG_VARIABLE: json.dumps({"runtime_env": runtime_env, "metadata": metadata, REPORT_KEY: str(reports)}),
            "SKATE_ADDRESS": welcome.address,
            "RAY_ADDRESS": welcome.address,
            "PYTHONUNBUFFERED": "1",
        }
        if "PATH" not in runtime_env.get("env_vars", {}):  # so that `python` is the one that has Skate
            variables["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
        # Were this end only for reading, it would be at its end whenever no driver had it open.
        self._reports = os.fdopen(os.open(reports, os.O_RDWR), "rb", buffering=0)
        self._process = subprocess.Popen(
            command,
            shell=True,
            env={name: value for name, value in (os.environ | variables).items() if value is not None},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self._sources = selectors.DefaultSelector()
        for source in (self._reports, self._process.stdout):
            self._sources.register(cast(Any, source), selectors.EVENT_READ)
        self._deadline: float | None = None
        self._sweeper = threading.Thread(target=self._sweep, daemon=True)
        self._sweeper.start()
        return welcome.node

    def read(self) -> bytes | DriverInfo:
        """Wait for some output, or for a driver to connect. Empty bytes mark the end."""
        ready = {key.fd for key, _ in self._sources.select()}
        if self._reports.fileno() in ready:
            return DriverInfo(*self._reports.readline().decode().split())
        return os.read(ready.pop(), _CHUNK_BYTES)

    def wait(self) -> tuple[int, bool]:
        """Return the command's exit code, and whether it was stopped, once nothing of it is left."""
        self._sweeper.join()
        return self._process.returncode, self._deadline is not None

    def stop(self) -> None:
        if self._deadline is None:
            self._deadline = time.monotonic() + self._grace_s
            for process in _living_descendants():
                with contextlib.suppress(psutil.Error):
                    process.terminate()
            self._sweeper.join(self._grace_s)
            if self._process.returncode is None:
                kill_group(self._process.pid)

    def _sweep(self) -> None:
        self._process.wait()
        # A shell dies of SIGTERM at once, while the program that it started may be saving its work.
        while self._deadline is not None and time.monotonic() < self._deadline and _living_descendants():
            time.sleep(0.02)
        kill_group(self._process.pid)
        kill_strays()


def _living_descendants() -> list[psutil.Process]:
    living = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.status() != psutil.STATUS_ZOMBIE:
                living.append(process)
    return living
