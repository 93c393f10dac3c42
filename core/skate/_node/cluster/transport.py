"""Carries packets and chunks between nodes, by whichever path there is, and notices silence.

Two nodes use whichever's connections exist: one for packets and one for bulk data, both to the same port. A pair that
cannot connect, such as two drivers' own nodes, goes through the head, which everyone has dialled.
"""

from __future__ import annotations

import struct
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import msgspec
import zmq

from skate._cluster.records import VERSIONS, mismatch
from skate._cluster.tokens import wrong_token
from skate._node.cluster.channels import Channel, Kind
from skate._node.cluster.peers import Peer, Peers
from skate._node.cluster.sockets import NO_WAIT, Socket, Sockets
from skate._processes import keep_freed_memory
from skate._wire.framing import encode
from skate._wire.ids import NODE_BYTES
from skate._wire.peers import Member, Packet
from skate.exceptions import AuthenticationError

BEAT_S = 0.5
SILENCE_S = 8.0
_HAULING_S = 0.01
_PART_BYTES = 2**20
"""ZeroMQ encrypts a chunk part by part. Larger parts fall out of a core's cache, and smaller ones wake more threads."""
_BUFFER_BYTES = 64 * 2**20
_REFUSALS_BELIEVED = 3

HEADER = struct.Struct(f"!B{NODE_BYTES}s{NODE_BYTES}sQQ")
"""Kind, sender, receiver, and two numbers. Every version must keep this, and how a join names its versions."""

_PACKETS, _BULK = b"p", b"b"
_decode = msgspec.msgpack.Decoder(Packet).decode


class Listener(Protocol):
    def on_packet(self, peer: Peer, packet: Packet) -> None: ...

    def on_chunk(self, transfer: int, start: int, parts: Sequence[memoryview]) -> None: ...

    def on_join(self, member: Member) -> None: ...

    def on_silence(self, node: bytes) -> None: ...

    def on_turned_away(self, why: str) -> None: ...


class Transport:
    def __init__(self, sockets: Sockets, listener: Listener) -> None:
        self.sockets, self._listener = sockets, listener
        self.peers: Peers
        self._router: Socket | None = None
        self._dealers: dict[bytes, Socket] = {}
        self._callers: set[bytes] = set()
        """The connections that others have made. Both are keyed by their use and node."""
        self._channels: dict[bytes, Channel] = {}
        self._silent_s: dict[bytes, float] = {}
        self._ticked_at = self._beat_at = time.monotonic()
        self._chunk_at = 0.0
        keep_freed_memory(4 * _PART_BYTES, _BUFFER_BYTES)  # ZeroMQ allocates afresh for every part

    def listen(self, host: str, port: int) -> int:
        self._router, port = self.sockets.listen(host, port, self._on_called)
        return port

    # Joining

    def join(self, host: str, port: int, patience_s: float, is_wanted: Callable[[], bool]) -> None:
        """Block until the head answers."""
        peers, address, refusals = self.peers, f"{host}:{port}", 0
        greeting = HEADER.pack(Kind.JOIN, peers.id, b"", 0, 0) + encode((VERSIONS, encode(peers.members[peers.id])))
        deadline = time.monotonic() + patience_s
        while time.monotonic() < deadline and is_wanted():
            dealer = self.sockets.dialer(_PACKETS + peers.id)
            monitor = dealer.get_monitor_socket()
            dealer.connect(f"tcp://{address}")
            dealer.send(greeting)
            was_refused = _await_answer(dealer, monitor, min(deadline, time.monotonic() + 3))
            dealer.disable_monitor()
            monitor.close(0)
            if dealer.poll(0):
                self._on_answer(dealer, address)
                return
            dealer.close()
            if (refusals := refusals + 1 if was_refused else 0) == _REFUSALS_BELIEVED:
                raise AuthenticationError(wrong_token(address))
        raise ConnectionError(
            f"No Skate head answered at {address} within {patience_s:g} s. Check that `skate start --head` is running "
            "there, and that no firewall is in the way."
        )

    def _on_answer(self, dealer: Socket, address: str) -> None:
        frame = dealer.recv()
        kind, head, *_ = HEADER.unpack_from(frame)
        if kind == Kind.REFUSAL:
            raise ConnectionError(frame[HEADER.size :].decode())
        self.peers.members[head] = Member(head, "", None, "", {}, [], 0)  # until its first packet says more
        self.peers.head, self._silent_s[head] = self.peers.get(head), 0.0
        self._adopt(_PACKETS + head, dealer)
        self._dial(_BULK, head, address)
        self._ticked_at = time.monotonic()
        self._on_frame(head, frame, ())

    def _on_join(self, identity: bytes, node: bytes, body: bytes) -> None:
        peers = self.peers
        versions, member = msgspec.msgpack.decode(body, type=tuple[str, bytes])
        if peers.head is not peers.me:
            head = peers.members[peers.head.id]
            self._refuse(identity, f"That node is not the cluster's head. Give the address {head.host}:{head.port}.")
        elif versions != VERSIONS:
            self._refuse(identity, mismatch("This machine", versions, VERSIONS))
        else:
            self._callers.add(identity)
            self._silent_s[node] = 0.0
            if node not in peers.members:
                self._listener.on_join(msgspec.msgpack.decode(member, type=Member))
            self._channel(node).beat()

    def _refuse(self, identity: bytes, why: str) -> None:
        assert self._router is not None
        header = HEADER.pack(Kind.REFUSAL, self.peers.id, identity[1:], 0, 0)
        self.sockets.send(self._router, identity, header + why.encode())

    # Sending

    def flush(self, now: float) -> None:
        peers = self.peers
        for peer in list(peers.unsent):
            if peer is not peers.me:
                self._channel(peer.id).send(encode(peer.take_packet()), now)

    def send_chunk(self, node: bytes, transfer: int, start: int, data: memoryview) -> None:
        self._chunk_at = time.monotonic()
        header = HEADER.pack(Kind.CHUNK, self.peers.id, node, transfer, start)
        parts = [data[at : at + _PART_BYTES] for at in range(0, len(data) or 1, _PART_BYTES)]
        self._route(node, header, parts, self._channel(node).is_relayed)

    def is_hauling(self, now: float) -> bool:
        """Whether chunks are coming or going, so that encrypting them needs the cores."""
        return now - self._chunk_at < _HAULING_S

    def _channel(self, node: bytes) -> Channel:
        return self._channels.get(node) or self._channels.setdefault(node, Channel(partial(self._emit, node)))

    def _emit(self, node: bytes, kind: Kind, number: int, ack: int, body: bytes, is_relayed: bool) -> None:
        self._route(node, HEADER.pack(kind, self.peers.id, node, number, ack) + body, (), is_relayed)

    def _route(self, node: bytes, frame: bytes, parts: Sequence[memoryview], is_relayed: bool = False) -> None:
        peers, key = self.peers, (_BULK if parts else _PACKETS) + node
        if is_relayed and peers.head is not peers.me:
            self._route(peers.head.id, frame, parts)
        elif key in self._callers and self._router is not None:
            self.sockets.send(self._router, key, frame, parts)
        elif key in self._dealers:
            self.sockets.send(self._dealers[key], None, frame, parts)
        elif peers.head is not peers.me and (member := peers.members.get(node)) is not None:
            if member.port is not None:
                for each in (_PACKETS, _BULK):
                    if each + node not in self._dealers:
                        self._dial(each, node, f"{member.host}:{member.port}")
            self._route(node, frame, parts, is_relayed=member.port is None)

    def _dial(self, use: bytes, node: bytes, address: str) -> None:
        dealer = self.sockets.dialer(use + self.peers.id)
        dealer.connect(f"tcp://{address}")
        self._adopt(use + node, dealer)
        self.sockets.send(dealer, None, HEADER.pack(Kind.ACK, self.peers.id, node, 0, 0))

    def _adopt(self, key: bytes, dealer: Socket) -> None:
        self._dealers[key] = dealer
        self.sockets.watch(dealer, lambda: self._on_frame(key[1:], *_receive(dealer)))

    # Receiving

    def _on_called(self, router: Socket) -> None:
        identity, (frame, parts) = router.recv(NO_WAIT), _receive(router)
        peers, node = self.peers, identity[1:]
        if frame[0] == Kind.JOIN:
            self._on_join(identity, node, frame[HEADER.size :])
        elif node in peers.members:
            self._callers.add(identity)
            self._on_frame(node, frame, parts)
        elif peers.head is peers.me:
            self._refuse(identity, "The head does not know this node: it was declared dead, or the head has restarted.")

    def _on_frame(self, neighbour: bytes, frame: bytes, parts: Sequence[memoryview]) -> None:
        peers = self.peers
        kind, sender, receiver, number, ack = HEADER.unpack_from(frame)
        if neighbour in self._silent_s:
            self._silent_s[neighbour] = 0.0
        if receiver != peers.id:
            if peers.head is peers.me:
                self._route(receiver, frame, parts)
        elif kind == Kind.REFUSAL:
            if neighbour == peers.head.id:
                self._listener.on_turned_away(frame[HEADER.size :].decode())
        elif parts:
            self._chunk_at = time.monotonic()
            self._listener.on_chunk(number, ack, parts)
        elif (peer := peers.get(sender)).is_alive:
            body, was_relayed = frame[HEADER.size :], sender != neighbour
            for packet in self._channel(sender).receive(kind, number, ack, body, was_relayed, time.monotonic()):
                self._listener.on_packet(peer, _decode(packet))

    # Time

    def tick(self, now: float) -> None:
        # Time for which this node itself did not run is not held against the others.
        elapsed, self._ticked_at = min(now - self._ticked_at, 2 * BEAT_S), now
        for channel in self._channels.values():
            channel.tick(now)
        if is_beat_due := now - self._beat_at >= BEAT_S:
            self._beat_at = now
        for node in list(self._silent_s):
            self._silent_s[node] += elapsed
            if self._silent_s[node] > SILENCE_S:
                del self._silent_s[node]
                self._listener.on_silence(node)
            elif is_beat_due:
                self._channel(node).beat()

    def acknowledge_all(self) -> None:
        for channel in self._channels.values():
            channel.acknowledge()

    def has_delivered_all(self) -> bool:
        return not any(channel.unacknowledged for channel in self._channels.values())

    def forget(self, node: bytes) -> None:
        if (channel := self._channels.pop(node, None)) is not None:
            channel.acknowledge()
        self._silent_s.pop(node, None)
        for key in (_PACKETS + node, _BULK + node):
            self._callers.discard(key)
            if (dealer := self._dealers.pop(key, None)) is not None:
                self.sockets.close(dealer)


def _receive(socket: Socket) -> tuple[bytes, list[memoryview]]:
    """A chunk's bytes follow its header as parts of their own, so that neither end has to copy them."""
    frame, parts = socket.recv(NO_WAIT), []
    has_more = frame[0] == Kind.CHUNK
    while has_more:
        part = socket.recv(copy=False)
        parts.append(part.buffer)
        has_more = part.more
    return frame, parts


def _await_answer(dealer: Socket, monitor: Socket, deadline: float) -> bool:
    """Return whether what listens there ended the handshake."""
    refusals = (
        zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_AUTH
    )
    while (remaining := deadline - time.monotonic()) > 0:
        if dealer in zmq.select([dealer, monitor], [], [], remaining)[0]:
            break
        # An event begins with its kind. pyzmq's reader of them would import asyncio, a quarter of a node's imports.
        if monitor.poll(0) and int.from_bytes(monitor.recv_multipart()[0][:2], sys.byteorder) & refusals:
            return True
    return False
