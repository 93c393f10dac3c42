"""Stores what an experiment's searcher, scheduler, stopper and callbacks know.

Pickling them after every event would cost more as they learn more. So they are pickled now and then, and on restore
they are told again of the events since. One that could answer differently the second time is pickled at every change,
and so is any class of the user's, which may learn in ways that are not replayed.
"""

from __future__ import annotations

import json
import logging
import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict, fields
from typing import Any

import cloudpickle

import skate
from skate.train._metrics import flatten
from skate.train._settings import differences
from skate.tune import _database as events
from skate.tune._configs import Pickler, objects_in, outline
from skate.tune._database import Database
from skate.tune._plan import Options, Plan
from skate.tune.callback import Callback
from skate.tune.error import TuneError
from skate.tune.experiment.trial import Trial
from skate.tune.schedulers.trial_scheduler import Controller, TrialScheduler
from skate.tune.search import Searcher
from skate.tune.stopper import Stopper

logger = logging.getLogger("skate.tune")

_PARTS = [each.name for each in fields(Plan) if each.name != "options"]
_DISPENSABLE = ("callbacks", "progress_reporter")
_OBJECTS, _CALLBACK_STATES = "objects", "callback_states"
_MOST_OBJECT_BYTES = 64 * 2**20
_SHORTEST_PERIOD_S = 2.0
_PERIOD_PER_COST = 50
_MOST_EAGER_BYTES = 2**18
"""Callbacks that hold more, as by collecting every report, are stored only now and then."""


class Memory:
    def __init__(self, plan: Plan, pickler: Pickler) -> None:
        self.plan, self.pickler = plan, pickler
        self._must_store: set[str] = set()
        self._due_at = time.monotonic() + _SHORTEST_PERIOD_S
        self._complained_of: set[str] = set()
        self._sizes: dict[str, float] = {}
        self._replays_searcher = plan.search_alg._is_repeatable and _is_built_in(plan.search_alg)
        self._replays_scheduler = plan.scheduler._is_repeatable and _is_built_in(plan.scheduler)
        self._replays_stopper = _is_built_in(plan.stop)

    @staticmethod
    def begin(plan: Plan, database: Database) -> Memory:
        objects = objects_in(plan.param_space)
        memory = Memory(plan, Pickler(objects))
        database.put_settings({"options": asdict(plan.options), "space": outline(plan.param_space)})
        if (data := _lasting_pickle(objects)) is not None:
            database.put_pickle(_OBJECTS, data)
        for name in _PARTS:
            try:
                database.put_pickle(name, memory.pickler.dumps(getattr(plan, name)))
            except Exception as error:
                if name not in _DISPENSABLE:
                    raise TypeError(
                        f"The {name} cannot be stored with the experiment: {error}. Leave that part out of its "
                        "pickle, with __getstate__."
                    ) from error
        return memory

    @staticmethod
    def recall(database: Database, given: Mapping[str, Any]) -> Memory:
        """`given` has the parts that are to replace the stored ones. Call `catch_up` next."""
        settings, pickles = database.settings(), database.pickles()
        if "param_space" in given:
            if changes := differences(settings["space"], outline(given["param_space"])):
                raise ValueError(
                    f"param_space is not what the experiment began with: {'; '.join(changes[:10])}. "
                    "Give the same one, or start an experiment under another name."
                )
            pickler = Pickler(objects_in(given["param_space"]))
        elif _OBJECTS in pickles:
            pickler = Pickler(_load("param_space", Pickler({}), pickles[_OBJECTS][1]))
        else:
            raise ValueError("This experiment's param_space held refs or large data. Pass it to restore() again.")
        parts = {name: value for name, value in given.items() if name != "param_space"}
        for name in _PARTS:
            if name in pickles and name not in parts:
                parts[name] = _load(name, pickler, pickles[name][1])
            elif name not in parts:
                logger.warning("The experiment goes on without its %s, which could not be pickled.", name)
        plan = Plan(Options.from_json(settings["options"]), **parts)
        states = _load("callbacks", pickler, pickles[_CALLBACK_STATES][1]) if _CALLBACK_STATES in pickles else {}
        for key, callback in _by_class(plan).items():
            if states.get(key) is not None:
                callback.set_state(states[key])
        return Memory(plan, pickler)

    def catch_up(self, database: Database, controller: Controller) -> None:
        known = {name: event for name, (event, _) in database.pickles().items()}
        searcher, scheduler, last_results = self.plan.search_alg, self.plan.scheduler, {}
        for trial, kind, result in _events(database, known["search_alg"], controller):
            if kind == events.SUGGESTED:
                searcher.suggest(trial.trial_id)
            elif kind == events.REPORTED:
                searcher.on_trial_result(trial.trial_id, flatten(result))
                last_results[trial] = result
            elif kind == events.TERMINATED:
                last = last_results.pop(trial, trial.last_result)
                searcher.on_trial_complete(trial.trial_id, result=flatten(last) or None, error=False)
            elif kind == events.FAILED:
                searcher.on_trial_complete(trial.trial_id, result=None, error=True)
        if scheduler._is_repeatable:
            for trial, kind, result in _events(database, known["scheduler"], controller):
                if kind == events.REPORTED:
                    scheduler.on_trial_result(controller, trial, flatten(result))
        for trial, kind, result in _events(database, known["stop"], controller):
            if kind == events.REPORTED:
                self.plan.stop(trial.trial_id, result)

    def searcher_changed(self) -> None:
        if not self._replays_searcher:
            self._must_store.add("search_alg")

    def scheduler_changed(self) -> None:
        if not self._replays_scheduler:
            self._must_store.add("scheduler")

    def store(self, database: Database, *, is_last: bool = False) -> None:
        began = time.monotonic()
        is_due = is_last or began >= self._due_at
        if database.has_changes and not self._replays_stopper:
            self._must_store.add("stop")
        for name in ("search_alg", "scheduler", "stop") if is_due else self._must_store:
            self._store(database, name, getattr(self.plan, name))
        self._must_store.clear()
        if is_due:
            self._store_callbacks(database, math.inf)
            self._due_at = began + max(_SHORTEST_PERIOD_S, _PERIOD_PER_COST * (time.monotonic() - began))

    def callbacks_changed(self, database: Database) -> None:
        self._store_callbacks(database, _MOST_EAGER_BYTES)

    def _store_callbacks(self, database: Database, most_bytes: float) -> None:
        """One that has no `get_state` of its own keeps its attributes, for as long as they pickle."""
        has_states = [type(callback).get_state is not Callback.get_state for callback in self.plan.callbacks]
        if any(has_states) and self._sizes.get(_CALLBACK_STATES, 0) <= most_bytes:
            states = {key: callback.get_state() for key, callback in _by_class(self.plan).items()}
            self._store(database, _CALLBACK_STATES, states)
        if not all(has_states) and self._sizes.get("callbacks", 0) <= most_bytes:
            self._store(database, "callbacks", self.plan.callbacks)

    def _store(self, database: Database, name: str, value: Any) -> None:
        try:
            data = self.pickler.dumps(value)
        except Exception as error:
            self._sizes[name] = math.inf
            if name not in self._complained_of and name not in _DISPENSABLE:  # a logger ordinarily holds open files
                self._complained_of.add(name)
                logger.warning("The %s no longer pickles, so a restore would use an earlier state: %s", name, error)
        else:
            self._sizes[name] = len(data)
            database.put_pickle(name, data)


def _is_built_in(plug_in: Searcher | TrialScheduler | Stopper) -> bool:
    parts = () if isinstance(plug_in, TrialScheduler) else plug_in._parts()
    return type(plug_in).__module__.startswith("skate.") and all(map(_is_built_in, parts))


def _events(database: Database, after: int, controller: Controller) -> Iterator[tuple[Trial, str, dict[str, Any]]]:
    for _, trial_id, kind, data in database.events_after(after):
        trial = controller.get_trial(trial_id)
        assert trial is not None
        yield trial, kind, json.loads(data) | {"config": trial.config} if kind == events.REPORTED else {}


def _by_class(plan: Plan) -> dict[tuple[str, int], Any]:
    """Keys that still match when a restored experiment is given other callbacks."""
    keyed: dict[tuple[str, int], Any] = {}
    for callback in plan.callbacks:
        name = type(callback).__name__
        keyed[name, sum(other == name for other, _ in keyed)] = callback
    return keyed


def _lasting_pickle(objects: dict[str, Any]) -> bytes | None:
    if any(isinstance(each, skate.ObjectRef | skate.actor.ActorHandle) for each in objects.values()):
        return None
    try:
        data: bytes = cloudpickle.dumps(objects)
    except Exception:  # such as a sample_from that only the driver runs
        return None
    return data if len(data) <= _MOST_OBJECT_BYTES else None


def _load(name: str, pickler: Pickler, data: bytes) -> Any:
    try:
        return pickler.loads(data)
    except Exception as error:
        raise TuneError(
            f"Cannot load the experiment's {name}: {error!r}. Restore it with the Python and packages that began it, "
            "or read its results with ExperimentAnalysis."
        ) from error
