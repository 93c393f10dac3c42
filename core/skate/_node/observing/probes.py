"""Asks a node's processes what they are running and waiting for."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path

from skate._node.clients import Client, Worker
from skate._node.observing.view import Report, View
from skate._wire.ids import without_guest_mark
from skate._wire.launch import STACK_SIGNAL, crash_file
from skate._wire.messages import Probe, Probed

_PATIENCE_S = 1.0
_DUMP_S = 0.2


@dataclass
class _Call:
    expected: int
    answers: dict[Client, Probed] = field(default_factory=dict)
    is_complete: threading.Event = field(default_factory=threading.Event)


class Probes:
    def __init__(self, view: View) -> None:
        self._view = view
        self._calls: dict[int, _Call] = {}
        self._numbers = count(1)

    def on_probed(self, client: Client, probed: Probed) -> None:
        if (call := self._calls.get(probed.number)) is not None:
            call.answers[client] = probed
            if len(call.answers) == call.expected:
                call.is_complete.set()

    def processes(self, wants_stacks: bool) -> Report:
        view, number = self._view, next(self._numbers)
        workers = [one for one in view.workers() if one.is_up and (one.queue or (wants_stacks and one.actor))]
        clients: list[Client] = [*(driver for driver in view.drivers if driver.job.config.entrypoint), *workers]
        names = {client: view.name_of(client) for client in clients}
        call = self._calls[number] = _Call(len(clients))
        for client in clients:
            client.link.put(Probe(number, wants_stacks))
        if clients:
            yield partial(call.is_complete.wait, _PATIENCE_S)
        del self._calls[number]
        silent = [one for one in workers if wants_stacks and one not in call.answers and not one.is_ending]
        dumps = (yield partial(_dumps, view.config.session_dir, silent)) if silent else {}
        rows = []
        for client in clients:
            probed = call.answers.get(client) or Probed(number, [], dumps.get(client, ""))
            for wait in probed.waits:
                wait.task = wait.task and without_guest_mark(wait.task)
            is_driver = not isinstance(client, Worker)
            rows.append({"name": names[client], "is_driver": is_driver, "waits": probed.waits, "stacks": probed.stacks})
        return rows


def _dumps(session_dir: str, workers: list[Worker]) -> dict[Client, str]:
    """A worker that holds the GIL cannot answer, but `faulthandler` can. Its file is emptied again for a crash."""
    files = {worker: Path(crash_file(session_dir, worker.id)) for worker in workers}
    for worker, file in files.items():
        with contextlib.suppress(OSError):
            if worker.pid and file.exists():  # without the file it has no handler
                os.kill(worker.pid, STACK_SIGNAL)
    time.sleep(_DUMP_S)
    dumps: dict[Client, str] = {}
    for worker, file in files.items():
        with contextlib.suppress(OSError):
            dumps[worker] = file.read_text(errors="replace")
            os.truncate(file, 0)
    return dumps
