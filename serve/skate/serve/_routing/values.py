"""The arguments and results of handles' calls.

Most travel as pickles inside frames. One that holds a ref or an actor handle must pass through the core, which keeps
count of those, and so must one that only the core can pickle. A large one is copied less often that way. It is put in
the object store, its frame carries a token, and an actor call hands over the ref.
"""

from __future__ import annotations

import io
import pickle
import uuid
from typing import Any

import skate
from skate import cloudpickle
from skate.actor import ActorHandle

Packed = bytes | skate.ObjectRef[Any]

_TOKEN_START = b"@"
_INLINE_BYTES = 2**20


class _SmallFile(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _INLINE_BYTES:
            raise pickle.PicklingError
        return super().write(data)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, skate.ObjectRef | ActorHandle):
            raise pickle.PicklingError
        return super().reducer_override(value)


def pack(value: object, *, is_streamed: bool = False) -> Packed:
    """An item of a stream stays in its frame however large it is, so that the stream's window counts its size."""
    file = io.BytesIO() if is_streamed else _SmallFile()
    try:
        _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
    except Exception:
        pass  # if the core cannot pickle it either, its error says which part is to blame
    else:
        return file.getvalue()
    return skate.put([value])


def unpack(packed: Packed) -> Any:
    return pickle.loads(packed) if isinstance(packed, bytes) else skate.get(packed)[0]


async def unpack_async(packed: Packed) -> Any:
    return pickle.loads(packed) if isinstance(packed, bytes) else (await packed)[0]


def new_token() -> bytes:
    return _TOKEN_START + uuid.uuid4().bytes


def token_for(token: bytes, exchange: int) -> bytes:
    """A request may come to one replica twice, and hands over its arguments each time."""
    return b"%b/%d" % (token, exchange)


def is_token(data: bytes) -> bool:
    return data.startswith(_TOKEN_START)
