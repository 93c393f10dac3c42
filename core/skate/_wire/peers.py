"""Every message between nodes. Nodes of one cluster run the same version, so these carry none."""

from __future__ import annotations

from typing import Any, TypeAlias

from skate._wire import messages as m
from skate._wire.launch import JobConfig
from skate._wire.messages import Message
from skate._wire.output import ToPrinter

# Who is in the cluster


class Member(Message):
    id: bytes
    host: str
    port: int | None
    """None for a driver's own node, which only dials out and runs nothing."""
    hostname: str
    total: dict[str, int]
    gpus: list[str]
    store_bytes: int


class Joined(Message):
    """These may soon be heard from. A new node is told of all the others."""

    members: list[Member]


class Noted(Message):
    """A node is admitted only once all have noted it, so one that is unknown is dead."""

    nodes: list[bytes]


class Admitted(Message):
    nodes: list[bytes]


class Leaving(Message):
    pass


class Left(Message):
    node: bytes
    why: str


# Scheduling


class Load(Message):
    free: dict[str, int]
    free_gpus: dict[str, int]
    attainable: dict[str, int]
    """What will be free once the running tasks end."""
    store_used: int


class Want(Message):
    """Which nodes have room for this many? The answer is a list of nodes, each with its number of slots."""

    resources: m.Amounts
    needs_cpus: bool
    count: int
    elsewhere: bool
    insists: bool
    """Name one node to queue at, even if none has room."""


class Teach(Message):
    """Like `Define`, for one depth and placement. It lasts until `Holds` lets it go."""

    definition: m.Define
    job: str
    depth: int


class Visit(Message):
    """Run this task, and answer with `Done` or `Bounce`."""

    id: bytes
    definition: bytes
    args: m.Value
    inputs: list[bytes]
    retries_used: int
    parent: bytes | None
    age_s: float
    ready_s: float
    """How long its inputs have existed."""


class Bounce(Message):
    """It has not begun, and will not here."""

    task: bytes
    to: bytes = b""
    """A node that has room."""


class Stopping(Message):
    """The sender is about to leave. Of what it was sent, or will be, nothing but these has begun."""

    begun: list[bytes]


# Actors


class Lodge(Message):
    """Run this actor. It is a visit, which ends with `Done` when the actor dies."""

    request: m.CreateActor
    job: str
    depth: int
    stay: int
    restarts: int


class Lodged(Message):
    actor: bytes
    restarts: int


class Dismiss(Message):
    actor: bytes
    reason: str
    may_restart: bool
    gently: bool


class Locate(Message):
    """Answer with `Located` once the actor has died, or begun a stay after this one."""

    actor: bytes
    stay: int
    is_urgent: bool
    """Answer as soon as it is known to be restarting."""


class Located(Message):
    actor: bytes
    node: bytes
    """Empty if it is dead, or has yet to find a new node."""
    stay: int
    death: m.Failure | None = None


class VisitActor(Message):
    id: bytes
    actor: bytes
    stay: int
    caller: bytes
    work: m.Work
    args: m.Value
    inputs: list[bytes]
    retries_used: int
    parent: bytes | None
    age_s: float


class ClaimName(Message):
    """The answer is the id and interface of the name's owner."""

    namespace: str
    name: str
    actor: bytes
    interface: bytes


class ReleaseName(Message):
    actor: bytes


class Adopt(Message):
    """The head is to look after a detached actor. The answer is as for `ClaimName`."""

    request: m.CreateActor
    job: str
    placement: m.Placement | None


# Placement groups


class PlaceGroup(Message):
    request: m.CreateGroup
    job: str
    namespace: str


class Reserve(Message):
    """Set some of a group's bundles aside, and answer with `Reserved`."""

    attempt: int
    group: bytes
    name: str
    bundles: dict[int, m.Amounts]
    size: int


class Reserved(Message):
    attempt: int
    succeeded: bool


class Conclude(Message):
    attempt: int
    keep: bool


class WatchGroup(Message):
    group: bytes


class GroupAt(Message):
    """Each bundle with its node, which is empty until it has one. No bundles means that the group is gone."""

    group: bytes
    bundles: list[tuple[m.Amounts, bytes]]


# Jobs


class JobSeen(Message):
    job: str
    config: JobConfig
    log_levels: dict[str, int]
    preloads: frozenset[str]


class Attending(Message):
    """Tells a job's own node that the sender must hear of its end."""

    job: str


class JobLevels(Message):
    job: str
    log_levels: dict[str, int]


class JobEnded(Message):
    job: str


class JobCleared(Message):
    """The job's workers here have gone, and all that they wrote has been sent."""

    job: str


class Printed(Message):
    job: str
    sender: str
    """The job to name in `Shown`. A detached actor has its own, and prints to its creator's."""
    output: list[ToPrinter]


class Shown(Message):
    sender: str


class Warn(Message):
    job: str
    text: str


class KeepPackage(Message):
    """The head is to copy this from the sender, unless it has it, and keep it while the job lasts."""

    package: str
    size: int
    job: str


class MeasurePackage(Message):
    package: str


# Objects


class Borrow(Message):
    """Count these as lent to the sender."""

    ids: list[bytes]


class Read(Message):
    """Send part of a blob or package, on the connection for bulk data."""

    transfer: int
    source: m.Blob | str
    start: int
    size: int


class Obsolete(Message):
    """A blob that the receiver has read is freed, so a copy of it can never be wanted again."""

    blob: bytes


class Unreadable(Message):
    transfer: int


# Observing


class Inspecting(Message):
    number: int
    inspect: m.Inspect


class Inspected(Message):
    number: int
    report: Any
    failure: m.Failure | None


# Questions for the head, which get a `Reply`

HeadQuestion: TypeAlias = (
    Want
    | ClaimName
    | Adopt
    | PlaceGroup
    | KeepPackage
    | MeasurePackage
    | m.FindActor
    | m.ListNames
    | m.RemoveGroup
    | m.ListGroups
    | m.ListNodes
    | m.KvPut
    | m.KvGet
    | m.KvDelete
    | m.KvKeys
    | m.PinSource
)


class Petition(Message):
    number: int
    question: HeadQuestion


ToPeer: TypeAlias = (
    Joined
    | Noted
    | Admitted
    | Leaving
    | Left
    | Load
    | Teach
    | Visit
    | Bounce
    | Stopping
    | Lodge
    | Lodged
    | Dismiss
    | Locate
    | Located
    | VisitActor
    | ReleaseName
    | Reserve
    | Reserved
    | Conclude
    | WatchGroup
    | GroupAt
    | JobSeen
    | Attending
    | JobLevels
    | JobEnded
    | JobCleared
    | Printed
    | Shown
    | Warn
    | Borrow
    | Read
    | Unreadable
    | Obsolete
    | Inspecting
    | Inspected
    | Petition
    | m.Reply
    | m.Watch
    | m.Ready
    | m.Holds
    | m.Done
    | m.Yield
    | m.Consumed
    | m.Cancel
    | m.Kill
)


class Packet(Message):
    """All that one turn of a node's loop has for one other node."""

    lent: list[bytes]
    """Objects that the sender keeps alive for the receiver, until they are returned."""
    returned: list[bytes]
    messages: list[ToPeer]
