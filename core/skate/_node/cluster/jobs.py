"""Which jobs a node takes part in. A job's own node is its driver's, and tells the others when it ends."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from skate._node.clients import Job
from skate._node.cluster.peers import Peer, Peers
from skate._wire import peers as p
from skate._wire.launch import JobConfig


class Site(Protocol):
    """The node, as far as jobs need it."""

    def open_job(self, id: str, config: JobConfig, prints_to: str) -> Job:
        """Make a job whose driver, if it has one, is elsewhere."""

    def close_job(self, job: Job, then: Callable[[], object]) -> None:
        """End its workers, and call `then` once all that they wrote has been passed on."""

    def set_log_levels(self, job: Job, levels: dict[str, int]) -> None: ...


@dataclass
class Part:
    job: Job
    told: dict[Peer, frozenset[str]] = field(default_factory=dict)
    """The job's preloads, as each peer last heard them."""
    attendees: set[Peer] = field(default_factory=set)


class Jobs:
    def __init__(self, peers: Peers, site: Site, nobody: Job, on_end: Callable[[Job], None]) -> None:
        self._peers, self._site, self._on_end = peers, site, on_end
        self._over = Job("", nobody.config, nobody.warn)
        self._over.is_over = True
        self.parts: dict[str, Part] = {}

    def add(self, job: Job) -> None:
        self.parts[job.id] = Part(job)

    def get(self, id: str) -> Job:
        return part.job if (part := self.parts.get(id)) is not None else self._over

    def origin(self, id: str) -> Peer:
        return self._peers.owner(bytes.fromhex(id))

    def introduce(self, peer: Peer, job: Job) -> None:
        """This comes before any other message that names the job."""
        if (part := self.parts.get(job.id)) is None or part.told.get(peer) == job.preloads:
            return
        if peer is not self._peers.me and not job.is_over:
            part.told[peer] = job.preloads
            peer.put(p.JobSeen(job.id, job.config, job.log_levels, job.preloads))

    def on_seen(self, peer: Peer, seen: p.JobSeen) -> None:
        origin = self.origin(seen.job)
        if seen.job not in self.parts and origin.is_alive and origin is not self._peers.me:
            job = self._site.open_job(seen.job, seen.config, seen.job)
            job.log_levels = seen.log_levels
            self.add(job)
            origin.put(p.Attending(job.id))
        if (part := self.parts.get(seen.job)) is not None:
            part.job.preloads |= seen.preloads

    def on_attending(self, peer: Peer, attending: p.Attending) -> None:
        if (job := self.get(attending.job)).is_over:
            peer.put(p.JobEnded(attending.job))
        else:
            peer.put(p.JobLevels(job.id, job.log_levels))
        if (part := self.parts.get(attending.job)) is not None:
            part.attendees.add(peer)

    def set_log_levels(self, id: str, levels: dict[str, int]) -> None:
        if (part := self.parts.get(id)) is not None:
            self._site.set_log_levels(part.job, levels)
            for peer in part.attendees:
                peer.put(p.JobLevels(id, levels))

    def end(self, id: str) -> None:
        if (job := self.get(id)).is_over:
            return
        job.is_over = True
        self._on_end(job)
        part = self.parts[id]
        for peer in part.attendees:
            peer.put(p.JobEnded(id))
        self._close_if_clear(part)

    def on_cleared(self, peer: Peer, id: str) -> None:
        if (part := self.parts.get(id)) is not None:
            part.attendees.discard(peer)
            self._close_if_clear(part)

    def _close_if_clear(self, part: Part) -> None:
        job = part.job
        if job.is_over and not part.attendees:
            del self.parts[job.id]
            self._site.close_job(job, lambda: self.origin(job.id).put(p.JobCleared(job.id)))

    def on_death(self, dead: Peer) -> None:
        for id, part in list(self.parts.items()):
            part.told.pop(dead, None)
            self.on_cleared(dead, id)
            if not self.origin(id).is_alive:
                self.end(id)
