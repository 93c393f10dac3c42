"""A run's reports: a line of JSON each, and the same for TensorBoard."""

from __future__ import annotations

import time
from typing import Any

from skate.train import _tensorboard
from skate.train._metrics import to_json
from skate.train._result import HISTORY_FILE, read_history
from skate.train._storage import Folder

_UPLOAD_PERIOD_S = 30.0


class History:
    def __init__(self, folder: Folder) -> None:
        self.rows = read_history(folder)
        self._lines = _GrowingFile(folder, HISTORY_FILE)
        self._events = _GrowingFile(folder, _tensorboard.file_name())
        self._events.replace(_tensorboard.header())
        self._saved_at = self._reported_at = time.monotonic()

    def rewind(self, count: int) -> None:
        """Keep the first `count` reports. Training starts again from there, and will make the others again."""
        if len(self.rows) > count:
            del self.rows[count:]
            self._events.append(_tensorboard.restart(count + 1))
        self._lines.replace(b"".join(map(_line, self.rows)))

    def restart_clock(self) -> None:
        self._reported_at = time.monotonic()

    def add(self, metrics: dict[str, Any], checkpoint_dir_name: str | None) -> None:
        now, step = time.monotonic(), len(self.rows) + 1
        elapsed_s, self._reported_at = now - self._reported_at, now
        earlier_s = self.rows[-1]["time_total_s"] if self.rows else 0.0
        times = {"time_this_iter_s": elapsed_s, "time_total_s": earlier_s + elapsed_s, "timestamp": time.time()}
        self.rows.append(metrics | {"training_iteration": step, "checkpoint_dir_name": checkpoint_dir_name} | times)
        self._lines.append(_line(self.rows[-1]))
        self._events.append(_tensorboard.scalars(metrics, step))
        if now - self._saved_at > _UPLOAD_PERIOD_S:
            self.save()

    def save(self) -> None:
        self._lines.save()
        self._events.save()
        self._saved_at = time.monotonic()


def _line(row: dict[str, Any]) -> bytes:
    return f"{to_json(row)}\n".encode()


class _GrowingFile:
    """A local file is appended to. Remote stores cannot append, so there `save` writes all of it again."""

    def __init__(self, folder: Folder, name: str) -> None:
        self._folder, self._name = folder, name
        self._contents = bytearray()
        self._is_saved = True

    def replace(self, data: bytes) -> None:
        self._folder.write(self._name, data)
        self._contents, self._is_saved = bytearray(b"" if self._folder.is_local else data), True

    def append(self, data: bytes) -> None:
        self._is_saved = False
        if self._folder.is_local:
            with open((self._folder / self._name).path, "ab") as file:
                file.write(data)
        else:
            self._contents += data

    def save(self) -> None:
        if self._is_saved:
            return
        if self._folder.is_local:
            self._folder.flush(self._name)
        else:
            self._folder.write(self._name, bytes(self._contents))
        self._is_saved = True
