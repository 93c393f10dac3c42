"""Keeps a server's command in the foreground until it is told to end."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def until_signalled() -> Iterator[threading.Event]:
    """An event that SIGINT or SIGTERM sets. A second signal has its usual effect."""
    signalled = threading.Event()
    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if is_main}

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def notice(*_: object) -> None:
        restore()
        threading.Thread(target=signalled.set).start()  # this thread may be holding the event's lock

    for number in before:
        signal.signal(number, notice)
    try:
        yield signalled
    finally:
        restore()


def wait_for(signalled: threading.Event) -> None:
    """A handler whose signal comes just before a blocking call runs only after it, so this never blocks for long."""
    while not signalled.wait(0.1):
        pass
