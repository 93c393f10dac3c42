"""One worker of a group. Its actor trains on one thread, and answers the driver on others."""

from __future__ import annotations

import os
import queue
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import skate
from skate._common.scratch import adopt_temporary_directories, scratch_dir
from skate.train._backend import Backend
from skate.train._checkpoint import Checkpoint, folder_of
from skate.train._delivery import Inbox, Parcel
from skate.train._lockstep import REPORT, Progress, Pulse
from skate.train._merging import Files, as_saved_by, digests, identify
from skate.train._seats import Seat, Whereabouts
from skate.train._session import Session, TrainContext, activate, current
from skate.train._storage import Folder

PULSE_S = 0.5
COMPARING = "report(), for the ranks' files to be compared"
STORING = "report(), for its checkpoint to be stored"


@dataclass(frozen=True)
class Arrival:
    """The rank waits for the others."""

    place: str
    progress: Progress
    value: Any


@dataclass(frozen=True)
class Report:
    metrics: dict[str, Any]
    files: Files | None
    """Those of its checkpoint, if it has one."""
    checkpoint_dir_name: str | None
    weights: Any = None
    """The backend's sample of them."""


@dataclass(frozen=True)
class Compare:
    """The answer to a report in which several ranks have files of one name. The rank sends their digests."""

    files: list[str]


@dataclass(frozen=True)
class Upload:
    """The answer to a report that any rank gave a checkpoint."""

    files: dict[str, str]
    """Those that this rank sends, with their names in the stored checkpoint."""
    straight_to: str | None


@dataclass(frozen=True)
class Latest:
    """The run has a checkpoint to go on from."""

    checkpoint: Checkpoint | None
    """None if its file system cannot leave the driver."""


class CheckpointWanted:
    """The rank cannot see the latest checkpoint, and waits for a parcel of it."""


class Ended:
    """The function has returned or raised, and nothing more will come from it."""


Event = Arrival | CheckpointWanted | Ended | Pulse


class TrainWorker:
    """The actor. `run` has a thread to itself, since a framework keeps state, such as its device, for each thread."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._thread: int | None = None
        self._has_joined = False
        self._environment = dict(os.environ)
        self._session: RankSession

    def locate(self) -> Whereabouts:
        node_id, gpus = skate.get_runtime_context().get_node_id(), tuple(map(str, skate.get_gpu_ids()))
        return Whereabouts(node_id, skate.util.get_node_ip_address(), os.getpid(), gpus)

    def seat(self, seat: Seat, context: TrainContext) -> Any:
        """This comes before any of the user's code is unpickled, because CUDA reads its variables only once."""
        os.environ.update(seat.variables())
        names = ("world_rank", "world_size", "local_rank", "local_world_size", "node_rank")
        context = replace(context, **{name: getattr(seat, name) for name in names})
        self._session = RankSession(seat, context, self._backend)
        self._backend.load()
        adopt_temporary_directories()  # a rank is often killed in the `with` block around its report
        return self._backend.open_rendezvous(seat) if seat.world_rank == 0 else None

    def run(self, rendezvous: Any, function: Callable[..., Any], *args: Any) -> tuple[Any, Progress]:
        """A failure leaves the links to the other ranks open, so that they wait rather than fail in their turn."""
        session = self._session
        self._thread = threading.get_ident()
        try:
            if not self._has_joined:
                self._backend.join(session.seat, rendezvous)
                self._has_joined = True
            with activate(session):
                return function(*args), self._backend.progress()
        except SystemExit as exit:
            if exit.code:
                raise RuntimeError(f"The training function called sys.exit({exit.code!r}).") from exit
            return None, self._backend.progress()
        finally:
            session.events.put(Ended())

    @skate.method(concurrency_group="driver")
    def listen(self, answer: Sequence[Any]) -> Event:
        """Pass on the answer to the last event, if it awaits one, and return the next."""
        if answer:
            self._session.answers.put(answer[0])
        try:
            return self._session.events.get(timeout=PULSE_S)
        except queue.Empty:
            frame = sys._current_frames().get(self._thread or 0)
            is_waiting = frame is not None and self._backend.is_in_collective(frame)
            return Pulse(self._backend.progress(), is_waiting, time.process_time(), self._backend.spins)

    @skate.method(concurrency_group="driver")
    def ping(self) -> Progress:
        return self._backend.progress()

    @skate.method(concurrency_group="driver")
    def close(self, is_in_driver: bool) -> None:
        """In local mode the process lives on, so it is put back as it was."""
        sys.stdout.flush()
        sys.stderr.flush()
        self._session.delete_copies()
        if is_in_driver:
            self._backend.leave()
            for name in set(os.environ) - set(self._environment):
                del os.environ[name]
            os.environ.update(self._environment)


class RankSession(Session):
    def __init__(self, seat: Seat, context: TrainContext, backend: Backend) -> None:
        self.seat, self.context, self.backend = seat, context, backend
        self.events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self.answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.state: dict[str, Any] = {}
        """For functions that a group runs one after another."""
        self.reports = 0
        """How many the run has, with those before the checkpoint that it went on from."""
        self._asking = threading.RLock()
        self._pid = os.getpid()
        self._inbox: Inbox | None = None
        self._latest: Latest | None = None
        self._shards: dict[str, Any] = {}
        self._own: Checkpoint | None = None
        self._scratch: list[str] = []

    def begin(self, inbox: Inbox, latest: Latest | None, reports: int, shards: dict[str, Any]) -> None:
        self._inbox, self._latest, self.reports, self._shards = inbox, latest, reports, shards

    def report(self, metrics: dict[str, Any], checkpoint: Checkpoint | None, checkpoint_dir_name: str | None) -> None:
        if self._inbox is None:
            raise RuntimeError("report() works only in the training function of a TorchTrainer.")
        if checkpoint_dir_name is not None:
            _check_checkpoint_name(checkpoint_dir_name)
        files = None if checkpoint is None else identify(folder_of(checkpoint))
        with self._asking:
            answer = self.meet(REPORT, Report(metrics, files, checkpoint_dir_name, self.backend.sample_weights()))
            self.reports += 1
            if isinstance(answer, Compare):
                answer = self.meet(COMPARING, digests(folder_of(checkpoint), answer.files) if checkpoint else {})
            if isinstance(answer, Upload):
                parcel = checkpoint and self._inbox.send(checkpoint, straight_to=answer.straight_to, only=answer.files)
                (self._latest, answer), self._own = self.meet(STORING, parcel), None
        if isinstance(answer, Exception):
            raise answer

    def meet(self, call: str, value: Any) -> Any:
        return self._ask(Arrival(call, self.backend.progress(), value))

    def get_checkpoint(self) -> Checkpoint | None:
        if self._inbox is None or self._latest is None:
            return None
        if self._own is None:
            stored = self._latest.checkpoint
            if not (stored and self._inbox.is_shared() and folder_of(stored).exists()):
                parcel: Parcel = self._ask(CheckpointWanted())
                stored = parcel.unpack(self._new_folder())
            self._own = as_saved_by(self.seat.world_rank, stored, self._new_folder)
        return self._own

    def _new_folder(self) -> Folder:
        self._scratch.append(tempfile.mkdtemp(prefix="checkpoint-", dir=scratch_dir()))
        return Folder.at(self._scratch[-1])

    def get_dataset_shard(self, name: str) -> Any:
        if not name and len(self._shards) == 1:
            return next(iter(self._shards.values()))
        if name not in self._shards:
            raise KeyError(f"The trainer has no dataset {name!r}. Its datasets are {sorted(self._shards)}.")
        return self._shards[name]

    def delete_copies(self) -> None:
        while self._scratch:
            shutil.rmtree(self._scratch.pop(), ignore_errors=True)

    def _ask(self, event: Event) -> Any:
        if os.getpid() != self._pid:
            raise RuntimeError("Only a rank's own process can report or wait for the others, and this is its child.")
        with self._asking:
            self.events.put(event)
            return self.answers.get()


def _check_checkpoint_name(name: str) -> None:
    if "/" in name or name.startswith((".", "events.out.")) or name.endswith((".json", ".txt")):
        raise ValueError(f"checkpoint_dir_name={name!r} could clash with the run's own files. Use a plain name.")


def rank_session() -> RankSession | None:
    """This process's session, if it is a rank."""
    session = current()
    return session if isinstance(session, RankSession) else None
