"""The parts of a node that reports are made from."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar, cast

from skate._node.clients import Client, Worker
from skate._node.core import Core
from skate._node.history import History
from skate._node.launcher import Process
from skate._node.memory import MemoryWatch
from skate._node.meters import Meters
from skate._node.store import Store
from skate._wire.launch import NodeConfig

if TYPE_CHECKING:
    from skate._node.cluster.core import ClusterCore

T = TypeVar("T")
Row = dict[str, Any]

Report = Generator[Callable[[], Any] | None, Any, Any]
"""It yields to let the node work. A function that it yields is run on another thread, and its result sent back."""

_AT_ONCE = 2000


@dataclass
class View:
    id: bytes
    config: NodeConfig
    core: Core
    store: Store
    processes: Mapping[bytes, Process]
    drivers: Collection[Client]
    meters: Meters
    memory: MemoryWatch

    @property
    def cluster(self) -> ClusterCore | None:
        return cast("ClusterCore", self.core) if hasattr(self.core, "peers") else None

    @property
    def history(self) -> History:
        return self.core.tasks.history

    def workers(self) -> list[Worker]:
        return [process.worker for process in self.processes.values()]

    def name_of(self, client: Client) -> str:
        if not isinstance(client, Worker):
            return f"the driver (pid {client.job.config.pid})"
        if (actor := self.core.actors.known.get(client.actor or b"")) is not None:
            return f"the actor {actor.spec.class_name} (pid {client.pid})"
        task = client.running()
        return f"{f'the task {task.work.name}()' if task else 'an idle worker'} (pid {client.pid})"


def wall_offset() -> float:
    """What to add to the node's clock, for seconds since 1970."""
    return time.time() - time.monotonic()


def slices(items: Iterable[T]) -> Iterator[list[T]]:
    """Of a copy, so that the node can go on in between."""
    following = iter(list(items))
    return iter(lambda: list(itertools.islice(following, _AT_ONCE)), [])
