"""Takes over a detached actor: the head makes its own copies of all that the actor needs in order to start again."""

from __future__ import annotations

from collections.abc import Callable

from msgspec.structs import replace

from skate._node.clients import Client, Job
from skate._node.cluster.core import ClusterCore
from skate._node.cluster.peers import Visitor
from skate._node.tasks import Outcome
from skate._wire.messages import Failure, refs_in
from skate._wire.peers import Adopt


class Adoption:
    """The actor gets a job of its own, which lasts as long as it does."""

    def __init__(self, core: ClusterCore, job: Job, adopt: Adopt, answer: Callable[[], object]) -> None:
        self._core, self._job, self._request, self._answer = core, job, adopt.request, answer
        request, objects = adopt.request, core.objects
        self._keeper = keeper = Client(core.visits.mint(), job, core.peers.me)
        keeper.placement = adopt.placement
        self._copies = {id: core.visits.mint() for id in (request.spec.cls, *request.inputs)}
        for id in (*self._copies, *refs_in(request.args)):
            objects.hold(id, keeper)
        spec = replace(request.spec, cls=self._copies[request.spec.cls])
        inputs = [self._copies[id] for id in request.inputs]
        self._steward = core.stewards.add(keeper, replace(request, spec=spec, inputs=inputs))
        self._steward.on_death = lambda: objects.finalizers.append(self._let_go)
        # Its creator goes on once all that exists so far is safe here. An input may take hours more.
        ready = [id for id in self._copies if id in objects.entries and objects.entries[id].payload is not None]
        self._gather(ready, self._on_safe)

    def _gather(self, ids: list[bytes], then: Callable[[Outcome], None]) -> None:
        core = self._core
        core.tasks.gather(Visitor(core.visits.mint(), self._job, core.peers.me), self._request.args, ids, then)

    def _on_safe(self, outcome: Outcome) -> None:
        self._answer()
        self._gather(list(self._copies), self._on_gathered)

    def _on_gathered(self, outcome: Outcome) -> None:
        objects, steward = self._core.objects, self._steward
        if isinstance(outcome, Failure):
            steward.fail(outcome)
        if steward.death is not None:
            return
        for id, copy in self._copies.items():
            objects.create(copy, self._keeper)
            objects.resolve(copy, objects.payload(id), self._job)
        steward.request.args = objects.readable(self._request.args)
        steward.start()
        kept = (*self._copies, *self._copies.values(), *refs_in(self._request.args))
        objects.change_holds(dict.fromkeys(kept, False), self._keeper)

    def _let_go(self) -> None:
        self._core.stewards.created_by.pop(self._keeper, None)
        self._core.objects.release_all(self._keeper)
        self._core.jobs.end(self._job.id)
