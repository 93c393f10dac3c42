"""What only the first node does. It hears from the others, and from itself, as from any peer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from skate._head.adoption import Adoption
from skate._head.groups import GroupTable
from skate._head.members import Members
from skate._head.scheduler import GlobalScheduler
from skate._head.tables import KeyValues, Names
from skate._node.clients import Job
from skate._node.cluster.core import ClusterCore
from skate._node.cluster.peers import Peer
from skate._wire import messages as m
from skate._wire import peers as p
from skate._wire.ids import node_of

Answer = Callable[[Any], None]
Handle = tuple[bytes, bytes]
"""An actor's id and interface."""


class Head:
    def __init__(self, core: ClusterCore, derive_job: Callable[[Job], Job]) -> None:
        self._core, self._derive_job = core, derive_job
        self.scheduler = GlobalScheduler()
        self.members = Members(core.peers, self.scheduler)
        self._groups = GroupTable(core.peers, self.scheduler, core.objects, core.nobody.job)
        self._key_values = KeyValues()
        self._names: Names[Handle] = Names()
        self._name_of: dict[bytes, tuple[str, str]] = {}
        self.slow_answers: dict[type, Callable[[Peer, Any, Answer], None]] = {p.Adopt: self._adopt}
        core.on_departure.append(self._on_departure)
        core.peer_handlers |= {
            p.Petition: self._on_petition,
            p.Noted: self.members.on_noted,
            p.Leaving: lambda peer, leaving: self.members.remove(peer.id, "was stopped"),
            p.Load: lambda peer, load: self.scheduler.on_load(peer.id, load),
            p.ReleaseName: lambda peer, release: self._release(release.actor),
            p.Reserved: self._groups.on_reserved,
            p.WatchGroup: self._groups.watch,
        }
        self.members.join(core.peers.members[core.peers.id])

    def tick(self) -> None:
        self.scheduler.tick(self._core.now)
        self._groups.tick(self._core.now)

    def _on_petition(self, peer: Peer, petition: p.Petition) -> None:
        if (begin := self.slow_answers.get(type(petition.question))) is not None:
            begin(peer, petition.question, lambda answer: peer.put(m.Reply.of(petition.number, answer)))
        else:
            peer.put(m.Reply.of(petition.number, self._answer(peer, petition.question)))

    def _answer(self, peer: Peer, question: p.HeadQuestion) -> object:
        match question:
            case p.Want():
                return self.scheduler.offer(peer.id, question, self._core.now)
            case p.ClaimName(namespace, name, actor, interface):
                return self._claim(namespace, name, (actor, interface))
            case m.FindActor(namespace, name):
                return self._names.find(namespace, name)
            case m.ListNames():
                return self._names.all()
            case p.PlaceGroup():
                return self._groups.create(peer, question, self._core.now)
            case m.RemoveGroup(id):
                self._groups.remove(id)
            case m.ListGroups(id):
                return self._groups.describe(id)
            case m.ListNodes():
                return self.members.describe()
            case m.KvPut() | m.KvGet() | m.KvDelete() | m.KvKeys():
                return self._key_values.answer(question)
            case m.PinSource():
                return self._core.jobs.get(question.job).pin(question)
        return None

    def _claim(self, namespace: str, name: str, handle: Handle) -> Handle:
        if (owner := self._names.claim(namespace, name, handle)) is handle:
            self._name_of[handle[0]] = namespace, name
        return owner

    def _release(self, actor: bytes) -> None:
        if (name := self._name_of.pop(actor, None)) is not None:
            self._names.release(*name)

    def _adopt(self, peer: Peer, adopt: p.Adopt, answer: Answer) -> None:
        spec, creators_job = adopt.request.spec, self._core.jobs.get(adopt.job)
        handle = adopt.request.id, spec.interface
        if creators_job.is_over:
            answer(m.Failure("RaySystemError", "The job has ended, so it can create no more actors."))
        elif spec.name is not None and (owner := self._claim(spec.namespace, spec.name, handle)) is not handle:
            answer(owner)
        else:
            Adoption(self._core, self._derive_job(creators_job), adopt, lambda: answer(handle))

    def _on_departure(self, dead: Peer, why: str) -> None:
        self._groups.on_death(dead, self._core.now)
        for actor in [actor for actor in self._name_of if node_of(actor) == dead.id]:
            self._release(actor)
