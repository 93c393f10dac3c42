"""What a node remembers of work that has ended, within fixed bounds. A run is recorded where it ran."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any

from msgspec import Struct, msgpack

from skate._wire import limits
from skate._wire.ids import is_constructor_id
from skate._wire.messages import Done, Failure

if TYPE_CHECKING:
    from skate._node.clients import Worker
    from skate._node.tasks import Task

OTHERS = "(others)"
_ERROR_CHARS = 4000
_IN_A_PACK, _PACKS_IN_A_SLICE = 50, 40


class Attempt(Struct, gc=False, array_like=True):
    """Times are the node's clock's. One that never reached a worker has none but the first."""

    id: bytes
    name: str
    job: str
    parent: bytes | None
    number: int
    submitted: float
    fetching: float
    """When its inputs began to come from other nodes, if any had to."""
    ready: float
    began: float
    loading_s: float
    seconds: float
    worker: bytes | None
    pid: int | None
    actor: bytes | None
    error: tuple[str, str] | None = None


class Archive:
    """The latest attempts, encoded in packs.

    Kept as objects, they would be freed long after they had left the CPU's cache, which slows every task.
    """

    _decode = msgpack.Decoder(list[Attempt]).decode

    def __init__(self, most: int) -> None:
        self._most = most
        self._packs: deque[bytes] = deque(maxlen=-(-most // _IN_A_PACK))
        self._loose: list[Attempt] = []

    def __len__(self) -> int:
        return min(self._most, len(self._packs) * _IN_A_PACK + len(self._loose))

    def append(self, attempt: Attempt) -> None:
        (loose := self._loose).append(attempt)
        if len(loose) == _IN_A_PACK:
            self._packs.append(msgpack.encode(loose))
            loose.clear()

    def slices(self) -> Iterator[list[Attempt]]:
        """Newest first, and of a copy, so that the node can go on in between."""
        room, packs = self._most - len(self._loose), reversed(list(self._packs))
        yield self._loose[::-1]
        while some := [one for pack in islice(packs, _PACKS_IN_A_SLICE) for one in reversed(self._decode(pack))][:room]:
            yield some
            room -= len(some)


class Tally(Struct, gc=False):
    type: str
    finished: int = 0
    failed: int = 0
    seconds: float = 0.0


def type_of(id: bytes, is_call: bool) -> str:
    return "ACTOR_CREATION_TASK" if is_constructor_id(id) else "ACTOR_TASK" if is_call else "NORMAL_TASK"


class History:
    def __init__(self) -> None:
        self.clock: Callable[[], float] = float
        """A running node sets it."""
        self.finished = Archive(limits.FINISHED_TASKS_KEPT)
        self.failed: deque[Attempt] = deque(maxlen=limits.FAILED_TASKS_KEPT)
        """These are apart, so that successes do not push them out."""
        self.tallies: dict[str, Tally] = {}
        self.dead_actors: deque[dict[str, Any]] = deque(maxlen=limits.DEAD_ACTORS_KEPT)
        self.deaths = 0
        self.drivers: dict[str, dict[str, Any]] = {}

    def note_run(self, task: Task, worker: Worker, done: Done) -> None:
        task.is_recorded, name, seconds = True, task.work.name, done.seconds
        attempt = Attempt(
            task.id,
            name,
            task.caller.job.id,
            task.parent or task.origin,
            task.retries_used,
            task.submitted,
            task.fetching,
            task.ready,
            done.began,
            done.loading_s,
            seconds,
            worker.id,
            worker.pid,
            worker.actor,
        )
        worker.last_run = attempt
        if not task.work.is_listed:
            return
        tally = self.tallies.get(name) or self._tally(task)
        tally.seconds += seconds
        if done.failure is None:
            tally.finished += 1
            self.finished.append(attempt)
        else:
            self._fail(attempt, tally, done.failure)

    def note_failure(self, task: Task, failure: Failure) -> None:
        """No worker has reported it."""
        if task.work.is_listed:
            origin = task.id, task.work.name, task.caller.job.id, task.parent or task.origin, task.retries_used
            actor = getattr(task.venue, "id", task.source) if task.work.method else None
            attempt = Attempt(*origin, task.submitted, 0, 0, self.clock(), 0, 0, None, None, actor)
            self._fail(attempt, self.tallies.get(task.work.name) or self._tally(task), failure)

    def _fail(self, attempt: Attempt, tally: Tally, failure: Failure) -> None:
        attempt.error = failure.kind, brief(failure.text) or "It was cancelled."
        tally.failed += 1
        self.failed.append(attempt)

    def _tally(self, task: Task) -> Tally:
        name = task.work.name if len(self.tallies) < limits.TASK_NAMES_KEPT else OTHERS
        return self.tallies.setdefault(name, Tally(type_of(task.id, bool(task.work.method))))

    def note_death(self, actor: dict[str, Any]) -> None:
        self.deaths += 1
        self.dead_actors.append(actor)

    def note_driver(self, job: str, pid: int, entrypoint: str) -> None:
        self.drivers[job] = {"pid": pid, "entrypoint": entrypoint, "began": self.clock(), "ended": None}
        if len(self.drivers) > limits.JOBS_KEPT:
            self.drivers.pop(next((id for id, driver in self.drivers.items() if driver["ended"]), ""), None)

    def note_departure(self, job: str) -> None:
        if job in self.drivers:
            self.drivers[job]["ended"] = self.clock()


def brief(text: str) -> str:
    """A traceback's ends say the most."""
    return text if len(text) <= 2 * _ERROR_CHARS else f"{text[:_ERROR_CHARS]}\n[...]\n{text[-_ERROR_CHARS:]}"
