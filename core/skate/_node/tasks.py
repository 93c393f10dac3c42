"""The life of a task or actor call: its inputs, retries, results and cancellation. A venue decides where it runs."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from msgspec import Struct
from msgspec.structs import replace

from skate._node.clients import Client, Outbox, Worker
from skate._node.history import History
from skate._node.objects import Objects
from skate._wire import limits
from skate._wire.ids import item_id, result_ids
from skate._wire.messages import STREAMING, Consumed, Done, Failure, Item, Run, Value, Work, Yield, refs_in

FALSE_STARTS = 5
"""How often a task or actor is given a worker that dies before it is up."""

_NONE = pickle.dumps(None)
_ORDERLY_ENDS = ("RayTaskError", "TaskCancelledError")
_INPUTS_PER_FRAME = limits.FRAME_BYTES // limits.INLINE_BYTES // 2

Outcome = list[Value] | Failure


class Venue(Protocol):
    def expect(self, task: Task) -> None:
        """The task has been submitted, and is waiting for inputs."""

    def admit(self, task: Task) -> None:
        """Its inputs exist."""

    def readmit(self, task: Task) -> None:
        """It is to run again, ahead of what came after it."""

    def withdraw(self, task: Task) -> bool:
        """Take it out of wherever it waits. False means that a worker has begun it."""

    def interrupt(self, task: Task, force: bool, recursive: bool) -> None:
        """Ask one that has begun to stop."""


class Stream(Struct, gc=False):
    yielded: int = 0
    consumed: int = 0


class Task(Struct, gc=False, eq=False):
    id: bytes
    caller: Client
    venue: Venue
    work: Work
    args: Value
    inputs: Sequence[bytes]
    source: bytes
    """The id of its definition or actor, which it keeps alive."""
    parent: bytes | None
    place: Any = None
    """The venue's own."""
    missing: int = 0
    retries_used: int = 0
    false_starts: int = 0
    worker: Worker | None = None
    is_cancelled: bool = False
    stream: Stream | None = None
    children: set[bytes] | None = None
    on_finish: Callable[[Task, Outcome], None] | None = None
    """Takes its outcome, in place of any objects."""
    away: Any = None
    """Where it is, if it is bound for another node."""
    origin: bytes | None = None
    """The parent of one that another node has sent."""
    submitted: float = 0.0
    fetching: float = 0.0
    ready: float = 0.0
    """These three are as in `history.Attempt`. This one stays 0 if it had no input to wait for."""
    is_recorded: bool = False

    def may_retry(self) -> bool:
        return not self.is_cancelled and (self.work.max_retries < 0 or self.retries_used < self.work.max_retries)


class Tasks:
    def __init__(self, objects: Objects) -> None:
        self.objects = objects
        self.unfinished: dict[bytes, Task] = {}
        self.history = History()

    def add(self, task: Task, refusal: Failure | None = None) -> None:
        objects, id, returns = self.objects, task.id, task.work.returns
        if returns == 1:
            objects.create(id, task.caller, watch=True)
        elif returns == STREAMING:
            task.stream = Stream()
            entry = objects.create(id, task.caller, watch=True)
            if task.work.backpressure:  # with nobody to read it, it would wait for ever
                entry.on_free = lambda: self.cancel(id)
        elif returns:
            for result in result_ids(id, returns):
                objects.create(result, task.caller, watch=True)
        self.enter(task, refusal)

    def enter(self, task: Task, refusal: Failure | None = None) -> None:
        """Take on a task whose results need no new objects."""
        id = task.id
        task.submitted = task.submitted or self.history.clock()
        self.objects.pin(self._kept_by(task))
        self.unfinished[id] = task
        if task.parent is not None and (parent := self.unfinished.get(task.parent)) is not None:
            if parent.children is None:
                parent.children = set()
            parent.children.add(id)
        if len(self.unfinished) > limits.UNFINISHED_TASKS:
            refusal = Failure(
                "RaySystemError",
                f"{limits.UNFINISHED_TASKS:,} tasks are already unfinished, which is the limit. "
                "Submit more as they finish, with skate.map() or skate.wait().",
            )
        if refusal is not None:
            self.finish(task, refusal)
        elif task.inputs or task.on_finish is not None:
            self._review(task)
        else:
            task.venue.admit(task)

    @staticmethod
    def _kept_by(task: Task) -> Sequence[bytes]:
        if type(task.args) is bytes and not task.inputs:
            return (task.source,)
        return (task.source, *task.inputs, *refs_in(task.args))

    def has_outlived_its_parent(self, id: bytes | None) -> bool:
        task = self.unfinished.get(id or b"")
        return task is not None and task.parent is not None and task.parent not in self.unfinished

    def advance(self) -> None:
        """Follow up on objects that have resolved or been freed."""
        satisfied, finalizers = self.objects.satisfied, self.objects.finalizers
        while satisfied or finalizers:
            if not satisfied:
                finalizers.popleft()()
                continue
            task = satisfied.popleft()
            task.missing -= 1
            if task.missing == 0 and self.unfinished.get(task.id) is task:
                task.ready = self.history.clock()
                self._review(task)

    def _review(self, task: Task) -> None:
        """Have it wait for its inputs, fail with one of them, or go on."""
        if missing := self.objects.depend(task):
            task.missing = missing
            task.venue.expect(task)
            return
        for id in task.inputs:
            if type(payload := self.objects.stored(id)) is Failure:
                self.objects.mark_seen(task.inputs)
                self.abort(task, payload)
                return
        self._admit(task)

    def _admit(self, task: Task) -> None:
        task.venue.admit(task)

    def abort(self, task: Task, failure: Failure) -> None:
        """Fail a task that has not begun."""
        task.venue.withdraw(task)
        self.finish(task, failure)

    def send(self, task: Task, worker: Worker, work: bytes | Work, ticketed: bool = True) -> None:
        task.worker = worker
        if not worker.queue:
            worker.busy_since = self.history.clock()
        worker.queue[task.id] = task
        run = Run(task.id, worker.channel.issue_ticket() if ticketed else 0, work, task.args, [], worker.placement)
        if type(run.args) is not bytes:
            run.args = self.objects.readable(run.args)
        if len(task.inputs) > _INPUTS_PER_FRAME:
            run.to_fetch = list(task.inputs)
        elif task.inputs:
            run.inputs = list(map(self.objects.payload, task.inputs))
        worker.channel.put(run)

    def on_done(self, task: Task, done: Done) -> None:
        task.worker = None
        if done.retry and task.may_retry():
            task.retries_used, task.is_recorded = task.retries_used + 1, False
            task.venue.readmit(task)
        else:
            self.finish(task, done.failure or done.results)

    def on_lost(self, task: Task, failure: Failure) -> None:
        """Its worker died while it may have been running."""
        if not task.is_cancelled:
            self.history.note_failure(task, failure)
            task.is_recorded = True
        self.on_done(task, Done(task.id, [], 0, failure, retry=True))

    def finish(self, task: Task, outcome: Outcome) -> None:
        """Publish the outcome of a task that its venue no longer has."""
        objects, id, returns, job = self.objects, task.id, task.work.returns, task.caller.job
        del self.unfinished[id]
        task.worker = None
        if task.is_cancelled:
            outcome = Failure("TaskCancelledError", f"{task.work.name}() was cancelled.", on_purpose=True)
        if not task.is_recorded and isinstance(outcome, Failure):
            self.history.note_failure(task, outcome)
        if task.missing:
            objects.undepend(task)
        if task.on_finish is not None:
            task.on_finish(task, outcome)
        elif task.stream is not None:
            if isinstance(outcome, Failure):
                self._publish(task, task.stream, outcome)
            task.caller.link.put(Item(id, task.stream.yielded, None))
            if isinstance(outcome, Failure) and outcome.kind not in _ORDERLY_ENDS:
                objects.resolve(id, replace(outcome, on_purpose=True), job)  # the last item reports it
            else:
                objects.resolve(id, _NONE, job)
        elif isinstance(outcome, Failure):
            for result in result_ids(id, returns):
                objects.resolve(result, outcome, job)
        elif returns == 1:
            objects.resolve(id, outcome[0], job)
        else:
            for result, value in zip(result_ids(id, returns), outcome, strict=False):
                objects.resolve(result, value, job)
        objects.unpin(self._kept_by(task))
        if task.parent is not None and (parent := self.unfinished.get(task.parent)) is not None and parent.children:
            parent.children.discard(id)

    def on_yield(self, worker: Worker, item: Yield) -> None:
        task = worker.queue.get(item.task)
        if task is not None:
            self.take_item(task, item, worker.link)

    def take_item(self, task: Task, item: Yield, source: Outbox) -> None:
        if task.stream is None or task.is_cancelled:
            return
        if item.index == task.stream.yielded:
            self._publish(task, task.stream, item.value)
        elif task.work.backpressure:  # a retry is catching up with what the last attempt yielded
            source.put(Consumed(task.id, task.stream.consumed))

    def _publish(self, task: Task, stream: Stream, payload: Value | Failure) -> None:
        id = item_id(task.id, stream.yielded)
        if task.id in task.caller.held:
            self.objects.create(id, task.caller)
            is_here = self.objects.is_here(payload)
            task.caller.link.put(Item(task.id, stream.yielded, self.objects.readable(payload) if is_here else b""))
        self.objects.resolve(id, payload, task.caller.job)
        stream.yielded += 1

    def on_consumed(self, consumed: Consumed) -> None:
        task = self.unfinished.get(consumed.task)
        if task is not None and task.stream is not None:
            task.stream.consumed = consumed.count
            if task.worker is not None:
                task.worker.link.put(consumed)

    def cancel(self, id: bytes, recursive: bool = True, force: bool = False) -> None:
        work = [id]
        for id in work:
            if (task := self.unfinished.get(id)) is None:
                continue
            if recursive and task.children:
                work += task.children
            was_cancelled, task.is_cancelled = task.is_cancelled, True
            if task.venue.withdraw(task):
                self.finish(task, [])
            elif force or not was_cancelled:
                task.venue.interrupt(task, force, recursive)
