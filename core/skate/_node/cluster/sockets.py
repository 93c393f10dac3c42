"""A node's ZeroMQ sockets. All are encrypted with keys that derive from the token, and no other key gets in."""

from __future__ import annotations

import hashlib
import hmac
import selectors
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import zmq
from zmq.utils import z85

from skate._node.loop import Loop

Socket = zmq.Socket[bytes]
Data = bytes | memoryview

_FRAMES_A_TURN = 16
_LARGEST_FRAME = 2**31
_EVENTS, _READABLE, _MORE, NO_WAIT = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.SNDMORE), int(zmq.DONTWAIT)
_send: Any = zmq.backend.Socket.send  # without the wrapper's handling of options that are not used here


def _keys(token: str, role: bytes) -> tuple[bytes, bytes]:
    """Public, then secret."""
    secret = z85.encode(hmac.digest(token.encode(), b"skate-curve-" + role, hashlib.sha256))
    return zmq.curve_public(secret), secret


class Sockets:
    def __init__(self, loop: Loop, token: str) -> None:
        self._loop = loop
        self._context: zmq.Context[Socket] = zmq.Context()
        self._listener_keys, self._dialer_keys = _keys(token, b"listener"), _keys(token, b"dialer")
        self._readers: dict[Socket, Callable[[], object]] = {}
        self.touched: dict[Socket, None] = {}
        """Sockets that may have input. ZeroMQ's descriptor signals only changes, and a send can use the signal up."""

    def _open(self, kind: int) -> Socket:
        socket = self._context.socket(kind)
        socket.linger = socket.sndhwm = socket.rcvhwm = 0
        socket.maxmsgsize = _LARGEST_FRAME
        # A fresh connection gets through sooner than TCP's backing off would, once a break is over.
        socket.tcp_maxrt, socket.connect_timeout = 2000, 1000
        return socket

    def listen(self, host: str, port: int, read_one: Callable[[Socket], None]) -> tuple[Socket, int]:
        gate = self._context.socket(zmq.REP)
        gate.bind("inproc://zeromq.zap.01")
        self.watch(gate, partial(self._authenticate, gate))
        router = self._open(zmq.ROUTER)
        router.curve_server, router.curve_secretkey = True, self._listener_keys[1]
        router.zap_domain, router.router_handover = b"skate", True
        try:
            router.bind(f"tcp://{host}:{port or '*'}")
        except zmq.ZMQError as error:
            raise ValueError(
                f"Cannot listen on {host}:{port}: {error.strerror}. If a node is running there, end it with "
                "`skate stop`. Otherwise choose another port or address."
            ) from None
        self.watch(router, partial(read_one, router))
        return router, int(router.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def _authenticate(self, gate: Socket) -> None:
        version, request, _, _, _, mechanism, *credentials = gate.recv_multipart(NO_WAIT)
        is_ours = mechanism == b"CURVE" and hmac.compare_digest(credentials[0], z85.decode(self._dialer_keys[0]))
        gate.send_multipart([version, request, b"200" if is_ours else b"400", b"", b"", b""])

    def dialer(self, identity: bytes) -> Socket:
        dealer = self._open(zmq.DEALER)
        dealer.curve_publickey, dealer.curve_secretkey = self._dialer_keys
        dealer.curve_serverkey, dealer.routing_id = self._listener_keys[0], identity
        return dealer

    def watch(self, socket: Socket, read_one: Callable[[], object]) -> None:
        """`read_one` must not wait: it raises `zmq.Again` if nothing has come."""
        self._readers[socket] = read_one
        self._loop.selector.register(socket.fileno(), selectors.EVENT_READ, partial(self._on_signal, socket))
        self.touched[socket] = None

    def send(self, socket: Socket, identity: bytes | None, frame: bytes, parts: Sequence[Data] = ()) -> None:
        try:
            if identity is not None:
                _send(socket, identity, _MORE)
            last: Data = frame
            for part in parts:
                _send(socket, last, _MORE | NO_WAIT, len(last) < zmq.COPY_THRESHOLD)
                last = part
            _send(socket, last, NO_WAIT, len(last) < zmq.COPY_THRESHOLD)
        except zmq.Again:  # it has no connection, so the frame is as good as lost on the way
            pass
        self.touched[socket] = None

    def _on_signal(self, socket: Socket, events: int) -> None:
        """Asking ZeroMQ whether it has a frame costs as much as reading one, so that waits for the next turn."""
        if (read_one := self._readers.get(socket)) is not None:
            self.touched[socket] = None
            try:
                read_one()
            except zmq.Again:
                del self.touched[socket]

    def _read(self, socket: Socket) -> bool:
        for count in range(_FRAMES_A_TURN):
            if socket not in self._readers or not socket.get(_EVENTS) & _READABLE:  # type: ignore[operator]
                self.touched.pop(socket, None)
                return count > 0
            self._readers[socket]()
        self.touched[socket] = None
        return True

    def read_touched(self) -> bool:
        """Return whether there was anything."""
        return sum(map(self._read, list(self.touched))) > 0

    def close(self, socket: Socket) -> None:
        if self._readers.pop(socket, None) is not None:
            self._loop.selector.unregister(socket.fileno())
        self.touched.pop(socket, None)
        socket.close()
