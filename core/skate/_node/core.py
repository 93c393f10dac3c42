"""The deciding parts of a node, joined up, and what each of a client's messages does to them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from skate._node.actors import Actor, Actors
from skate._node.clients import Client, Job, Launcher, Worker
from skate._node.groups import Groups
from skate._node.lanes import Definition
from skate._node.objects import Objects
from skate._node.resources import Pool
from skate._node.routing import Router
from skate._node.scheduler import Scheduler
from skate._node.starvation import warn_of_starvation
from skate._node.tasks import Task, Tasks, Venue
from skate._wire import messages as m
from skate._wire.ids import result_ids


class Core:
    @staticmethod
    def private(
        node_id: str, pool: Pool, launcher: Launcher, on_unread_error: Callable[[Job, m.Failure], None]
    ) -> Core:
        objects = Objects(on_unread_error)
        groups = Groups(pool, objects)
        return Core(pool, launcher, Tasks(objects), groups, Router(node_id, pool, groups))

    def __init__(self, pool: Pool, launcher: Launcher, tasks: Tasks, groups: Groups, router: Router) -> None:
        self.pool, self.objects, self.tasks, self.groups, self.router = pool, tasks.objects, tasks, groups, router
        self.launcher = launcher
        self.scheduler = Scheduler(pool, self.groups, self.tasks, launcher)
        self.actors = Actors(self.tasks, self.router, self.scheduler, launcher)
        self.venue: Venue = self.scheduler
        """Where submitted tasks go."""
        self.definitions: dict[bytes, Definition] = {}
        self.now = 0.0
        self.handlers: dict[type, Callable[[Any, Any], object]] = {
            m.Holds: lambda client, holds: self.objects.change_holds(holds.changes, client),
            m.Export: lambda client, export: self.objects.hold(export.id, client.job),
            m.Seen: lambda client, seen: self.objects.mark_seen(seen.ids),
            m.Put: self._put,
            m.Define: self._define,
            m.Submit: self._submit,
            m.Call: self.actors.call,
            m.CreateActor: self.actors.create,
            m.Cancel: self._cancel,
            m.Kill: self._kill,
            m.Consumed: lambda client, consumed: self.tasks.on_consumed(consumed),
            m.Hello: self._hello,
            m.Started: lambda worker, started: self.scheduler.on_started(worker, started.task, self.now),
            m.Blocked: lambda worker, blocked: self.scheduler.on_blocked(worker, blocked.task, blocked.blocked),
            m.Yield: self.tasks.on_yield,
            m.Done: self._done,
            m.Farewell: self._farewell,
        }

    def settle(self) -> None:
        """Draw every consequence of the events so far."""
        self.tasks.advance()
        while self.scheduler.is_dirty:
            self.scheduler.schedule(self.now)
            self.tasks.advance()

    def tick(self) -> None:
        self.scheduler.tick(self.now)
        warn_of_starvation(self.scheduler, self.groups, self.pool, self.now)

    def on_worker_exit(self, worker: Worker, how: str, was_retired: bool) -> None:
        interrupted = dict(worker.queue)
        has_crashed = worker.host is not self.scheduler or not (was_retired or worker.was_dismissed)

        def goes_too(maker: bytes | None) -> bool:
            """What a finished task made is not lost because the node had no more use for its worker."""
            return has_crashed or maker in interrupted

        worker.host.on_exit(worker, how)
        self._end_creations(worker, goes_too)
        self.objects.release_all(worker)
        for task in interrupted.values():
            self._cancel_orphans(task)

    def _end_creations(self, creator: Client, goes_too: Callable[[bytes | None], bool]) -> None:
        self.actors.on_creator_gone(creator, goes_too)
        for group in [group for group in self.groups.live.values() if group.creator is creator]:
            group.creator = None
            if goes_too(group.maker):
                self.scheduler.remove_group(group)

    def _cancel_orphans(self, parent: Task) -> None:
        """Newest first, since a later one may be all that wants an earlier one's result."""
        for id in sorted(parent.children or (), reverse=True):
            task = self.tasks.unfinished.get(id)
            is_task = task is not None and task.source in self.definitions
            if task and is_task and not any(map(self.objects.entries.__contains__, result_ids(id, task.work.returns))):
                self.tasks.cancel(id)

    def _put(self, client: Client, put: m.Put) -> None:
        if put.id not in self.objects.entries:  # a client that was interrupted may send it again
            self.objects.create(put.id, client)
            self.objects.resolve(put.id, put.value, client.job)

    def _define(self, client: Client, define: m.Define) -> None:
        definition = self.definitions[define.id] = Definition(define.id, define.function, define.work, define.needs)
        self.objects.pin([define.function])
        self.objects.create(define.id, client).on_free = partial(self._undefine, definition)

    def _undefine(self, definition: Definition) -> None:
        del self.definitions[definition.id]
        self.scheduler.forget(definition)
        self.objects.unpin([definition.function])

    def _submit(self, client: Client, submit: m.Submit) -> None:
        definition = self.definitions[submit.definition]
        if client.depth > 1 and self.tasks.has_outlived_its_parent(submit.parent):
            client.depth = 1  # tasks that each hand over to the next are not nested
        route = self.router.route(definition, client)
        inputs = submit.inputs or ()
        task = Task(
            submit.id, client, self.venue, definition.work, submit.args, inputs, definition.id, submit.parent, route
        )
        self.tasks.add(task, route.refusal)

    def _done(self, worker: Worker, done: m.Done) -> None:
        if (task := worker.queue.get(done.task)) is None:  # its actor was killed meanwhile
            return
        if done.failure is None and len(done.results) < task.work.returns:
            raise ValueError(f"{task.work.name}() came back with too few results.")
        del worker.queue[done.task]
        self.tasks.history.note_run(task, worker, done)
        worker.host.on_done(worker, task, done)

    def _cancel(self, client: Client, cancel: m.Cancel) -> m.Failure | None:
        task = self.tasks.unfinished.get(cancel.task)
        if cancel.force and task is not None and task.work.method:
            return m.Failure("ValueError", "force=True is for tasks. To end an actor's process, use skate.kill().")
        self.tasks.cancel(cancel.task, cancel.recursive, cancel.force)
        return None

    def _kill(self, client: Client, kill: m.Kill) -> None:
        if (actor := self.actors.known.get(kill.actor)) is not None:
            actor.end("skate.kill() was called on it.", may_restart=not kill.no_restart)

    def _hello(self, worker: Worker, hello: m.Hello) -> None:
        worker.is_up = self.scheduler.is_dirty = True

    def _farewell(self, worker: Worker, farewell: m.Farewell) -> None:
        if isinstance(actor := worker.host, Actor) and actor.worker is worker:
            actor.end(farewell.reason, farewell.may_restart, gently=True)
