"""The border between the public API and whatever runs the work. Only Python values cross it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from skate._definitions import Code, Interface, Routine
    from skate._options import Options
    from skate._refs import ObjectRef, ObjectRefGenerator
    from skate._wire.series import Series

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


@dataclass(frozen=True)
class Context:
    """Who is running, and where."""

    job_id: str
    node_id: str
    worker_id: str
    namespace: str
    address: str
    session_dir: str
    node_address: str
    runtime_env: dict[str, Any] = field(default_factory=dict)
    task_id: str | None = None
    task_name: str | None = None
    cancelled: bool = False
    resources: dict[str, float] = field(default_factory=dict)
    gpus: Sequence[str] = ()
    placement_group: bytes | None = None
    captures_children: bool = False
    actor_id: str | None = None
    actor_name: str | None = None
    actor_restarted: bool = False


@dataclass(frozen=True)
class NodeInfo:
    id: str
    alive: bool
    address: str
    hostname: str
    total: dict[str, float]
    available: dict[str, float]


@dataclass(frozen=True)
class GroupInfo:
    id: bytes
    name: str
    namespace: str
    bundles: list[dict[str, float]]
    strategy: str
    state: str
    nodes: list[str]
    """The node of each bundle, once it is placed."""


class Stream(Protocol):
    """The items of a generator task."""

    completed: ObjectRef[None]

    def peek(self) -> ObjectRef[Any]:
        """A ref that is ready once `take` need not wait."""

    def take(self) -> ObjectRef[Any] | None:
        """Wait for the next item. None marks the end."""

    def is_finished(self) -> bool: ...


class Engine(Protocol):
    """Arguments have been validated by the time that they arrive here. An actor is named by a ref that keeps it."""

    objects_die_with_their_makers: bool

    def put(self, value: object) -> ObjectRef[Any]: ...

    def get(self, refs: list[ObjectRef[Any]], timeout: float | None) -> list[Any]: ...

    def wait(self, refs: list[ObjectRef[Any]], count: int, timeout: float | None, fetch: bool = True) -> list[int]:
        """Return the positions of the first `count` ready refs, or of fewer once the time is up."""

    def on_ready(self, ref: ObjectRef[Any], callback: Callable[[], object]) -> Callable[[], None]:
        """Call `callback`, which must not block, from any thread. Returns a function that withdraws it."""

    def lend(self, refs: Collection[ObjectRef[Any]], timeout: float | None) -> None:
        """The caller has nothing to do until `on_ready` reports one of these.

        An engine whose tasks lend their CPUs only inside `wait` may do the waiting here.
        """

    def adopt(self, id: bytes) -> ObjectRef[Any]:
        """Return the ref that is being unpickled, given its id or what `export` returned."""

    def export(self, ref: ObjectRef[Any]) -> bytes:
        """The ref is being pickled where the engine cannot follow it. Return what stands for it there."""

    def submit(self, routine: Routine, args: Args, kwargs: Kwargs) -> Results: ...

    def cancel(self, ref: ObjectRef[Any], force: bool, recursive: bool) -> None: ...

    def create_actor(
        self, code: Code, options: Options, interface: Interface, args: Args, kwargs: Kwargs
    ) -> tuple[ObjectRef[Any], Interface]:
        """Return the new actor or, with `get_if_exists`, the one that already has the name."""

    def call(self, actor: ObjectRef[Any], routine: Routine, args: Args, kwargs: Kwargs) -> Results: ...

    def kill(self, actor: ObjectRef[Any], no_restart: bool) -> None: ...

    def actor_death(self, actor: ObjectRef[Any]) -> ObjectRef[str]: ...

    def find_actor(self, name: str, namespace: str) -> tuple[ObjectRef[Any], Interface] | None: ...

    def current_actor(self) -> tuple[ObjectRef[Any], Interface] | None: ...

    def preload(self, modules: list[str]) -> None:
        """Advice that new workers should start with these packages imported."""

    @property
    def measure(self) -> Callable[[Series, float], None]:
        """Adds to a counter, sets a gauge, or counts a value in a histogram."""

    def actor_names(self) -> list[tuple[str, str]]:
        """Every named actor's namespace and name."""

    def create_group(
        self,
        bundles: list[dict[str, float]],
        strategy: str,
        name: str,
        detached: bool,
        ready: Callable[[bytes], object],
    ) -> bytes:
        """Return the new placement group's id. Its ref resolves to `ready(id)` once it is placed."""

    def group_ready(self, id: bytes) -> ObjectRef[Any]: ...

    def remove_group(self, id: bytes) -> None: ...

    def groups(self, id: bytes | None = None) -> list[GroupInfo]: ...

    def kv_put(self, key: str, value: bytes, overwrite: bool) -> bool: ...

    def kv_get(self, key: str) -> bytes | None: ...

    def kv_delete(self, key: str) -> bool: ...

    def kv_keys(self, prefix: str) -> list[str]: ...

    def nodes(self) -> list[NodeInfo]: ...

    def context(self) -> Context: ...

    def shutdown(self) -> None: ...


if TYPE_CHECKING:
    Results = ObjectRef[Any] | list[ObjectRef[Any]] | ObjectRefGenerator[Any] | None


class ActorExit(SystemExit):
    """Raised by `exit_actor`, for the engine to catch."""


current: Engine | None = None
"""This process's engine. `skate.init` sets it in a driver, and start-up code in a worker."""
