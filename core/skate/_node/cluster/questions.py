"""Answers what clients ask of a node among others. Most of it is for the head to say."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from skate._node.clients import Client
from skate._node.cluster.core import ClusterCore
from skate._node.cluster.objects import Shadow
from skate._wire import messages as m
from skate._wire import peers as p

Answer = Callable[[Any], None]


def ask(core: ClusterCore, client: Client, question: m.Question, answer: Answer) -> None:
    """`Allocate` and `Share` are not for here."""
    if isinstance(question, m.Watch):
        watcher = client if question.fetch else Shadow(client)
        for id in question.ids:
            core.objects.watch(id, watcher)
        answer(None)
        return
    core.settle()  # the answer reflects what the client sent before it
    match question:
        case m.Cancel():
            answer(core.handlers[m.Cancel](client, question))
        case m.CreateActor() if question.spec.detached:
            _detach(core, client, question, answer)
        case m.CreateActor():
            _create_named(core, client, question, answer)
        case m.CreateGroup():
            if not question.detached:
                core.created_groups[question.id] = client, task.id if (task := client.running()) else None
            core.report_load()
            core.peers.ask_head(p.PlaceGroup(question, client.job.id, client.job.config.namespace), answer)
        case m.RemoveGroup(id):
            core.created_groups.pop(id, None)
            core.peers.ask_head(question, answer)
        case m.PinSource():
            question.job = client.job.id
            core.jobs.introduce(core.peers.head, client.job)
            core.peers.ask_head(question, answer)
        case _:
            assert not isinstance(question, m.Allocate | m.Share)
            core.report_load()
            core.peers.ask_head(question, answer)


def _create_named(core: ClusterCore, client: Client, request: m.CreateActor, answer: Answer) -> None:
    """It exists before it has its name, since any node may ask for it from then on."""
    spec, steward = request.spec, core.stewards.add(client, request)
    kept = [spec.cls, *request.inputs, *m.refs_in(request.args)]
    core.objects.pin(kept)

    def on_claimed(owner: tuple[bytes, bytes]) -> None:
        if owner[0] == request.id:
            steward.start()
        core.objects.unpin(kept)
        answer(owner)

    core.peers.ask_head(p.ClaimName(spec.namespace, str(spec.name), request.id, spec.interface), on_claimed)


def _detach(core: ClusterCore, client: Client, request: m.CreateActor, answer: Answer) -> None:
    head, objects = core.peers.head, core.objects
    core.jobs.introduce(head, client.job)
    objects.push(head, [request.spec.cls, *request.inputs])
    request.args = objects.ship(head, request.args)
    core.peers.ask_head(p.Adopt(request, client.job.id, client.placement), partial(_hold, core, client, answer))


def _hold(core: ClusterCore, client: Client, answer: Answer, owner: tuple[bytes, bytes] | m.Failure) -> None:
    if not isinstance(owner, m.Failure) and not client.job.is_over:
        core.objects.hold(owner[0], client)
    answer(owner)
