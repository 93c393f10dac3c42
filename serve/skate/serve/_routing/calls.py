"""The request behind a handle's response. Any thread may read its results or cancel it; the rest is its loop's."""

from __future__ import annotations

import asyncio
import contextlib
import os
import pickle
import threading
from collections import deque
from collections.abc import Mapping
from concurrent import futures
from concurrent.futures import Future
from typing import Any, cast

from skate import ObjectRef
from skate.exceptions import RayError
from skate.serve._loops import spawn
from skate.serve._records import Key
from skate.serve._routing import frames, values
from skate.serve._routing.client import Client
from skate.serve._routing.router import Peer, Request
from skate.serve._routing.values import Packed
from skate.serve.context import this_request
from skate.serve.exceptions import RequestCancelledError


class Call(Request):
    frame: frames.Invocation

    def __init__(self, client: Client, method: str, model_id: str, is_stream: bool) -> None:
        self._parent = parent = this_request.get()
        request_id = parent.id if parent else os.urandom(16).hex().encode()
        super().__init__(frames.Invocation(0, 0, request_id, model_id, method, is_stream, b"", []))
        self._client = client
        self._parcels: dict[bytes, ObjectRef[Any]] = {}
        self._gathering: asyncio.Task[None] | None = None
        self._lock = threading.Lock()
        self._waiters: list[Future[None]] = []
        self.results: deque[Packed] = deque()
        self.error: BaseException | bytes | None = None
        """It comes after the results. It may still be pickled."""
        self.is_done = False

    @property
    def is_stream(self) -> bool:
        return self.frame.is_stream

    @property
    def needs_this_thread(self) -> bool:
        """Whether its reply would arrive on the loop that is running here, as in a replica's `async def`."""
        return asyncio._get_running_loop() is self._client.loop

    def start(self, key: Key, arguments: Packed, inputs: Mapping[int | str, Call | ObjectRef[Any]]) -> None:
        self.frame.arguments = self._enclose(arguments)
        if self._parent is not None:
            self._parent.calls.add(self)
        self._client.soon(self._start, key, inputs)

    def cancel(self) -> None:
        if not self.is_done:  # never at once: a finalizer may have interrupted the router
            self._client.loop.call_soon_threadsafe(self._cancel)

    def wait(self, timeout_s: float | None) -> bool:
        """Wait for a result or the end."""
        while (news := self._news()) is not None:
            try:
                news.result(timeout_s)
            except futures.TimeoutError:
                with self._lock, contextlib.suppress(ValueError):
                    self._waiters.remove(news)
                return False
        return True

    async def wait_async(self) -> None:
        while (news := self._news()) is not None:
            await asyncio.wrap_future(news)

    def raise_error(self) -> None:
        if isinstance(self.error, bytes):
            raise pickle.loads(self.error)
        if self.error is not None:
            raise self.error

    def take(self) -> Packed:
        packed = self.results.popleft()
        size_bytes = len(packed) if isinstance(packed, bytes) else len(values.new_token())
        if not self.is_done:
            self._client.soon(self.acknowledge, size_bytes + frames.PIECE_COST)
        return packed

    def on_sent(self, peer: Peer) -> None:
        self._actor = peer.actor
        for token, ref in self._parcels.items():
            peer.actor.deposit.remote(values.token_for(token, self.frame.id), [ref])

    def on_reply(self, frame: frames.Head | frames.Piece | frames.Failure) -> None:
        if isinstance(frame, frames.Failure):
            self._finish(frame.error)
            return
        if frame.data:
            self.results.append(self._claim(frame.data) if values.is_token(frame.data) else frame.data)
        if frame.more:
            self._wake()
        else:
            self._finish(None)

    def fail(self, error: Exception) -> None:
        self._finish(error)

    def _claim(self, token: bytes) -> Packed:
        """The replica copies the value, since on Ray its own object would die with it. It stays until that is done."""
        actor = self._actor
        value, receipt = actor.claim.options(num_returns=2).remote(token)

        async def settle() -> None:
            with contextlib.suppress(RayError):
                try:
                    await receipt
                finally:
                    actor.settle.remote(token)

        spawn(settle())
        return cast(Packed, value)

    def _enclose(self, packed: Packed) -> bytes:
        if isinstance(packed, bytes):
            return packed
        self._parcels[token := values.new_token()] = packed
        return token

    def _start(self, key: Key, inputs: Mapping[int | str, Call | ObjectRef[Any]]) -> None:
        if inputs:
            self._gathering = spawn(self._gather(key, inputs))
        elif not self.is_done:
            self._client.submit(key, self)

    async def _gather(self, key: Key, inputs: Mapping[int | str, Call | ObjectRef[Any]]) -> None:
        for place, source in inputs.items():
            if isinstance(source, Call):
                await source.wait_async()
                if not source.results:
                    return self._finish(source.error)
                packed = source.results[0]
            else:
                try:
                    packed = values.pack(await source)
                except Exception as error:
                    return self._finish(error)
            self.frame.inputs.append((place, self._enclose(packed)))
        self._start(key, {})

    def _cancel(self) -> None:
        if not self.is_done:
            if self._gathering is not None:
                self._gathering.cancel()
            self.withdraw()
            self._finish(RequestCancelledError(f"The request {self.frame.request_id.decode()} was cancelled."))

    def _finish(self, error: BaseException | bytes | None) -> None:
        self.error, self.is_done = error, True
        self.frame.arguments, self.frame.inputs, self._parcels = b"", [], {}
        if self._parent is not None:
            self._parent.calls.discard(self)
        self._wake()

    def _news(self) -> Future[None] | None:
        with self._lock:
            if self.results or self.is_done:
                return None
            self._waiters.append(Future())
            return self._waiters[-1]

    def _wake(self) -> None:
        with self._lock:
            waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            if waiter.set_running_or_notify_cancel():
                waiter.set_result(None)
