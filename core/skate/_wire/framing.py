"""Frames on a byte stream: a 4-byte length, then a list of messages in MessagePack."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar

import msgspec

from skate._wire.limits import FRAME_BYTES

M = TypeVar("M")

READ_BYTES = 120 * 1024
"""Just under the size at which malloc would map and unmap a buffer for each read."""

_HEADER = struct.Struct("!I")


def _plain(value: object) -> str:
    """Names may be of a subclass of str, such as NumPy's."""
    return str.__str__(value)


encode = msgspec.msgpack.Encoder(enc_hook=_plain).encode


class FrameError(ValueError):
    """A frame is malformed or too large."""


def frame(messages: Sequence[object]) -> bytes:
    body = encode(messages)
    if len(body) > FRAME_BYTES:
        raise FrameError(
            f"A message of {len(body):,} bytes is over the limit of {FRAME_BYTES:,}. "
            "Split the call into several, each with fewer refs or return values."
        )
    return _HEADER.pack(len(body)) + body


def frames(messages: Sequence[object]) -> bytes:
    """Encode any number of messages, in as many frames as they need."""
    try:
        return frame(messages)
    except FrameError:
        if len(messages) == 1:
            raise
        half = len(messages) // 2
        return frames(messages[:half]) + frames(messages[half:])


class Decoder(Generic[M]):
    """Turns chunks of a stream into checked messages of the union `kinds`."""

    def __init__(self, kinds: Any) -> None:
        self._decode = _decoder_for(kinds).decode
        self._partial = bytearray()

    def feed(self, chunk: bytes) -> list[M]:
        data = self._partial
        data += chunk
        messages: list[M] = []
        start, end = 0, len(data)
        while end - start >= 4:
            (size,) = _HEADER.unpack_from(data, start)
            if size > FRAME_BYTES:
                raise FrameError(f"A frame claims {size:,} bytes, over the limit of {FRAME_BYTES:,}.")
            stop = start + 4 + size
            if stop > end:
                break
            try:
                messages += self._decode(data[start + 4 : stop])
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                raise FrameError(f"Malformed frame: {error}") from error
            start = stop
        del data[:start]
        return messages

    def batches(self, descriptor: int) -> Iterator[list[M]]:
        """Read a blocking descriptor to its end."""
        while chunk := os.read(descriptor, READ_BYTES):
            yield self.feed(chunk)


_decoders: dict[Any, msgspec.msgpack.Decoder[Any]] = {}


def _decoder_for(kinds: Any) -> msgspec.msgpack.Decoder[Any]:
    if kinds not in _decoders:
        _decoders[kinds] = msgspec.msgpack.Decoder(list[kinds])
    return _decoders[kinds]
