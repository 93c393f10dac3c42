"""Every message between a node and its clients. None of them is ever stored, so they carry no version."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeAlias

from msgspec import Meta, Struct

from skate import exceptions
from skate._wire import limits
from skate._wire.ids import node_of
from skate._wire.series import Series

STREAMING = -1
"""`Work.returns` for a generator whose items are published one by one."""

UNITS = 10_000
"""Resources are counted in whole ten-thousandths, so that fractions add up exactly."""

_ALIGNMENT = 64
_PAGE_BYTES = 4096
_LARGE_BYTES = 1024 * 1024
_BUILT_IN_ERRORS = {"ValueError": ValueError, "ConnectionError": ConnectionError}

Count: TypeAlias = Annotated[int, Meta(ge=0)]
Amounts: TypeAlias = tuple[tuple[str, Count], ...]


class Message(Struct, tag=True, array_like=True, gc=False):
    pass


class Key(Struct, array_like=True, frozen=True, gc=False):
    """A part of a message that can be a dictionary key."""


# Values


class Blob(Key, frozen=True):
    """A span of the store: a pickle, then its out-of-band buffers. It is an object, kept by being held."""

    id: bytes
    on_disk: bool
    offset: Count
    sizes: tuple[Count, ...]
    home: bytes = b""
    """The node where the span is, if that is not the one that its id names."""

    def node(self) -> bytes:
        return self.home or node_of(self.id)


def starts_of(sizes: Sequence[int]) -> list[int]:
    """Where each part of a blob begins, and lastly where it ends."""
    starts, end = [0], sizes[0]
    for size in sizes[1:]:
        # A large array begins near the start of a page. Some processors copy at a quarter of their speed to a place
        # a little further into a page than the source, and the middle of a page is far from that in both directions.
        starts.append(end + (-end % _ALIGNMENT if size < _LARGE_BYTES else (_PAGE_BYTES // 2 - end) % _PAGE_BYTES))
        end = starts[-1] + size
    return [*starts, end]


class Parcel(Message):
    """A pickle that is large, or has refs inside. `refs` includes the blob's id."""

    data: bytes | Blob
    refs: list[bytes]


class Failure(Message):
    """An error, in a form that the node can make and read without unpickling."""

    kind: str
    """The name of a class in `skate.exceptions`."""
    text: str
    cause: bytes | Parcel | None = None
    function: str = ""
    started: bool = True
    on_purpose: bool = False
    """The program brought it about, so it need not be told if it never reads it."""

    def as_error(self) -> Exception:
        """Without its cause."""
        cls: type[Exception] = _BUILT_IN_ERRORS.get(self.kind) or getattr(exceptions, self.kind)
        return cls(self.text)


Value: TypeAlias = bytes | Parcel
Payload: TypeAlias = bytes | Parcel | Failure


def refs_in(payload: Payload | None) -> list[bytes]:
    if isinstance(payload, Failure):
        payload = payload.cause
    return payload.refs if isinstance(payload, Parcel) else []


def blob_in(payload: Payload | None) -> Blob | None:
    if isinstance(payload, Failure):
        payload = payload.cause
    return payload.data if isinstance(payload, Parcel) and isinstance(payload.data, Blob) else None


# Descriptions of work


class Env(Key, frozen=True):
    """A `runtime_env`, merged with its parent's. Folders are named by the hash of their content."""

    env_vars: tuple[tuple[str, str], ...] = ()
    working_dir: str | None = None
    py_modules: tuple[str, ...] = ()
    pip: tuple[str, ...] = ()
    setup_hook: bytes | None = None
    declared: str = "{}"
    """As the user wrote it, in JSON."""
    code_version: Count = 0
    """Which version of the job's own modules a worker imports. A reload begins the next."""

    def packages(self) -> tuple[str, ...]:
        return self.py_modules if self.working_dir is None else (self.working_dir, *self.py_modules)


class Placement(Key, frozen=True):
    group: bytes
    bundle: int = -1
    capture_children: bool = False


class Needs(Key, frozen=True):
    """Where a task or actor may run."""

    resources: Amounts = ()
    env: Env = Env()
    placement: Placement | None = None
    follows_parent: bool = True
    """Whether a parent's placement group may capture it."""
    node: str | None = None
    soft: bool = False
    spread: bool = False
    wants_cpus_present: bool = False
    """It holds no CPU, but belongs on a node that has some."""


class Work(Key, frozen=True):
    """How a function or method is run."""

    name: str
    returns: Annotated[int, Meta(ge=STREAMING, le=limits.RETURNS)] = 1
    max_retries: int = 0
    retry_on: bool | bytes = False
    """Whether exceptions are retried, or the pickled classes that are."""
    backpressure: Count = 0
    method: str = ""
    concurrency_group: str = ""
    max_calls: Count = 0
    timeout_s: float | None = None
    is_listed: bool = True


ActorMode: TypeAlias = Literal["serial", "threaded", "async"]


class ActorSpec(Message):
    class_name: str
    cls: bytes
    needs: Needs
    mode: ActorMode
    concurrency: dict[str, Count]
    """By concurrency group. The default group is ""."""
    max_restarts: int
    detached: bool
    name: str | None
    namespace: str
    interface: bytes
    """What a handle needs besides the actor's id. The node only passes it on."""
    is_listed: bool = True
    """Whether its constructor is."""


# From a client to its node


class Holds(Message):
    """Objects that the client now holds (true) or has let go (false)."""

    changes: dict[bytes, bool]


class Export(Message):
    """The job is to hold this object until it ends."""

    id: bytes


class Put(Message):
    id: bytes
    value: Value


class Define(Message):
    """Registers a function with its options, so that each call names only `id`. It lives as long as it is held."""

    id: bytes
    function: bytes
    work: Work
    needs: Needs


class Submit(Message):
    id: bytes
    definition: bytes
    args: Value
    inputs: list[bytes]
    parent: bytes | None


class Call(Message):
    id: bytes
    actor: bytes
    work: Work
    args: Value
    inputs: list[bytes]
    parent: bytes | None


class Cancel(Message):
    task: bytes
    force: bool
    recursive: bool


class Kill(Message):
    actor: bytes
    no_restart: bool


class Seen(Message):
    """The program has been told of these objects' errors, so the node need not report them."""

    ids: list[bytes]


class Consumed(Message):
    """How many of a generator's items have been taken. The node passes it on to the worker that yields them."""

    task: bytes
    count: int


class Imported(Message):
    """Heavy modules that the client has loaded, and that new workers should start with."""

    modules: list[str]
    are_awaited: bool = False
    """Whether its job's new workers, on any node, should wait until they can."""


class LogLevels(Message):
    """The driver's logger levels by name. The node passes them on to the job's workers."""

    levels: dict[str, int]


class Hello(Message):
    """A worker is up."""


class Started(Message):
    """A task with a time limit has begun."""

    task: bytes


class Blocked(Message):
    task: bytes
    blocked: bool


class Yield(Message):
    task: bytes
    index: int
    value: Value


class Done(Message):
    task: bytes
    results: list[Value]
    seconds: float
    failure: Failure | None = None
    retry: bool = False
    began: float = 0.0
    """By the monotonic clock, which a machine's processes share."""
    loading_s: float = 0.0
    """The part of `seconds` that went on the function and its arguments."""


class Measured(Message):
    """A gauge's value, or what to add: to a counter, or to each of a histogram's buckets and lastly its sum."""

    number: int
    series: list[Series]
    values: list[list[float]]


class Wait(Message):
    """A thread or coroutine that is waiting for objects."""

    task: bytes | None
    ids: list[bytes]
    """The first few."""
    count: int
    needs_all: bool
    is_patient: bool
    """Whether it is known to have no time limit."""


class Probed(Message):
    number: int
    waits: list[Wait]
    stacks: str


class Farewell(Message):
    """An actor asks to end."""

    reason: str
    may_restart: bool


# Questions, which get a Reply


class Watch(Message):
    """Send these objects as they resolve. The reply follows those that already have."""

    ids: list[bytes]
    fetch: bool = True
    """If false, leave the values where they are, and resolve each object's `shadow_id` instead."""


class Share(Message):
    """The client has staged this package, and other nodes may need it."""

    package: str


class Allocate(Message):
    id: bytes
    size: Annotated[int, Meta(gt=0)]


class CreateActor(Message):
    """A question if the actor is named or detached. The reply is the id and interface of the name's owner."""

    id: bytes
    spec: ActorSpec
    args: Value
    inputs: list[bytes]
    parent: bytes | None


class FindActor(Message):
    namespace: str
    name: str


class ListNames(Message):
    pass


class CreateGroup(Message):
    id: bytes
    bundles: list[Amounts]
    strategy: str
    name: str
    detached: bool
    ready: bytes
    """The value that the group's id resolves to once it is placed."""


class RemoveGroup(Message):
    id: bytes


class ListGroups(Message):
    id: bytes | None


class ListNodes(Message):
    pass


class KvPut(Message):
    key: str
    value: bytes
    overwrite: bool


class KvGet(Message):
    key: str


class KvDelete(Message):
    key: str


class KvKeys(Message):
    prefix: str


class PinSource(Message):
    """The first source for a path stays that version's. The reply is that source, or None if it is this one."""

    version: int | str
    path: str
    source: bytes
    job: str = ""
    """The asker's node fills it in for the head."""


class Inspect(Message):
    """From an observer. The reply has each node's report by its id, or None for one that did not answer."""

    topic: str
    arguments: dict[str, Any]
    node: bytes | None = None


Question: TypeAlias = (
    Watch
    | Share
    | Allocate
    | Cancel
    | CreateActor
    | FindActor
    | ListNames
    | CreateGroup
    | RemoveGroup
    | ListGroups
    | ListNodes
    | KvPut
    | KvGet
    | KvDelete
    | KvKeys
    | PinSource
)


NO_REPLY = 0


class Ask(Message):
    number: int
    """That of its `Reply`, or `NO_REPLY`."""
    question: Question


class Observe(Message):
    """An observer is no client, and only reads. It gets a `Reply`."""

    number: int
    question: Inspect | ListNodes | ListGroups | KvGet | KvKeys


ToNode: TypeAlias = (
    Holds
    | Measured
    | Probed
    | Export
    | Put
    | Define
    | Submit
    | Call
    | CreateActor
    | Cancel
    | Kill
    | Seen
    | Consumed
    | Imported
    | LogLevels
    | Hello
    | Started
    | Blocked
    | Yield
    | Done
    | Farewell
    | Ask
)


# From a node to a client's reader thread


class Ready(Message):
    id: bytes
    payload: Payload


class Item(Message):
    """A generator's next item, which the client now holds. No payload marks the end.

    An empty one means that the value is on another node, and has to be watched for.
    """

    task: bytes
    index: int
    payload: Payload | None


class Reply(Message):
    number: int
    value: Any
    failure: Failure | None = None

    @staticmethod
    def of(number: int, answer: object) -> Reply:
        return Reply(number, None, answer) if type(answer) is Failure else Reply(number, answer)


class Interrupt(Message):
    task: bytes


class Probe(Message):
    """Say what the process is waiting for, with `Probed`."""

    number: int
    wants_stacks: bool


class Ended(Message):
    """Why the node is about to close the link."""

    failure: Failure


ToClient: TypeAlias = Ready | Item | Reply | Interrupt | Consumed | Probe | Ended


# From a node to a worker's main thread


class Load(Message):
    definition: bytes
    work: Work
    needs: Needs
    function: Payload


class Forget(Message):
    definition: bytes


class Become(Message):
    actor: bytes
    spec: ActorSpec
    cls: Payload
    restarted: bool


class Run(Message):
    id: bytes
    ticket: int
    """To be claimed before running, unless it is 0."""
    work: bytes | Work
    """A definition's id, or an actor's method."""
    args: Value
    inputs: list[Payload]
    placement: Placement | None
    to_fetch: list[bytes] | None = None
    """The inputs' ids, in place of values that are too many for one frame."""


class Exit(Message):
    pass


ToWorker: TypeAlias = Load | Forget | Become | Run | LogLevels | Exit
