"""Questions about the cluster's nodes and actors."""

from __future__ import annotations

from typing import Any

from skate import _engine
from skate._refs import ObjectRef
from skate._session import running_engine
from skate.actor import ActorHandle


def get_node_ip_address() -> str:
    """The address that this node has in its cluster, which is loopback when there is none. It probes no network."""
    if (engine := _engine.current) is None:
        return "127.0.0.1"
    return engine.context().node_address


def list_named_actors(all_namespaces: bool = False) -> list[Any]:
    """The living actors' names in this namespace or, for all of them, dicts with a `name` and a `namespace`."""
    engine = running_engine()
    found = sorted(engine.actor_names())
    if all_namespaces:
        return [{"name": name, "namespace": namespace} for namespace, name in found]
    current = engine.context().namespace
    return [name for namespace, name in found if namespace == current]


def actor_death(actor: ActorHandle[Any]) -> ObjectRef[str]:
    """A ref that resolves to the reason once the actor has died for good. It does not keep the actor alive."""
    if not isinstance(actor, ActorHandle):
        raise TypeError(f"actor_death() takes an actor handle, not {actor!r}.")
    return running_engine().actor_death(actor._skate_actor)
