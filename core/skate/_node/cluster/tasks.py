"""The life of a task, when its values may be on one node and its worker on another."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from skate._node.cluster.lineage import Lineage
from skate._node.cluster.objects import SharedObjects
from skate._node.cluster.peers import Peers, Visitor
from skate._node.tasks import Outcome, Task, Tasks
from skate._wire.messages import Failure, Payload, Value, Work, blob_in

JOB_IS_OVER = Failure("TaskCancelledError", "The job that it belonged to has ended.", on_purpose=True)


class ClusterTasks(Tasks):
    objects: SharedObjects

    def __init__(self, peers: Peers, objects: SharedObjects) -> None:
        super().__init__(objects)
        self.lineage = Lineage(peers, objects, self)
        objects.rebuild = self.lineage.rebuild

    def enter(self, task: Task, refusal: Failure | None = None) -> None:
        super().enter(task, JOB_IS_OVER if task.caller.job.is_over and not task.work.method else refusal)

    def _review(self, task: Task) -> None:
        if task.work.method and not task.caller.is_guest:
            task.venue.admit(task)  # the actor's node waits for the inputs, and keeps the order meanwhile
        elif task.inputs:
            super()._review(task)
        else:
            self._admit(task)

    def _admit(self, task: Task) -> None:
        if task.caller.is_guest and (absent := self._absent(task)):
            task.missing, task.fetching = len(absent), self.history.clock()
            task.venue.expect(task)
            for payload in absent:
                self.objects.fetch(payload, partial(self._on_fetched, task))
        else:
            task.venue.admit(task)

    def _absent(self, task: Task) -> list[Payload]:
        objects = self.objects
        function = b"" if task.place is None else objects.stored(task.place.definition.function)
        if type(function) is bytes and type(task.args) is bytes and not task.inputs:
            return []
        return [one for one in (function, task.args, *map(objects.stored, task.inputs)) if not objects.is_here(one)]

    def _on_fetched(self, task: Task, failure: Failure | None) -> None:
        if self.unfinished.get(task.id) is not task:
            return
        if failure is None:
            self.objects.satisfied.append(task)
        else:
            self.abort(task, failure)

    def finish(self, task: Task, outcome: Outcome) -> None:
        is_single = isinstance(outcome, list) and len(outcome) == 1 == task.work.returns
        if is_single and type(value := outcome[0]) is not bytes:  # type: ignore[index]
            is_own_function = task.on_finish is None and not task.work.method
            if is_own_function and blob_in(value) is not None:
                self.lineage.record(task)
        super().finish(task, outcome)

    def gather(self, client: Visitor, args: Value, inputs: Sequence[bytes], then: Callable[[Outcome], None]) -> None:
        """Call `then` once these can be read on this node. The client's id must be that of no other task."""
        task = Task(client.id, client, _Gathering(self), Work("", 0, is_listed=False), args, inputs, b"", None)
        task.on_finish = lambda task, outcome: then(outcome)
        self.enter(task)


class _Gathering:
    """The venue of a task that only waits."""

    def __init__(self, tasks: Tasks) -> None:
        self._tasks = tasks

    def expect(self, task: Task) -> None:
        pass

    def admit(self, task: Task) -> None:
        self._tasks.finish(task, [])

    readmit = admit

    def withdraw(self, task: Task) -> bool:
        return True

    def interrupt(self, task: Task, force: bool, recursive: bool) -> None:
        pass
