"""A client's socket to its node. Any thread may send. One thread, which runs no user code, reads."""

from __future__ import annotations

import contextlib
import select
import socket
import threading
import time
from collections.abc import Callable
from itertools import count, repeat
from queue import SimpleQueue
from typing import Any

from skate import exceptions
from skate._client.ledger import Ledger
from skate._wire.framing import Decoder, frame, frames
from skate._wire.messages import Ask, Failure, Message, Question, Reply, ToClient

_RELEASE_DELAY_S = 0.01


class Link:
    def __init__(self, connection: socket.socket, ledger: Ledger) -> None:
        self._socket, self._ledger = connection, ledger
        self.lock = threading.RLock()
        self.end: Failure | None = None
        """Why it can no longer be used."""
        self._unsent = unsent = bytearray()
        # Sends what the socket will take, and drops that from the buffer. As no Python code runs in between,
        # no KeyboardInterrupt can come in between either, and a frame is never cut short or repeated.
        sent = map(connection.send, repeat(unsent), repeat(int(socket.MSG_DONTWAIT)))
        self._send_some = map(unsent.__delitem__, map(slice, sent)).__next__
        self._numbers = count(1)
        self._replies: dict[int, SimpleQueue[Reply]] = {}
        self._threads: list[threading.Thread] = []

    def start(self, on_messages: Callable[[list[ToClient]], None], on_end: Callable[[], Failure]) -> None:
        self._threads = [
            threading.Thread(target=self._read, args=(on_messages, on_end), name="skate-reader", daemon=True),
            threading.Thread(target=self._keep_house, name="skate-releases", daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    def send(self, message: Message | None) -> None:
        """The message has left the process by the time that this returns."""
        if self.end is not None:
            raise self.end.as_error()
        ledger, unsent = self._ledger, self._unsent
        with self.lock:
            try:
                if ledger.changes or ledger.unsent_puts or ledger.notes or not ledger.inbox.empty():
                    if news := ledger.news():
                        unsent += frames(news)
                    ledger.clear()
                if message is not None:
                    unsent += frame((message,))
                while unsent:
                    try:
                        self._send_some()
                    except BlockingIOError:
                        self._wait_for_room()
            except ConnectionError:  # the reader finds out why, and fails whatever waits
                unsent.clear()
            finally:
                if unsent:
                    ledger.inbox.put(None)  # interrupted, so the other thread finishes the frame

    def _wait_for_room(self) -> None:
        poll = select.poll()
        poll.register(self._socket, select.POLLOUT)
        poll.poll()

    def ask(self, question: Question) -> Any:
        self.check_may_block()
        number = next(self._numbers)
        answer = self._replies[number] = SimpleQueue()
        try:
            self.send(Ask(number, question))
            reply = answer.get()
        finally:
            del self._replies[number]
        if reply.failure is not None:
            raise reply.failure.as_error()
        return reply.value

    def on_reply(self, reply: Reply) -> None:
        if (answer := self._replies.get(reply.number)) is not None:
            answer.put(reply)

    def check_may_block(self) -> None:
        if threading.get_ident() == self._threads[0].ident and self.end is None:
            raise exceptions.RaySystemError("A __del__ method cannot wait for Skate: it may run on any thread.")

    def _read(self, on_messages: Callable[[list[ToClient]], None], on_end: Callable[[], Failure]) -> None:
        try:
            with contextlib.suppress(ConnectionError):
                for messages in Decoder[ToClient](ToClient).batches(self._socket.fileno()):
                    on_messages(messages)
        finally:
            self.end = failure = on_end()
            for answer in list(self._replies.values()):
                answer.put(Reply(0, None, failure))
            self._ledger.inbox.put(None)

    def _keep_house(self) -> None:
        """Report dropped refs when no other message comes along to carry them."""
        inbox = self._ledger.inbox
        while self.end is None:
            inbox.put(inbox.get())
            if self.end is None:
                time.sleep(_RELEASE_DELAY_S)
                with contextlib.suppress(exceptions.RaySystemError):
                    self.send(None)

    def close(self, why: Failure) -> None:
        self.end = self.end or why
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()
        with self.lock:
            self._socket.close()

    def abandon(self, why: Failure) -> None:
        """In a forked child, where the socket is the parent's and the threads are gone."""
        self.end, self.lock = why, threading.RLock()
        self._socket.close()
