"""The replica's end of one request, whatever its kind."""

from __future__ import annotations

import asyncio
import time
import traceback
from collections import deque
from typing import TYPE_CHECKING

from skate.serve import _grace
from skate.serve._loops import logger
from skate.serve._routing import frames
from skate.serve._routing.frames import PIECE_COST, WINDOW_BYTES, Piece
from skate.serve._routing.wire import BEGUN, RECALLED
from skate.serve.context import RequestContext, this_request

if TYPE_CHECKING:
    from skate.serve._replica.intake import Session

_BRISK_S = 0.001
"""Replies to requests that took less than this share a write. After a slower one, the next may block the loop too."""


class Exchange:
    # Most requests touch none of these.
    task: asyncio.Task[None] | None = None
    is_cancelled = is_answered = has_failed = False
    is_deserted = False
    """Whether its client has gone."""
    _context: RequestContext | None = None
    _allowance = WINDOW_BYTES
    _consumed = WINDOW_BYTES
    """The first wait for a piece grants the router a whole window."""
    _inbox: deque[Piece] | None = None
    _changed: asyncio.Event | None = None

    def __init__(self, session: Session, opening: frames.Opening) -> None:
        self.session, self.opening, self.id = session, opening, opening.id
        self.servable = session.intake.servable
        self.arrived_at = time.monotonic()

    @property
    def is_stream(self) -> bool:
        """Whether its reply comes in pieces, and so may never end."""
        raise NotImplementedError

    def outlasts(self, draining_s: float, hurried_s: float) -> bool:
        """Whether a replica that has been draining and in the way for these times should still wait for it."""
        if self.is_cancelled:
            return draining_s < _grace.SHORT_S
        if self.is_answered:
            return draining_s < _grace.LONG_S
        return not self.is_stream or hurried_s < _grace.LONG_S

    async def serve(self) -> None:
        raise NotImplementedError

    def report(self, error: BaseException) -> None:
        """Tell the caller, and the log if the caller cannot be told why."""
        logger.error("The request failed:\n%s", describe(error))
        if not self.is_answered:
            self.answer(frames.Failure(self.id, b""))

    async def run(self) -> None:
        try:
            if not self.is_cancelled:
                marker = self.session.marker
                marker[BEGUN] = self.id  # first: the router sets the other and then reads this, so one of us yields
                if marker[RECALLED]:
                    self.is_cancelled = True
                    return self.send_back()
                self._context = RequestContext(self.opening.request_id, self.opening.model_id)
                this_request.set(self._context)
                await self.serve()
        except BaseException as error:  # even SystemExit is one request's failure
            if not self.is_cancelled:
                self.has_failed = True
                self.report(error)
        finally:
            self.session.intake.release(self)

    def send_back(self) -> None:
        """It has not begun, and never will here."""
        self.session.send(frames.Returned(self.id))

    def cancel(self) -> None:
        """Nobody is listening any more. What goes on after a complete reply, such as a background task, is left."""
        if self.is_answered or self.is_cancelled:
            return
        self.is_cancelled = self.is_deserted = True
        self._wake()
        if self._context is not None and self.task is not None:
            self.task.cancel()
            for call in list(self._context.calls):
                call.cancel()

    def on_piece(self, piece: Piece) -> None:
        if self._inbox is None:
            self._inbox = deque()
        self._inbox.append(piece)
        self._wake()

    def on_credit(self, size_bytes: int) -> None:
        self._allowance += size_bytes
        self._wake()

    def answer(self, frame: frames.Frame) -> None:
        """Send the last frame."""
        self.is_answered = True
        self.session.send(frame)
        if time.monotonic() - self.arrived_at > _BRISK_S:
            self.session.flush()
        if self._changed is not None:
            self._wake()

    async def stream(self, frame: frames.Head | Piece) -> None:
        """Send a frame that is not the last. It leaves at once, since making the next may block the loop."""
        self._allowance -= len(frame.data) + PIECE_COST
        self.session.send(frame)
        self.session.flush()
        await asyncio.sleep(0)  # or a producer that never waits would never hear that it has been cancelled
        while self._allowance <= 0 and not self.is_deserted:
            await self.change()

    async def next_piece(self) -> Piece | None:
        """The next part of the request, or None once the exchange is over."""
        while not self._inbox:
            if self.is_answered or self.is_deserted:
                return None
            if self._consumed >= WINDOW_BYTES // 2:
                self.session.send(frames.Credit(self.id, self._consumed))
                self._consumed = 0
            await self.change()
        piece = self._inbox.popleft()
        self._consumed += len(piece.data) + PIECE_COST
        return piece

    async def change(self) -> None:
        self._changed = self._changed or asyncio.Event()
        await self._changed.wait()

    def _wake(self) -> None:
        changed, self._changed = self._changed, None
        if changed is not None:
            changed.set()


def describe(error: BaseException) -> str:
    """The traceback, from where the user's code begins."""
    frame = error.__traceback__
    while frame is not None and frame.tb_frame.f_globals.get("__name__", "").startswith(_PLUMBING):
        frame = frame.tb_next
    return "".join(traceback.format_exception(type(error), error, frame)).rstrip()


_PLUMBING = ("skate.serve.", "concurrent.futures.")
