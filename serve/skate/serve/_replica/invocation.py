"""Requests from handles."""

from __future__ import annotations

import asyncio
import contextlib
import pickle
from typing import Any

from skate import ObjectRef, cloudpickle
from skate.exceptions import RayError, RayTaskError
from skate.serve._loops import spawn
from skate.serve._replica.exchange import Exchange, describe
from skate.serve._replica.servable import is_generator
from skate.serve._routing import frames, values
from skate.serve._routing.frames import Piece
from skate.serve.context import get_replica_context

_HALF_LIFE_S = 30.0
"""A parcel is waited for twice this long. One timer would run out unnoticed while a handler blocks the loop."""


class Parcels:
    """Refs on their way between this replica and a handle, by token. One that nobody comes for is dropped."""

    def __init__(self) -> None:
        self._slots: dict[bytes, asyncio.Future[ObjectRef[Any]]] = {}
        self.claimed: set[bytes] = set()
        """The results that are being copied for their callers."""

    def __bool__(self) -> bool:
        return bool(self._slots)

    def put(self, token: bytes, ref: ObjectRef[Any]) -> None:
        if not (slot := self._slot(token)).done():
            slot.set_result(ref)
        loop = asyncio.get_running_loop()
        loop.call_later(_HALF_LIFE_S, loop.call_later, _HALF_LIFE_S, self.drop, token)

    async def take(self, token: bytes) -> ObjectRef[Any]:
        try:
            await asyncio.wait([slot := self._slot(token)], timeout=_HALF_LIFE_S)
            return await asyncio.wait_for(slot, _HALF_LIFE_S)
        finally:
            self.drop(token)

    async def claim(self, token: bytes) -> ObjectRef[Any]:
        ref = await self.take(token)
        self.claimed.add(token)
        return ref

    def drop(self, token: bytes) -> None:
        self._slots.pop(token, None)
        self.claimed.discard(token)

    async def refuse(self, token: bytes) -> None:
        """It may be yet to arrive."""
        with contextlib.suppress(asyncio.TimeoutError):
            await self.take(token)

    def _slot(self, token: bytes) -> asyncio.Future[ObjectRef[Any]]:
        return self._slots.setdefault(token, asyncio.get_running_loop().create_future())


class InvocationExchange(Exchange):
    opening: frames.Invocation

    @property
    def is_stream(self) -> bool:
        return self.opening.is_stream

    async def serve(self) -> None:
        servable, opening = self.servable, self.opening
        args, kwargs = await self._unpack(opening.arguments)
        for place, data in opening.inputs:
            (args if isinstance(place, int) else kwargs)[place] = await self._unpack(data)
        result = await servable.call(servable.method(opening.method), args, kwargs)
        if is_generator(result) != opening.is_stream:
            problem = "is not a generator. Leave out" if opening.is_stream else "is a generator. Use"
            raise TypeError(f"The method {opening.method!r} {problem} .options(stream=True).")
        if opening.is_stream:
            async with contextlib.aclosing(servable.iterate(result)) as items:
                async for item in items:
                    await self.stream(Piece(self.id, self._pack(item), True))
        self.answer(Piece(self.id, b"" if opening.is_stream else self._pack(result), False))

    def report(self, error: BaseException) -> None:
        name = f"{get_replica_context().deployment}.{self.opening.method}"
        text = f"{name} failed:\n{describe(error)}"
        cause = error.cause if isinstance(error, RayTaskError) else error
        try:
            pickle.loads(pickled := cloudpickle.dumps(RayTaskError(name, text, cause)))
        except Exception:
            pickled = pickle.dumps(RayTaskError(name, text, RayError(repr(cause))))
        self.answer(frames.Failure(self.id, pickled))

    def send_back(self) -> None:
        super().send_back()
        for token in filter(values.is_token, [self.opening.arguments, *(data for _, data in self.opening.inputs)]):
            spawn(self.session.intake.parcels.refuse(values.token_for(token, self.id)))

    async def _unpack(self, data: bytes) -> Any:
        if values.is_token(data):
            return await values.unpack_async(await self.session.intake.parcels.take(values.token_for(data, self.id)))
        return values.unpack(data)

    def _pack(self, value: object) -> bytes:
        if isinstance(packed := values.pack(value, is_streamed=self.opening.is_stream), bytes):
            return packed
        self.session.intake.parcels.put(token := values.new_token(), packed)
        return token
