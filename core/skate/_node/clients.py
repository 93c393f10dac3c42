"""The node's records of jobs, and of the drivers and workers that it serves."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, Protocol

from skate._wire.launch import JobConfig
from skate._wire.messages import Done, Env, Failure, PinSource, Placement

if TYPE_CHECKING:
    from skate._node.history import Attempt
    from skate._node.tasks import Task


class Outbox(Protocol):
    def put(self, message: object) -> None: ...


class Channel(Outbox, Protocol):
    """Carries work to a worker, which must claim a task's ticket before it runs the task."""

    def issue_ticket(self) -> int: ...

    def revoke_tickets(self) -> int:
        """Take back every unclaimed ticket, and return how many there were. They are the latest issued."""


class Job:
    """One driver's share of the cluster."""

    def __init__(self, id: str, config: JobConfig, warn: Callable[[str], None]) -> None:
        self.id = id
        self.config = config
        self.warn = warn
        self.held: set[bytes] = set()
        self.log_levels: dict[str, int] = {}
        self.preloads: frozenset[str] = frozenset()
        """What a fork server is to import before it forks one of the job's workers."""
        self.sources: dict[str, dict[int | str, bytes]] = {}
        """On the head, the source of each of its own modules in each version."""
        self.is_over = False

    def pin(self, request: PinSource) -> bytes | None:
        """Keep the source, unless its version has one already. Return that if it differs."""
        if self.is_over:
            return None
        versions = self.sources.setdefault(request.path, {})
        shared = next((source for source in versions.values() if source == request.source), request.source)
        pinned = versions.setdefault(request.version, shared)
        return None if pinned == request.source else pinned


class Client:
    is_guest = False
    """It stands for a caller on another node."""
    measured = 0
    """The number of its latest `Measured`."""

    def __init__(self, id: bytes, job: Job, link: Outbox) -> None:
        self.id = id
        self.job = job
        self.link = link
        self.held: set[bytes] = set()
        self.depth = 0
        """How deeply nested its current work is. A driver's is 0."""
        self.placement: Placement | None = None

    def running(self) -> Task | None:
        return None


class Flavor(NamedTuple):
    """What is fixed for the life of a worker's process."""

    job: Job
    env: Env
    gpus: tuple[str, ...]
    threads: int


class Host(Protocol):
    """Whatever gives a worker its tasks: the scheduler, or an actor."""

    def on_done(self, worker: Worker, task: Task, done: Done) -> None: ...

    def on_exit(self, worker: Worker, how: str) -> None: ...

    def stop(self, worker: Worker, failure: Failure) -> None:
        """End the worker, and give what it is running this error."""


class Worker(Client):
    host: Host

    def __init__(self, id: bytes, flavor: Flavor, link: Outbox, channel: Channel) -> None:
        super().__init__(id, flavor.job, link)
        self.flavor = flavor
        self.channel = channel
        self.queue: dict[bytes, Task] = {}
        """What it has been sent and has not finished, in order."""
        self.pid: int | None = None
        self.actor: bytes | None = None
        self.busy_since = 0.0
        self.last_run: Attempt | None = None
        self.is_up = False
        self.is_ending = False
        self.was_dismissed = False
        """The scheduler stopped it, over one task or to free memory."""

    def recall(self) -> list[Task]:
        """Take back the tasks that it has not claimed, newest first."""
        recalled = [self.queue.popitem()[1] for _ in range(self.channel.revoke_tickets())]
        for task in recalled:
            task.worker = None
        return recalled

    def running(self) -> Task | None:
        return next(iter(self.queue.values()), None)


class Launcher(Protocol):
    """Starts and ends workers' processes. Each one's end is reported to its host later, never from within a call."""

    def start(self, flavor: Flavor) -> Worker: ...

    def retire(self, worker: Worker) -> None:
        """Ask it to clean up and exit, and kill it if it takes too long."""

    def kill(self, worker: Worker) -> None: ...
