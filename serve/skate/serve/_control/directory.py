"""Where Serve's state is kept in the cluster, and how its controller is found."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import msgspec

import skate
from skate.actor import ActorHandle
from skate.serve._control.state import App
from skate.serve._records import NAMESPACE
from skate.serve.config import HTTPOptions
from skate.serve.exceptions import RayServeException
from skate.serve.schema import LoggingConfig
from skate.util import kv
from skate.util.scheduling_strategies import NodeAffinitySchedulingStrategy

T = TypeVar("T")

CONTROLLER = "controller"

_PREFIX = "serve/1/"
"""The number is the version of the format."""
_INSTANCE = "instance"


class Instance(msgspec.Struct, frozen=True):
    """What `start` was given. It exists from then until `shutdown`."""

    http: HTTPOptions
    logging: LoggingConfig


def save(key: str, value: object) -> None:
    kv.put(_PREFIX + key, msgspec.msgpack.encode(value))


def load(key: str, cls: type[T]) -> T | None:
    stored = kv.get(_PREFIX + key)
    return None if stored is None else msgspec.msgpack.decode(stored, type=cls)


def stored(prefix: str = "") -> list[str]:
    return [key.removeprefix(_PREFIX) for key in kv.keys(_PREFIX + prefix)]


def delete(key: str) -> None:
    kv.delete(_PREFIX + key)


def apps_in(read: Callable[[str], Mapping[str, bytes]]) -> list[App]:
    """For a reader of the key-value store that has not joined the cluster."""
    return [msgspec.msgpack.decode(stored, type=App) for stored in read(f"{_PREFIX}app/").values()]


def instance() -> Instance | None:
    return load(_INSTANCE, Instance)


def establish(wanted: Instance) -> Instance:
    """Return `wanted`, unless Serve had been started already."""
    kv.put(_PREFIX + _INSTANCE, msgspec.msgpack.encode(wanted), overwrite=False)
    return instance() or wanted


def head_node_id() -> str:
    living = [node for node in skate.nodes() if node["Alive"]]
    return str(max(living, key=lambda node: "node:__internal_head__" in node["Resources"])["NodeID"])


def find_actor(name: str) -> ActorHandle[Any] | None:
    with contextlib.suppress(ValueError):
        return skate.get_actor(name, NAMESPACE)
    return None


def start_actor(cls: type, name: str, *args: Any, **options: Any) -> ActorHandle[Any]:
    """Return the actor with this name, after starting it if there is none."""
    options |= {"name": name, "namespace": NAMESPACE, "lifetime": "detached", "get_if_exists": True}
    options.setdefault("scheduling_strategy", "DEFAULT")  # not in the placement group of whoever happens to start it
    return skate.remote(cls, enable_task_events=False).options(**options).remote(*args)


def find() -> ActorHandle[Any] | None:
    """The controller, if Serve is running. One that has been killed for good is started again."""
    if not skate.is_initialized() or instance() is None:
        return None
    if controller := find_actor(CONTROLLER):
        return controller
    from skate.serve._control.controller import Controller

    return start_actor(
        Controller,
        CONTROLLER,
        num_cpus=0,
        max_restarts=-1,
        max_task_retries=-1,
        max_concurrency=100_000,
        scheduling_strategy=NodeAffinitySchedulingStrategy(head_node_id(), soft=True),
    )


def require() -> ActorHandle[Any]:
    if (controller := find()) is None:
        raise RayServeException("Serve is not running on this cluster. Call serve.run() or serve.start() first.")
    return controller
