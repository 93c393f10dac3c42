"""Writes results for TensorBoard when an algorithm runs by itself. In a trial, Tune writes them."""

from __future__ import annotations

import re
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from skate.train import _tensorboard as events

_HOME = "~/ray_results"


def new_folder(algorithm: str, env: str) -> str:
    (home := Path(_HOME).expanduser()).mkdir(parents=True, exist_ok=True)
    name = re.sub(r"[^\w.-]+", "-", f"{algorithm}_{env}")[:80]
    return tempfile.mkdtemp(prefix=f"{name}_{time.strftime('%F_%H-%M-%S')}_", dir=home)


class EventFile:
    """Each result is on disk when `write` returns. The tags are those that Tune would give."""

    def __init__(self, folder: str) -> None:
        Path(folder).mkdir(parents=True, exist_ok=True)
        self._path = Path(folder, events.file_name())
        self._path.write_bytes(events.header())

    def write(self, result: Mapping[str, Any], step: int) -> None:
        figures = {name: value for name, value in result.items() if name != "config"}
        with self._path.open("ab") as file:
            file.write(events.scalars(figures, step, prefix="ray/tune/"))
