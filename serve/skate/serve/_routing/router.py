"""Queues one process's requests for a deployment, and shares them among its replicas. Only its loop may touch it."""

from __future__ import annotations

import asyncio
import contextlib
from collections import OrderedDict, deque
from collections.abc import Callable, Mapping
from typing import Any

from skate.actor import ActorHandle
from skate.exceptions import ActorDiedError, RayError
from skate.serve import _batch_room
from skate.serve._loops import spawn
from skate.serve._records import Address, Key, Target
from skate.serve._routing import frames, links
from skate.serve._routing.frames import Failure, Head, Piece
from skate.serve.exceptions import BackPressureError, DeploymentUnavailableError, RayServeException

_PATIENCE_S = 0.05
_MODEL_PATIENCE_S = 1.0
"""How long a request waits for a replica that has its model, before another may load it."""
_RECONNECT_S = 1.0
_WAITING_INTERVAL_S = 0.5
_MOST_BATCH_ROOM = 1000
"""Bounds a sum that would otherwise grow for ever among deployments that call each other."""


class DeploymentGoneError(RayServeException):
    """There is no such deployment. The request never began."""


class Request:
    """The caller's end of an exchange."""

    __slots__ = ("consumed", "frame", "is_repeatable", "peer", "refusals", "retries", "router")

    def __init__(self, frame: frames.Opening) -> None:
        self.frame = frame
        self.router: Router | None = None
        self.peer: Peer | None = None
        self.refusals: tuple[Peer, ...] = ()
        self.retries = self.consumed = 0
        self.is_repeatable = True
        """False once part of it has been streamed, in either direction."""

    @property
    def is_stream(self) -> bool:
        """Whether its reply comes in pieces, and so may never end."""
        raise NotImplementedError

    def on_sent(self, peer: Peer) -> None:
        pass

    def on_credit(self, size_bytes: int) -> None:
        pass

    def on_reply(self, frame: Head | Piece | Failure) -> None:
        raise NotImplementedError

    def fail(self, error: Exception) -> None:
        raise NotImplementedError

    def send(self, data: bytes, more: bool) -> int:
        """Pass on more of the request, and return the credit that this takes."""
        if self.peer is not None:
            self.is_repeatable = False
            self.peer.link.send(Piece(self.frame.id, data, more))
        return len(data) + frames.PIECE_COST

    def acknowledge(self, size_bytes: int) -> None:
        """Let the replica replace what has been consumed."""
        self.consumed += size_bytes
        if self.consumed >= frames.WINDOW_BYTES // 2 and self.peer is not None:
            self.peer.link.send(frames.Credit(self.frame.id, self.consumed))
            self.consumed = 0

    def withdraw(self) -> None:
        """Give up, wherever the request is. It hears nothing more."""
        if self.router is not None:
            self.router.withdraw(self)


class Peer:
    """A replica, as one router knows it."""

    link: links.Link

    def __init__(self, router: Router, replica: str, actor: ActorHandle[Any]) -> None:
        self.replica, self.actor, self._router = replica, actor, router
        self.requests: dict[int, Request] = {}
        self.models: frozenset[str] = frozenset()
        self.last_id = self.capacity = self.batch_room = 0
        self.is_leaving = False

    @property
    def is_idle(self) -> bool:
        return not self.requests

    def on_frames(self, batch: list[frames.Upward]) -> None:
        requests = self.requests
        for frame in batch:
            if type(frame) is Head or type(frame) is Piece or type(frame) is Failure:
                if (request := requests.get(frame.id)) is not None:
                    request.is_repeatable = False
                    if type(frame) is Failure or not frame.more:  # type: ignore[union-attr]
                        del requests[frame.id]
                        request.peer = None
                    request.on_reply(frame)
            elif type(frame) is frames.Credit:
                if (request := requests.get(frame.id)) is not None:
                    request.on_credit(frame.size_bytes)
            elif type(frame) is frames.Returned:
                if (request := requests.pop(frame.id, None)) is not None:
                    request.refusals = (*request.refusals[-64:], self)
                    self._router.put_back(request)
            elif type(frame) is frames.Models:
                self.models = frozenset(frame.ids)
            elif type(frame) is frames.Batching:
                self.batch_room = frame.room
                self._router.resize()
            else:
                self._router.retire(self)
        self._router.on_room(self)


class Router:
    """`on_waiting` hears repeatedly of each leaving replica that has requests, and whether all those are streams."""

    def __init__(
        self, key: Key, node_id: str, default_queue_limit: int, on_waiting: Callable[[str, bool], None]
    ) -> None:
        self._on_waiting = on_waiting
        self.key, self._node_id, self._default_queue_limit = key, node_id, default_queue_limit
        self.target: Target | None = None
        """None until the controller has been heard from."""
        self.queue: OrderedDict[Request, None] = OrderedDict()
        self.was_used = False
        self._capacity = self._connecting = 0
        self._peers: dict[str, Peer] = {}
        self._open: deque[Peer] = deque()
        self._linked: set[Peer] = set()

    @property
    def ongoing(self) -> int:
        return sum(len(peer.requests) for peer in self._linked)

    def aim(self, target: Target, actors: Mapping[str, ActorHandle[Any]]) -> None:
        self.target, self._capacity = target, target.settings.capacity()
        for replica in self._peers.keys() - {address.replica for address in target.replicas}:
            self.retire(peer := self._peers.pop(replica))
            if peer.requests:
                spawn(self._recall(peer))
        for address in target.replicas:
            if address.replica not in self._peers:
                self._peers[address.replica] = peer = Peer(self, address.replica, actors[address.replica])
                self._connecting += 1
                spawn(self._keep_linked(peer, address))
        self.resize()
        self._dispatch()

    def resize(self) -> None:
        """A replica that calls this deployment needs room for enough requests to fill its batches, too."""
        if self.target is not None:
            for peer in self._peers.values():
                peer.capacity = self.target.settings.capacity(peer.batch_room)
            if rooms := [peer.batch_room for peer in self._peers.values() if peer.batch_room]:
                _batch_room.ask(self.key, max(*rooms, min(sum(rooms), _MOST_BATCH_ROOM)))

    def close(self) -> None:
        """Requests that replicas already have go on."""
        self.target, self._capacity = None, -1
        while self._peers:
            self.retire(self._peers.popitem()[1])
        self._dispatch()

    def submit(self, request: Request) -> None:
        request.router, self.was_used = self, True
        if not self.queue and not request.frame.model_id and (peer := self._least_loaded()) is not None:
            self._send(request, peer, 0 if len(self._open) > 1 else _PATIENCE_S)
            return
        if self.target is not None and (limit := self._queue_limit(self.target)) is not None:
            waiting = len(self.queue) + sum(max(0, len(peer.requests) - peer.capacity) for peer in self._open)
            room = sum(max(0, peer.capacity - len(peer.requests)) for peer in self._open)
            if waiting >= limit + room + self._connecting * self._capacity:
                request.fail(BackPressureError(f"{self._name} is overloaded: its queue of {limit:,} is full."))
                return
        self.queue[request] = None
        self._dispatch()

    def withdraw(self, request: Request) -> None:
        self.queue.pop(request, None)
        if (peer := request.peer) is not None:
            request.peer = None
            del peer.requests[request.frame.id]
            peer.link.send(frames.Cancel(request.frame.id))
            self.on_room(peer)

    def put_back(self, request: Request) -> None:
        request.peer = None
        self.queue[request] = None
        self.queue.move_to_end(request, last=False)

    def retire(self, peer: Peer) -> None:
        if peer.requests and not peer.is_leaving:
            spawn(self._report_waiting(peer))
        peer.is_leaving = True
        if peer in self._open:
            self._open.remove(peer)
        self._close_if_done(peer)

    def on_room(self, peer: Peer) -> None:
        if peer.is_leaving:
            self._close_if_done(peer)
        if self.queue:
            self._dispatch()

    @property
    def _name(self) -> str:
        return f"The deployment {self.key[1]!r} of the application {self.key[0]!r}"

    def _queue_limit(self, target: Target) -> int | None:
        limit = target.settings.max_queued_requests
        limit = self._default_queue_limit if limit is None else limit
        return None if limit < 0 else limit

    def _close_if_done(self, peer: Peer) -> None:
        if peer.is_idle and peer in self._linked:
            peer.link.close()

    def _dispatch(self) -> None:
        queue = self.queue
        while queue:
            request = next(iter(queue))
            if error := self._obstacle():
                del queue[request]
                request.fail(error)
            elif choice := self._choose(request):
                del queue[request]
                self._send(request, *choice)
            else:
                return

    def _obstacle(self) -> Exception | None:
        if self._capacity < 0:
            return DeploymentGoneError(f"{self._name} does not exist. serve.status() shows what does.")
        if self.target is not None and self.target.failure:
            return DeploymentUnavailableError(f"{self._name} has no replica that can start:\n{self.target.failure}")
        return None

    def _least_loaded(self) -> Peer | None:
        """Of those with room. Equals take turns."""
        best, least = None, 1 << 62
        for peer in self._open:
            if (load := len(peer.requests)) < peer.capacity:
                if (shared := peer.link.load[0]) > load:
                    load = shared
                if load < least:
                    best, least = peer, load
        self._open.rotate(-1)
        return best

    def _choose(self, request: Request) -> tuple[Peer, float] | None:
        """Other processes may have filled a replica. So a request tries each in turn, and then waits ever longer."""
        model_id, refusals, count = request.frame.model_id, request.refusals, len(self._open)
        if model_id and not refusals and (holders := self._holders(model_id)):
            return min(holders, key=_load), _MODEL_PATIENCE_S
        if not model_id and not refusals:
            peer = self._least_loaded()
        else:
            recent = refusals[len(refusals) - count + 1 :] if len(refusals) >= count else refusals
            roomy = (peer for peer in self._open if len(peer.requests) < peer.capacity)
            peer = min(roomy, key=lambda peer: (peer in recent, _load(peer), len(peer.models)), default=None)
        rounds = len(refusals) - count + 1
        return None if peer is None else (peer, 0 if rounds < 0 else _PATIENCE_S * 2 ** min(rounds, 8))

    def _holders(self, model_id: str) -> list[Peer]:
        """The replicas that have the model, or else those that are about to load it."""
        return [peer for peer in self._open if model_id in peer.models] or [
            peer for peer in self._open if any(other.frame.model_id == model_id for other in peer.requests.values())
        ]

    def _send(self, request: Request, peer: Peer, patience_s: float) -> None:
        frame, request.peer = request.frame, peer
        frame.id = peer.last_id = peer.last_id + 1
        frame.patience_s = patience_s
        peer.requests[frame.id] = request
        peer.link.send(frame)
        request.on_sent(peer)

    async def _recall(self, peer: Peer) -> None:
        """Send elsewhere what a leaving replica has not begun. It cannot hand that back while its loop is blocked."""
        with contextlib.suppress(RayError):  # it has died, which ends the link
            last_begun = await peer.link.recall()
            for id in [id for id in reversed(peer.requests) if id > last_begun]:
                self.put_back(peer.requests.pop(id))
            self.on_room(peer)

    async def _report_waiting(self, peer: Peer) -> None:
        while True:
            await asyncio.sleep(_WAITING_INTERVAL_S)
            if not peer.requests:
                return
            self._on_waiting(peer.replica, all(request.is_stream for request in peer.requests.values()))

    async def _keep_linked(self, peer: Peer, address: Address) -> None:
        folder = address.folder if address.node_id == self._node_id else None
        link = await links.connect(peer, peer.actor, folder)
        self._connecting -= 1
        while True:
            if link is not None:
                await self._use(peer, link)
            await asyncio.sleep(_RECONNECT_S)  # by then the controller has normally said that the replica is dead
            if peer.is_leaving:
                return
            link = await links.connect(peer, peer.actor, folder)

    async def _use(self, peer: Peer, link: links.Link) -> None:
        peer.link = link
        self._linked.add(peer)
        if not peer.is_leaving:
            self._open.append(peer)
        self.on_room(peer)
        last_begun = await link.run()
        self._linked.remove(peer)
        if peer in self._open:
            self._open.remove(peer)
        retries = self.target.settings.max_request_retries if self.target else 0
        while peer.requests:
            id, request = peer.requests.popitem()
            request.peer = None
            request.retries += id <= last_begun
            if id > last_begun or (request.is_repeatable and request.retries <= retries):
                self.put_back(request)
            else:
                request.fail(ActorDiedError(f"{self._name} lost the replica that was handling this request."))
        self._dispatch()


def _load(peer: Peer) -> int:
    return max(len(peer.requests), peer.link.load[0])
