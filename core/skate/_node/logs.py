"""Relays what a job's workers write, line by line, to its log file and its driver. It has a thread of its own."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import re
import selectors
import socket
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Protocol

from skate._wire.framing import READ_BYTES, frames
from skate._wire.output import LABEL, MARK, RECORD, Logged, Notice, Output, ToPrinter

_LONGEST_LINE = 4 * 1024 * 1024
_ROTATION_BYTES = 50_000_000
_BACKUPS = 3
_LINE_END = re.compile(rb"\r*\n|\r(?=[^\r\n])")


class Lines:
    """Cuts one of a worker's output streams into labelled lines."""

    def __init__(self, is_error: bool) -> None:
        self._is_error = is_error
        self._prefix = "(worker) "
        self._rest = b""
        self._unfinished = b""
        """The start of a line that a log record cut into."""

    def feed(self, chunk: bytes) -> list[ToPrinter]:
        """An empty chunk is the end."""
        *lines, self._rest = _LINE_END.split(self._rest + chunk)
        if (not chunk and self._rest + self._unfinished) or len(self._rest) > _LONGEST_LINE:
            lines.append(self._rest)
            self._rest = b""
        messages: list[ToPrinter] = []
        for line in lines:
            start = line.find(MARK)
            text, mark = (line, b"") if start < 0 else (line[:start], line[start:])
            text, self._unfinished = self._unfinished + text, b""
            if mark.startswith(RECORD):
                self._unfinished = text
                messages.append(Logged(self._prefix, mark[len(RECORD) :]))
                continue
            if text or not mark:
                messages.append(Output(self._is_error, f"{self._prefix}{text.decode(errors='replace')}\n"))
            if mark:
                self._prefix = f"({mark[len(LABEL) :].decode(errors='replace')}) "
        return messages


class Sink(Protocol):
    """Where a relay's thread sends the output. It may block, which in the end slows the workers that write."""

    def send(self, messages: list[ToPrinter]) -> None: ...

    def close(self) -> None: ...


class DriverSink:
    def __init__(self, driver: socket.socket, log_to_driver: bool) -> None:
        self._driver, self._log_to_driver = driver, log_to_driver

    def send(self, messages: list[ToPrinter]) -> None:
        with contextlib.suppress(ConnectionError):
            self._driver.sendall(frames(messages if self._log_to_driver else notices(messages)))

    def close(self) -> None:
        self._driver.close()


def notices(messages: list[ToPrinter]) -> list[ToPrinter]:
    return [message for message in messages if isinstance(message, Notice)]


class Relay:
    def __init__(self, path: str, sink: Sink) -> None:
        self._path, self._sink = path, sink
        self._file: logging.Handler | None = None
        self._selector = selectors.DefaultSelector()
        self._calls: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._waker, woken = socket.socketpair()
        self._waker.setblocking(False)
        self._selector.register(woken, selectors.EVENT_READ)
        self._woken = woken
        self._lock = threading.Lock()
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="skate-logs", daemon=True)
        self._thread.start()

    def follow(self, descriptor: int, is_error: bool) -> None:
        os.set_blocking(descriptor, False)
        self._call(lambda: self._selector.register(descriptor, selectors.EVENT_READ, Lines(is_error)))

    def warn(self, text: str) -> None:
        self._call(lambda: self._deliver([Notice(text)]))

    def pass_on(self, messages: list[ToPrinter], then: Callable[[], object]) -> None:
        """Deliver what another node has relayed."""
        self._call(lambda: self._deliver(messages))
        self._call(then)

    def close(self) -> None:
        """Pass on what is left. The workers have gone."""
        self._call(self._finish)

    def wait(self, timeout: float) -> None:
        self._thread.join(timeout)

    def _call(self, callback: Callable[[], object]) -> None:
        self._calls.put(callback)
        with self._lock, contextlib.suppress(OSError):  # it has been woken already, or has finished
            self._waker.send(b"\0")

    def _run(self) -> None:
        while not self._is_closed:
            for key, _ in self._selector.select():
                if key.data is not None:
                    self._read(key)
                else:
                    self._woken.recv(READ_BYTES)
            while not self._calls.empty():
                self._calls.get()()
        with self._lock:
            self._waker.close()
        for key in self._selector.get_map().values():
            if key.data is not None:
                os.close(key.fd)
        for opened in (self._woken, self._selector, self._file, self._sink):
            if opened is not None:
                opened.close()

    def _read(self, key: selectors.SelectorKey) -> bool:
        try:
            chunk = os.read(key.fd, READ_BYTES)
        except BlockingIOError:
            return False
        self._deliver(key.data.feed(chunk))
        if not chunk:
            self._selector.unregister(key.fd)
            os.close(key.fd)
        return bool(chunk)

    def _finish(self) -> None:
        for key in list(self._selector.get_map().values()):
            while key.data is not None and self._read(key):
                pass
        self._is_closed = True

    def _deliver(self, messages: list[ToPrinter]) -> None:
        if not messages:
            return
        self._write("".join(map(_as_text, messages)))
        self._sink.send(messages)

    def _write(self, text: str) -> None:
        if self._file is None:
            from logging.handlers import RotatingFileHandler

            size = os.environ.get("SKATE_LOG_ROTATION_BYTES", "")
            limit = int(size) if size.isdigit() else _ROTATION_BYTES
            self._file = RotatingFileHandler(self._path, "a", limit, _BACKUPS, "utf-8", True, "backslashreplace")
        self._file.emit(logging.makeLogRecord({"msg": text.removesuffix("\n")}))


def _as_text(message: ToPrinter) -> str:
    if isinstance(message, Output):
        return message.text
    if isinstance(message, Notice):
        return f"(node) {message.text}\n"
    try:
        fields = json.loads(message.record)
        return f"{message.prefix}{fields['levelname']} {fields['name']}: {fields['msg']}\n"
    except (ValueError, LookupError, TypeError):  # another process wrote into the middle of it
        return f"{message.prefix}{message.record.decode(errors='replace')}\n"
