"""The part of the engine that only asks the node: names, placement groups, keys and nodes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from skate._client.ledger import Ledger
from skate._client.link import Link
from skate._client.specs import amounts_of
from skate._definitions import Interface, load_interface
from skate._engine import GroupInfo, NodeInfo
from skate._refs import ObjectRef
from skate._wire import messages as m
from skate._wire.ids import death_id
from skate._wire.launch import Welcome
from skate._wire.pickling import Pickled


class ClusterCalls:
    welcome: Welcome
    link: Link
    ledger: Ledger
    mint: Callable[[], bytes]
    is_shut_down = False

    def adopt(self, id: bytes) -> ObjectRef[Any]:
        with self.link.lock:
            return self.ledger.adopt(id)

    def export(self, ref: ObjectRef[Any]) -> bytes:
        if self.link.end is None:
            self.link.send(m.Export(ref._id))
        return ref._id

    def kill(self, actor: ObjectRef[Any], no_restart: bool) -> None:
        if not self.is_shut_down:
            self.link.send(m.Kill(actor._id, no_restart))

    def actor_death(self, actor: ObjectRef[Any]) -> ObjectRef[str]:
        return self.adopt(death_id(actor._id))

    def find_actor(self, name: str, namespace: str) -> tuple[ObjectRef[Any], Interface] | None:
        found = self.link.ask(m.FindActor(namespace, name))
        return None if found is None else (self.adopt(found[0]), load_interface(found[1]))

    def actor_names(self) -> list[tuple[str, str]]:
        return [(namespace, name) for namespace, name in self.link.ask(m.ListNames())]

    def create_group(
        self,
        bundles: list[dict[str, float]],
        strategy: str,
        name: str,
        detached: bool,
        ready: Callable[[bytes], object],
    ) -> bytes:
        id = self.welcome.head + self.mint()
        value = b"".join(Pickled(ready(id)).chunks)
        self.link.ask(m.CreateGroup(id, list(map(amounts_of, bundles)), strategy, name, detached, value))
        return id

    def group_ready(self, id: bytes) -> ObjectRef[Any]:
        return self.adopt(id)

    def remove_group(self, id: bytes) -> None:
        self.link.ask(m.RemoveGroup(id))

    def groups(self, id: bytes | None = None) -> list[GroupInfo]:
        return [GroupInfo(*fields) for fields in self.link.ask(m.ListGroups(id))]

    def kv_put(self, key: str, value: bytes, overwrite: bool) -> bool:
        return bool(self.link.ask(m.KvPut(key, value, overwrite)))

    def kv_get(self, key: str) -> bytes | None:
        value: bytes | None = self.link.ask(m.KvGet(key))
        return value

    def kv_delete(self, key: str) -> bool:
        return bool(self.link.ask(m.KvDelete(key)))

    def kv_keys(self, prefix: str) -> list[str]:
        return list(self.link.ask(m.KvKeys(prefix)))

    def nodes(self) -> list[NodeInfo]:
        return [NodeInfo(*fields) for fields in self.link.ask(m.ListNodes())]
