"""The node's sockets: it reads all that is ready, decides, then writes once to each link. No call here blocks."""

from __future__ import annotations

import contextlib
import os
import selectors
import socket
import time
import traceback
from collections import deque
from collections.abc import Callable
from typing import Any

from skate._cluster.folders import session_socket
from skate._wire.framing import READ_BYTES, Decoder, frames
from skate._wire.launch import TICKET_BYTES

_READ, _WRITE = selectors.EVENT_READ, selectors.EVENT_WRITE
_BRISK_S, _AWAKE_S = 0.001, 0.0004


class Loop:
    def __init__(self) -> None:
        self.selector = selectors.DefaultSelector()
        self.unsent: list[Link] = []
        self._is_brisk = False
        self._calls: deque[Callable[[], object]] = deque()
        self._waker, self._woken = socket.socketpair()
        self._waker.setblocking(False)
        self.selector.register(self._woken, _READ, self._run_calls)

    def call_soon(self, callback: Callable[[], object]) -> None:
        """Any thread may use this."""
        self._calls.append(callback)
        with contextlib.suppress(BlockingIOError):
            self._waker.send(b"\0")

    def _run_calls(self, events: int) -> None:
        self._woken.recv(READ_BYTES)
        while self._calls:
            self._calls.popleft()()

    def accept(self, session_dir: str, visitors: str, on_link: Callable[[Link], None]) -> None:
        """Listen on a Unix socket in the node's folder, which only its user can enter."""

        def on_visitor(events: int) -> None:
            with contextlib.suppress(OSError):
                link = Link(self)
                link.attach(listener.accept()[0])
                on_link(link)

        with session_socket(session_dir, visitors) as (listener, name):
            listener.bind(name)
        listener.listen(128)
        listener.setblocking(False)
        self.selector.register(listener, _READ, on_visitor)

    def poll(self, timeout: float) -> None:
        for key, events in self.selector.select(timeout):
            key.data(events)

    def poll_eagerly(self, timeout: float) -> None:
        """During a brisk exchange, stay awake briefly for the next message: waking a core costs more than a call.

        Any other thread that wants the core meanwhile gets it.
        """
        select, began = self.selector.select, time.monotonic()
        awake_until = began + min(timeout, _AWAKE_S) if self._is_brisk else began
        ready = None
        while not ready and time.monotonic() < awake_until:
            os.sched_yield()
            ready = select(0)
        ready = ready or select(timeout)
        self._is_brisk = bool(ready) and time.monotonic() - began < _BRISK_S
        for key, events in ready:
            key.data(events)

    def flush(self) -> None:
        for link in self.unsent:
            link.flush()
        self.unsent.clear()


class Link:
    """One end of a stream of messages. What is put before it has a socket is sent once it does."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._socket: socket.socket | None = None
        self._messages: list[object] = []
        self._backlog = bytearray()
        self._descriptors: list[int] = []
        self._events = 0
        self._decoder: Decoder[Any] | None = None
        self.is_closed = False

    def attach(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._socket = connection
        self._loop.unsent.append(self)

    def listen(self, kinds: Any, on_messages: Callable[[list[Any]], None], on_end: Callable[[], None]) -> None:
        """`on_end` follows the end of the stream, or anything in it that cannot be handled."""
        self._decoder, self._on_messages, self._on_end = Decoder(kinds), on_messages, on_end
        self._select()

    def put(self, message: object) -> None:
        if not self._messages:
            self._loop.unsent.append(self)
        self._messages.append(message)

    def give(self, descriptors: list[int]) -> None:
        """Send these no later than the next message, and then close them."""
        self._descriptors += descriptors

    def flush(self) -> None:
        if self._socket is None:
            if self.is_closed:
                self._messages.clear()
            return
        if self._messages:
            self._backlog += frames(self._messages)
            self._messages.clear()
        if self._backlog:
            self._send(self._socket)
        if bool(self._backlog) != bool(self._events & _WRITE):
            self._select()

    def _send(self, connection: socket.socket) -> None:
        try:
            if self._descriptors:
                sent = socket.send_fds(connection, [self._backlog], self._descriptors)
                self._close_descriptors()
            else:
                sent = connection.send(self._backlog)
        except BlockingIOError:
            return
        except ConnectionError:  # the other end has gone, which reading it will show
            sent = len(self._backlog)
        del self._backlog[:sent]

    def _select(self) -> None:
        assert self._socket is not None
        events = (_READ if self._decoder else 0) | (_WRITE if self._backlog else 0)
        if self._events:
            self._loop.selector.unregister(self._socket)
        if events:
            self._loop.selector.register(self._socket, events, self._on_events)
        self._events = events

    def _on_events(self, events: int) -> None:
        if events & _WRITE:
            self.flush()
        if events & _READ:
            self.read()

    def read(self) -> bool:
        """Handle one chunk, and return whether there may be more."""
        if self._socket is None or self._decoder is None:
            return False
        try:
            if chunk := self._socket.recv(READ_BYTES):
                self._on_messages(self._decoder.feed(chunk))
                return True
        except BlockingIOError:
            return False
        except ConnectionError:
            pass
        except Exception:
            traceback.print_exc()
        on_end = self._on_end
        self.close()
        on_end()
        return False

    def close(self) -> None:
        self.is_closed = True
        self._messages.clear()
        self._backlog.clear()
        self._close_descriptors()
        if self._socket is not None:
            if self._events:
                self._loop.selector.unregister(self._socket)
            self._socket.close()
            self._socket = self._decoder = None
            vars(self).pop("_on_messages", None)
            vars(self).pop("_on_end", None)

    def _close_descriptors(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())


class TaskChannel(Link):
    """Tickets go into a pipe that both the worker and the node can read. Whoever reads one has it, atomically."""

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._pipe: tuple[int, int] | None = None
        self._issued = 0
        self._unwritten = bytearray()

    def open_pipe(self) -> int:
        """Return a descriptor of the end that the worker reads."""
        self._pipe = os.pipe()
        os.set_blocking(self._pipe[0], False)
        return os.dup(self._pipe[0])

    def issue_ticket(self) -> int:
        self._issued += 1
        self._unwritten += self._issued.to_bytes(TICKET_BYTES, "big")
        return self._issued

    def revoke_tickets(self) -> int:
        size = len(self._unwritten)
        self._unwritten.clear()
        if self._pipe is not None:
            with contextlib.suppress(BlockingIOError):
                size += len(os.read(self._pipe[0], READ_BYTES))
        return size // TICKET_BYTES

    def flush(self) -> None:
        if self._unwritten and self._pipe is not None:
            os.write(self._pipe[1], self._unwritten)  # a worker's window of tickets is far less than a pipe holds
            self._unwritten.clear()
        super().flush()

    def close(self) -> None:
        super().close()
        for descriptor in self._pipe or ():
            os.close(descriptor)
        self._pipe = None
