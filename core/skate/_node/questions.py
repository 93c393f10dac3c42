"""Answers what clients ask of their node."""

from __future__ import annotations

import socket
from typing import Any

from skate._head.tables import KeyValues
from skate._node.actors import Actor
from skate._node.clients import Client
from skate._node.core import Core
from skate._node.groups import Group
from skate._node.resources import in_units
from skate._node.store import Store
from skate._wire import messages as m


class Questions:
    def __init__(self, core: Core, store: Store, node_id: str, address: str) -> None:
        self._core, self._store, self._node_id, self._address = core, store, node_id, address
        self._key_values = KeyValues()

    def on_ask(self, client: Client, ask: m.Ask) -> None:
        if isinstance(ask.question, m.Allocate):
            self._core.tasks.advance()  # space that the same frame let go of can be used again
            self._store.allocate(ask.question, client, ask.number, self._core.now)
            return
        if not isinstance(ask.question, m.Watch):
            self._core.settle()  # the answer reflects what the client sent before it
        answer = self._answer(client, ask.question)
        if ask.number != m.NO_REPLY:
            client.link.put(m.Reply.of(ask.number, answer))

    def _answer(self, client: Client, question: m.Question) -> Any:
        core = self._core
        match question:
            case m.Watch(ids):
                for id in ids:
                    core.objects.watch(id, client)
            case m.Cancel():
                return core.handlers[m.Cancel](client, question)
            case m.CreateActor():
                return _handle(core.actors.create(client, question))
            case m.FindActor(namespace, name):
                if (actor := core.actors.names.find(namespace, name)) is not None:
                    core.objects.hold(actor.id, client)
                    return _handle(actor)
            case m.ListNames():
                return core.actors.names.all()
            case m.CreateGroup():
                core.scheduler.is_dirty = True
                return core.groups.create(question, client, core.now)
            case m.RemoveGroup(id):
                if (group := core.groups.live.get(id)) is not None:
                    core.scheduler.remove_group(group)
            case m.PinSource():
                return client.job.pin(question)
            case _:
                return self.read(question)
        return None

    def read(self, question: m.Question) -> Any:
        """The questions whose answer does not depend on who asks."""
        core = self._core
        match question:
            case m.ListGroups(None):
                return [self._describe(group) for group in (*core.groups.removed.values(), *core.groups.live.values())]
            case m.ListGroups(bytes(id)):
                group = core.groups.live.get(id) or core.groups.removed.get(id)
                return [] if group is None else [self._describe(group)]
            case m.ListNodes():
                return [self._describe_node()]
            case m.KvPut() | m.KvGet() | m.KvDelete() | m.KvKeys():
                return self._key_values.answer(question)
        return None

    def _describe(self, group: Group) -> tuple[Any, ...]:
        """The fields of a `GroupInfo`."""
        request = group.request
        bundles = [in_units(dict(bundle)) for bundle in request.bundles]
        nodes = [self._node_id] * len(group.pools)
        return group.id, request.name, group.job.config.namespace, bundles, request.strategy, group.state, nodes

    def _describe_node(self) -> tuple[Any, ...]:
        """The fields of a `NodeInfo`."""
        pool, arena = self._core.pool, self._store.arena.allocator
        total = in_units(pool.total | {"object_store_memory": arena.capacity * m.UNITS})
        free = in_units(pool.free | {"object_store_memory": (arena.capacity - arena.used) * m.UNITS})
        return self._node_id, True, self._address, socket.gethostname(), total, free


def _handle(actor: Actor) -> tuple[bytes, bytes]:
    return actor.id, actor.spec.interface
