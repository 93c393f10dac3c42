"""Actors: their lives, their names, and the order of their calls."""

from __future__ import annotations

import pickle
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from skate._head.tables import Names
from skate._node.clients import Client, Launcher, Worker
from skate._node.history import brief
from skate._node.lanes import Definition
from skate._node.resources import in_units
from skate._node.routing import Router
from skate._node.scheduler import Scheduler
from skate._node.tasks import FALSE_STARTS, Outcome, Task, Tasks
from skate._wire.ids import constructor_id, death_id
from skate._wire.messages import ActorSpec, Become, Call, CreateActor, Done, Failure, Interrupt, Work, refs_in

_WINDOW = 128
"""How many calls a serial actor is sent ahead."""

UNKNOWN_ACTOR = Failure("ActorDiedError", "The actor has ended, or belongs to an earlier cluster.", started=False)

Line = OrderedDict[bytes, Task]


def death_of(spec: ActorSpec, reason: str, on_purpose: bool = True) -> Failure:
    return Failure("ActorDiedError", f"The actor {spec.class_name} died: {reason}", on_purpose=on_purpose)


def restarting(failure: Failure) -> Failure:
    kind = "ActorUnavailableError" if failure.kind == "ActorDiedError" else failure.kind
    text = f"{failure.text}\nIt is restarting. To have such calls made again, set max_task_retries."
    return Failure(kind, text, on_purpose=failure.on_purpose)


def describe(
    id: bytes, spec: ActorSpec, creator: Client, restarts: int, is_starting: bool, death: Failure | None
) -> dict[str, Any]:
    return {
        "actor_id": id.hex(),
        "class_name": spec.class_name,
        "state": "DEAD" if death else "ALIVE" if not is_starting else "RESTARTING" if restarts else "PENDING_CREATION",
        "job_id": creator.job.id,
        "name": spec.name or "",
        "ray_namespace": spec.namespace,
        "pid": None,
        "is_detached": spec.detached,
        "num_restarts": restarts,
        "num_pending_calls": 0,
        "required_resources": in_units(dict(spec.needs.resources)),
        "death_cause": death and brief(death.text),
    }


class Actors:
    def __init__(self, tasks: Tasks, router: Router, scheduler: Scheduler, launcher: Launcher) -> None:
        self.tasks, self.router, self.scheduler, self.launcher = tasks, router, scheduler, launcher
        self.names: Names[Actor] = Names()
        self.known: dict[bytes, Actor] = {}
        """Dead ones stay for as long as a handle does, to say how they died."""
        self.created_by: dict[Client, dict[bytes, Actor]] = {}

    def create(self, creator: Client, request: CreateActor) -> Actor:
        """Return the new actor, or the one that already has its name. The creator holds either."""
        spec, objects = request.spec, self.tasks.objects
        if spec.name is not None and (existing := self.names.find(spec.namespace, spec.name)) is not None:
            objects.hold(existing.id, creator)
            return existing
        actor = self.known[request.id] = Actor(self, request, creator)
        if spec.name is not None:
            self.names.claim(spec.namespace, spec.name, actor)
        objects.create(actor.id, creator).on_free = actor.abandon
        objects.create_pinned(death_id(actor.id), creator.job)
        objects.pin([*actor.kept_while_alive, *actor.kept_to_start])
        if not spec.detached:
            self.created_by.setdefault(creator, {})[actor.id] = actor
        actor.start()
        return actor

    def call(self, caller: Client, call: Call) -> None:
        actor = self.known.get(call.actor)
        task = Task(
            call.id, caller, actor or self.scheduler, call.work, call.args, call.inputs or (), call.actor, call.parent
        )
        if actor is None:
            self.tasks.add(task, UNKNOWN_ACTOR)
        else:
            actor.was_called = True
            self.tasks.add(task, actor.death)

    def on_creator_gone(self, creator: Client, goes_too: Callable[[bytes | None], bool]) -> None:
        for actor in self.created_by.pop(creator, {}).values():
            if goes_too(actor.maker):
                actor.end("the process that created it died.", may_restart=False)


class Actor:
    """The venue of its calls, and the host of its worker."""

    def __init__(self, actors: Actors, request: CreateActor, creator: Client) -> None:
        self.id, self.spec, self.creator = request.id, request.spec, creator
        self.maker = request.parent
        self.kept_while_alive = [self.spec.cls, self.id] if self.spec.detached else [self.spec.cls]
        self.kept_to_start = [*request.inputs, *refs_in(request.args)]
        self.death: Failure | None = None
        self.worker: Worker | None = None
        self._actors, self._tasks, self._request = actors, actors.tasks, request
        work = Work(self.spec.class_name, 0, is_listed=self.spec.is_listed)
        definition = Definition(self.id, self.spec.cls, work, self.spec.needs, self._move_in)
        self._route = actors.router.route(definition, creator)
        definition.routes.clear()
        self._is_serial = self.spec.mode == "serial"
        self._constructor: Task | None = None
        """Set until it has run."""
        self._restarts = self._false_starts = 0
        self._unheard: Failure | None = None
        """Why it could not be created. It is reported at the end if no call has carried it to anyone."""
        self.was_called = False
        self._waiting: dict[bytes, Task] = {}
        """Calls that wait for inputs, or in a line."""
        self._lines: dict[tuple[bytes, str], Line] = {}
        """A caller's calls, from the first that waits for an input. They go on only in order."""
        self._ready: dict[str, Line] = {group: Line() for group in self.spec.concurrency}
        self._running: Counter[str] = Counter()

    # Calls

    def expect(self, task: Task) -> None:
        group = task.work.concurrency_group
        self._waiting[task.id] = task
        if self.spec.mode != "async" and self.spec.concurrency[group] == 1:
            self._lines.setdefault((task.caller.id, group), Line())[task.id] = task

    def admit(self, task: Task) -> None:
        group = task.work.concurrency_group
        if self._lines and (line := self._lines.get((task.caller.id, group))) is not None:
            self._waiting[task.id] = line[task.id] = task
            self._advance_line(task.caller.id, group)
            return
        if self._waiting:
            self._waiting.pop(task.id, None)
        self._ready[group][task.id] = task
        self._feed(group)

    def _advance_line(self, caller: bytes, group: str) -> None:
        line = self._lines[caller, group]
        while line and not next(iter(line.values())).missing:
            id = line.popitem(last=False)[0]
            self._ready[group][id] = self._waiting.pop(id)
        if not line:
            del self._lines[caller, group]
        self._feed(group)

    def readmit(self, task: Task) -> None:
        ready = self._ready[task.work.concurrency_group]
        ready[task.id] = task
        ready.move_to_end(task.id, last=False)

    def withdraw(self, task: Task) -> bool:
        group = task.work.concurrency_group
        if task.worker is not None:
            for recalled in task.worker.recall():
                self._running[group] -= 1
                self.readmit(recalled)
        self._waiting.pop(task.id, None)
        self._ready[group].pop(task.id, None)
        if self._lines.get((task.caller.id, group), {}).pop(task.id, None):  # type: ignore[call-overload]
            self._advance_line(task.caller.id, group)
        self._feed(group)
        return task.worker is None

    def interrupt(self, task: Task, force: bool, recursive: bool) -> None:
        assert task.worker is not None
        task.worker.link.put(Interrupt(task.id))

    def _feed(self, group: str) -> None:
        worker, ready = self.worker, self._ready[group]
        if worker is None or self._constructor is not None:
            return
        limit = _WINDOW if self._is_serial else self.spec.concurrency[group]
        while ready and self._running[group] < limit:
            if self._is_serial and worker.queue and next(reversed(worker.queue.values())).work.retry_on:
                return  # its retry must come before the next call
            task = ready.popitem(last=False)[1]
            self._running[group] += 1
            self._tasks.send(task, worker, task.work, ticketed=self._is_serial)

    def on_done(self, worker: Worker, task: Task, done: Done) -> None:
        if task is self._constructor:
            self._tasks.finish(task, done.failure or [])
            return
        group = task.work.concurrency_group
        self._running[group] -= 1
        self._tasks.on_done(task, done)
        if self._ready[group]:
            self._feed(group)

    # For observers

    def describe(self) -> dict[str, Any]:
        is_starting = self._constructor is not None
        return describe(self.id, self.spec, self.creator, self._restarts, is_starting, self.death) | {
            "pid": None if self.worker is None else self.worker.pid,
            "num_pending_calls": len(self._waiting) + sum(map(len, self._ready.values())) + self._running.total(),
        }

    def first_in_line(self, task: Task) -> Task | None:
        """The earlier call that has to go before it, because one caller's calls keep their order."""
        line = self._lines.get((task.caller.id, task.work.concurrency_group), Line())
        return next(iter(line.values())) if task.id in line else None

    # Life and death

    def start(self) -> None:
        request, route = self._request, self._route
        id = constructor_id(self.id)
        task = self._constructor = Task(
            id,
            self.creator,
            self._actors.scheduler,
            route.definition.work,
            request.args,
            request.inputs,
            self.spec.cls,
            None,
            route,
        )
        task.on_finish = self._on_constructed
        self._tasks.enter(task, route.refusal)

    def _move_in(self, worker: Worker) -> None:
        assert self._constructor is not None
        self.worker, worker.host, worker.actor = worker, self, self.id
        worker.channel.put(Become(self.id, self.spec, self._tasks.objects.payload(self.spec.cls), self._restarts > 0))
        self._tasks.send(self._constructor, worker, self._constructor.work)

    def _on_constructed(self, task: Task, failure: Outcome) -> None:
        if self._constructor is None:  # it was called off
            return
        self._constructor = None
        if not isinstance(failure, Failure):
            if not self.spec.max_restarts:
                self._tasks.objects.unpin(self.kept_to_start)
                self.kept_to_start = []
            for group in self._ready:
                self._feed(group)
            return
        if failure.kind not in ("ActorUnschedulableError", "ActorPlacementGroupRemoved", "RuntimeEnvSetupError"):
            text = f"The actor {self.spec.class_name} could not be created.\n{failure.text}"
            failure = replace(failure, kind="ActorDiedError", text=text)
        self._unheard = failure
        self._lose(failure, may_restart=False, gently=True)

    def end(self, reason: str, may_restart: bool, gently: bool = False, on_purpose: bool = True) -> None:
        self._lose(death_of(self.spec, reason, on_purpose), may_restart, gently)

    def stop(self, worker: Worker, failure: Failure) -> None:
        if worker is self.worker:
            self._lose(failure, may_restart=failure.kind == "OutOfMemoryError")

    def on_exit(self, worker: Worker, how: str) -> None:
        self._actors.scheduler.vacate(worker)
        if worker is not self.worker:
            return
        if not worker.is_up and (false_starts := self._false_starts + 1) < FALSE_STARTS:
            self._false_starts = false_starts
            self._move_out(gently=False)
            self.start()
        else:
            self.end(f"its process (pid {worker.pid}) {how}", may_restart=worker.is_up, on_purpose=False)

    def abandon(self) -> None:
        """No handle or call is left."""
        self.end("its last handle was dropped.", may_restart=False, gently=True)
        if self._unheard is not None and not self.was_called:
            self._tasks.objects.on_unread_error(self.creator.job, self._unheard)
        del self._actors.known[self.id]
        self._tasks.objects.unpin([death_id(self.id), *refs_in(self.death)])

    def _lose(self, failure: Failure, may_restart: bool, gently: bool = False) -> None:
        if self.death is not None:
            return
        if may_restart and self.worker is None:  # it has yet to start, so there is nothing to restart
            if self.spec.max_restarts:
                return
            may_restart = False
        pid = None if self.worker is None else self.worker.pid
        begun = self._move_out(gently)
        if may_restart and (self.spec.max_restarts < 0 or self._restarts < self.spec.max_restarts):
            self._restarts, self._false_starts = self._restarts + 1, 0
            for task in reversed(begun):
                self._tasks.on_lost(task, restarting(failure))
            self.start()
        else:
            self._bury(failure, begun)
            self._tasks.history.note_death(self.describe() | {"pid": pid})

    def _move_out(self, gently: bool) -> list[Task]:
        """Part with the worker, and return the calls that it may have begun."""
        worker, self.worker = self.worker, None
        constructor, self._constructor = self._constructor, None
        begun: list[Task] = []
        if worker is not None:
            for task in worker.recall():
                if task is not constructor:
                    self.readmit(task)
            begun = [task for task in worker.queue.values() if task is not constructor]
            worker.queue.clear()
            self._running.clear()
            (self._actors.launcher.retire if gently else self._actors.launcher.kill)(worker)
        elif constructor is not None:
            self._actors.scheduler.withdraw(constructor)
        if constructor is not None:
            self._tasks.finish(constructor, [])
        return begun

    def _bury(self, failure: Failure, begun: list[Task]) -> None:
        objects = self._tasks.objects
        self.death = replace(failure, started=False)
        objects.pin(refs_in(failure))
        unbegun = [task for line in (*self._ready.values(), self._waiting) for task in line.values()]
        for line in (*self._ready.values(), self._waiting):
            line.clear()
        self._lines.clear()
        for task in begun:
            self._tasks.finish(task, failure)
        for task in unbegun:
            self._tasks.finish(task, self.death)
        self._announce_death(failure)
        objects.unpin([*self.kept_while_alive, *self.kept_to_start])

    def _announce_death(self, failure: Failure) -> None:
        actors = self._actors
        if self.spec.name is not None:
            actors.names.release(self.spec.namespace, self.spec.name)
        actors.created_by.get(self.creator, {}).pop(self.id, None)
        self._tasks.objects.resolve(death_id(self.id), pickle.dumps(failure.text), self.creator.job)
