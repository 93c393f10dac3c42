"""WebSockets, as ASGI presents them."""

from __future__ import annotations

import asyncio
import math
import time

import msgspec
from starlette.websockets import WebSocket, WebSocketDisconnect

from skate.serve import _grace
from skate.serve._replica.exchange import Exchange
from skate.serve._replica.web import Message
from skate.serve._routing import frames
from skate.serve._routing.frames import Piece

_GOODBYE_S = 5.0
"""How long a handler keeps its place after its client has left. One that only sends may never notice that."""
_ABNORMAL_CLOSURE, _SERVICE_RESTART = 1006, 1012


class _ClientGoneError(ConnectionResetError):
    pass


class SocketExchange(Exchange):
    """After the handshake a handler is never cancelled. It reads all that its client sent, and then the disconnect."""

    opening: frames.Socket
    _has_sent = _is_dismissed = _has_heard = False
    _left_at = math.inf

    async def serve(self) -> None:
        servable, scope = self.servable, msgspec.msgpack.decode(self.opening.scope)
        scope["headers"] = list(map(tuple, scope["headers"]))
        scope["state"] = servable.app_state.copy()
        try:
            if servable.app is not None:
                await servable.app(scope, self.receive, self.send)
            else:
                await servable.call(servable.method("__call__"), (WebSocket(scope, self.receive, self.send),), {})
        except (WebSocketDisconnect, _ClientGoneError):
            if not self._has_heard:
                raise
        self.answer(Piece(self.id, b"", False))

    async def receive(self) -> Message:
        message: Message = {"type": "websocket.disconnect", "code": _ABNORMAL_CLOSURE}
        if (piece := await self.next_piece()) is not None:
            message = msgspec.msgpack.decode(piece.data)
        self._has_heard |= message["type"] == "websocket.disconnect"
        return message

    async def send(self, message: Message) -> None:
        if self.is_deserted or self._is_dismissed:
            await asyncio.sleep(0)  # or a handler that ignores the error would block the loop
            self._has_heard = True
            if message["type"] != "websocket.close":
                raise _ClientGoneError("The client has gone.")
        else:
            self._has_sent = True
            await self.stream(Piece(self.id, msgspec.msgpack.encode(message), True))

    def cancel(self) -> None:
        if not self._has_sent:
            super().cancel()
        elif not self.is_deserted:
            self.is_deserted, self._left_at = True, time.monotonic()
            self._wake()
            asyncio.get_running_loop().call_later(_GOODBYE_S, self.session.intake.set_aside, self)

    def outlasts(self, draining_s: float, hurried_s: float) -> bool:
        """One that is in the way for too long is closed, with the code that tells its client to connect again."""
        if self.is_cancelled:
            return super().outlasts(draining_s, hurried_s)
        if not (self.is_deserted or self._is_dismissed):
            if hurried_s >= _grace.SHORT_S:
                self._is_dismissed, self._left_at = True, time.monotonic()
                closing = {"type": "websocket.close", "code": _SERVICE_RESTART}
                self.session.send(Piece(self.id, msgspec.msgpack.encode(closing), True))
            return True
        has_work = self._has_heard or len(self._inbox or ()) > 1  # the last piece is the disconnect
        return min(draining_s, time.monotonic() - self._left_at) < (_grace.LONG_S if has_work else _grace.SHORT_S)
