"""The scheduler's records. Tasks that are interchangeable to it wait in one lane, so it never looks past the first."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from msgspec import Struct

from skate._node.clients import Client, Flavor, Job, Worker
from skate._node.groups import Group
from skate._node.resources import Grant, Pool
from skate._node.tasks import Task
from skate._wire.messages import UNITS, Amounts, Env, Failure, Needs, Placement, Work

_QUEUED_SECONDS = 0.004
_LARGEST_WINDOW = 64


class Definition:
    """A function with its options, or an actor's constructor."""

    def __init__(
        self, id: bytes, function: bytes, work: Work, needs: Needs, house: Callable[[Worker], None] | None = None
    ) -> None:
        self.id, self.function, self.work, self.needs = id, function, work, needs
        self.house = house
        """Hands a fresh worker to the actor."""
        self.window = 1
        """How long a worker's queue may grow behind one of its tasks. It is 1 until they prove short."""
        self.routes: dict[tuple[int, Placement | None], Route] = {}
        self.calls: dict[Worker, int] = {}
        """The workers that have loaded it, and how often each has run it."""
        self.seconds = 0.0
        self._may_queue = not work.max_calls and work.timeout_s is None

    def note_duration(self, seconds: float) -> None:
        if self._may_queue:
            # One slow run shrinks the window at once. It takes several fast ones to widen it again.
            self.seconds = max(seconds, self.seconds / 2, _QUEUED_SECONDS / _LARGEST_WINDOW)
            self.window = int(_QUEUED_SECONDS / self.seconds) or 1


class Shape(NamedTuple):
    job: Job
    resources: Amounts
    env: Env
    placement: Placement | None
    depth: int
    for_actors: bool
    node: str | None = None
    soft: bool = False
    spread: bool = False
    wants_cpus_present: bool = False
    is_guest: bool = False
    """Its tasks were sent here by their owners."""

    @classmethod
    def of(cls, needs: Needs, caller: Client, for_actors: bool) -> Shape:
        placement, inherited = needs.placement, caller.placement
        if placement is None and needs.follows_parent and inherited is not None and inherited.capture_children:
            placement = Placement(inherited.group, capture_children=True)
        steering = needs.node, needs.soft, needs.spread, needs.wants_cpus_present, caller.is_guest
        return cls(caller.job, needs.resources, needs.env, placement, caller.depth + 1, for_actors, *steering)


class Lane:
    def __init__(self, shape: Shape, group: Group | None) -> None:
        self.shape, self.group = shape, group
        self.depth = shape.depth
        self.flavor = Flavor(shape.job, shape.env, (), max(1, dict(shape.resources).get("CPU", 0) // UNITS))
        self.kind = shape._replace(resources=tuple((name, 0) for name, _ in shape.resources), env=Env())
        self.queue: OrderedDict[bytes, Task] = OrderedDict()
        self.is_waiting = False
        self.is_home = True
        """Whether its tasks try this node first."""
        self.leases = 0
        self.hungry: dict[Lease, None] = {}
        """Leases that may take more tasks behind those that they have."""
        self.turn = 0
        """Lanes of one depth take turns. The lowest is next."""
        self.stalled_since: float | None = None

    def acquire(self, node: Pool) -> Grant | None:
        if self.group is None:
            return node.acquire(self.shape.resources)
        for pool in self.bundles(self.group.pools):
            if (grant := pool.acquire(self.shape.resources)) is not None:
                return grant
        return None

    def bundles(self, pools: list[Pool]) -> list[Pool]:
        index = -1 if self.shape.placement is None else self.shape.placement.bundle
        return pools if index < 0 else pools[index : index + 1]


class Route(NamedTuple):
    definition: Definition
    lane: Lane
    refusal: Failure | None


class Lease(Struct, gc=False, eq=False):
    """A worker's hold on resources, for as long as it has tasks from one lane or is an actor."""

    worker: Worker
    lane: Lane
    grant: Grant
    turn: int
    """Higher is newer."""
    name: str = ""
    """The actor's class, if it is one."""
    is_blocked: bool = False
    has_progressed: bool = True
    verdict: tuple[Task, Failure] | None = None
    """The task that the node stopped the worker over, and why."""
    was_crowded: bool = False
    """It was stopped for memory while others ran, so its task deserves a run with fewer."""
