"""Cancelling a task: how the engine asks Ray to, and how a worker comes to notice."""

from __future__ import annotations

import functools
import os
import signal
import threading
import time
from typing import Any

import ray

_REPEAT_S = 0.05


def cancel_unfinished(native: Any, **options: bool) -> None:
    """Ray aborts the caller if it is asked to cancel a task between storing its result and marking it finished."""
    if not ray.wait([native], timeout=0, fetch_local=False)[0]:
        ray.cancel(native, **options)


@functools.cache
def wake_when_cancelled() -> None:
    """Call it on a worker's main thread.

    Ray only simulates a SIGINT, which a task that sleeps or reads does not see until that ends. Python reports even a
    simulated signal to its wake-up descriptor, so a thread that reads it can follow with a real, harmless one.
    """
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    unnoticed: list[bool] = []  # not an Event, since a signal's handler must take no lock
    signal.signal(signal.SIGURG, lambda *_: unnoticed.clear())
    signal.set_wakeup_fd(writing, warn_on_full_buffer=False)

    def relay(main: int) -> None:
        while numbers := os.read(reading, 64):
            if signal.SIGINT in numbers:
                unnoticed.append(True)
            while unnoticed:  # one that lands just before a system call does not interrupt it
                signal.pthread_kill(main, signal.SIGURG)
                time.sleep(_REPEAT_S)

    threading.Thread(target=relay, args=(threading.get_ident(),), name="skate-cancels", daemon=True).start()
