"""Opens an experiment, new or old, as its only writer."""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from skate.train._retention import settle_order, settle_stored_order
from skate.train._storage import Folder
from skate.tune._database import FILE, Database
from skate.tune._home import Home, check_holds_experiment, earlier_experiments
from skate.tune._memory import Memory
from skate.tune._naming import TrialMaker
from skate.tune._plan import Plan, Subject
from skate.tune._records import Records
from skate.tune._resources import Room
from skate.tune._sweep import Sweep

_HAS_ORDER = "score_order_is_settled"
"""This setting says that a `checkpoint_score_order` of "max" was meant. Without it, that may be only the default."""


@dataclass(frozen=True)
class Restoring:
    resume_unfinished: bool = True
    resume_errored: bool = False
    restart_errored: bool = False
    parts: Mapping[str, Any] = field(default_factory=dict)
    """Fields of the stored `Plan` to replace."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Likewise for its `Options`."""
    modes: Mapping[str, str] = field(default_factory=dict)
    """The mode that the caller has for each metric, if it states them again."""
    file: str = FILE
    """The database, which has another name once a later experiment has been started in its folder."""


@dataclass(frozen=True)
class Experiment:
    subject: Subject
    plan: Plan
    records: Records
    room: Room
    sweep: Sweep


@contextlib.contextmanager
def opened(subject: Subject, folder: Folder, how: Plan | Restoring) -> Iterator[Experiment]:
    """The room has no nodes yet. Leaving by an exception drops what is not committed, just as a crash would."""
    if isinstance(how, Plan):
        how.introduce()
    else:
        check_holds_experiment(folder, how.file)
    with contextlib.ExitStack() as held:
        home = held.enter_context(contextlib.closing(Home(folder, FILE if isinstance(how, Plan) else how.file)))
        if isinstance(how, Plan):
            memory = _create(home, subject, how)
        database = held.enter_context(contextlib.closing(Database.open(home.database_path, to_write=True)))
        settings = database.settings()
        if isinstance(how, Restoring):
            memory = _recall(database, folder, subject, how)
        plan = memory.plan
        records = Records(home, database, memory)
        held.callback(records.inbox.close)
        limits = [plan.options.max_concurrent_trials, plan.search_alg._most_running()]
        room = Room([], min(filter(None, limits), default=None))
        sweep = Sweep(plan, subject, records, TrialMaker(plan, subject.name, settings["id"], folder), room)
        sweep.now = settings["elapsed_s"]
        if isinstance(how, Restoring):
            memory.catch_up(database, sweep)
            sweep.resume(
                unfinished=how.resume_unfinished, errored=how.resume_errored, restarts_errored=how.restart_errored
            )
        # After a crash, a database on this machine is trusted over the storage's only if both have the same mark.
        if not home.continues_here:
            database.put_settings({"run": uuid.uuid4().hex})
        records.commit(sweep.now)
        home.begin_mirroring(plan.options.sync)
        yield Experiment(subject, plan, records, room, sweep)


def _create(home: Home, subject: Subject, plan: Plan) -> Memory:
    with home.draft() as draft, contextlib.closing(Database.create(draft)) as database:
        memory = Memory.begin(plan, database)
        identity = {"id": uuid.uuid4().hex, "run": uuid.uuid4().hex, "trainable": subject.name}
        database.put_settings(identity | {"objectives": plan.objectives(), "elapsed_s": 0, _HAS_ORDER: True})
        database.commit()
    return memory


def _recall(database: Database, folder: Folder, subject: Subject, how: Restoring) -> Memory:
    check_same_trainable(database, folder, subject)
    memory = Memory.recall(database, how.parts)
    modes = memory.plan.modes()
    if modes and not how.modes.items() <= modes.items():
        raise ValueError(
            f"This experiment's metrics and modes are {modes}, so it cannot go on with {dict(how.modes)}. "
            "Give the same, or start an experiment under another name."
        )
    options = memory.plan.options = replace(memory.plan.options, **how.options)
    is_meant = "checkpoints" in how.options or _HAS_ORDER in database.settings()
    options.checkpoints = (settle_order if is_meant else settle_stored_order)(options.checkpoints, modes)
    database.put_settings({"options": asdict(options), _HAS_ORDER: True})
    return memory


def check_same_trainable(database: Database, folder: Folder, subject: Subject) -> None:
    if (name := database.settings()["trainable"]) != subject.name:
        earlier = ", ".join((folder / each).path for each in earlier_experiments(folder)[-10:])
        others = f", or the path of an earlier experiment of this name: {earlier}" if earlier else ""
        raise ValueError(
            f"This experiment tunes {name}, and cannot go on with {subject.name}. Pass the same trainable{others}."
        )
