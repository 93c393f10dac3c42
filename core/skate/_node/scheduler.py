"""The local scheduler: gives tasks resources and workers, and finds actors a home.

A worker normally has one task. Behind a task that is known to be short it may be given more, which saves a round
trip for each. Those stay the scheduler's until the worker claims them, so they can be taken back at any moment.
"""

from __future__ import annotations

import math
from itertools import count

from skate._node.clients import Launcher, Worker
from skate._node.groups import Group, Groups, removal
from skate._node.idle import IdleWorkers
from skate._node.lanes import Definition, Lane, Lease
from skate._node.resources import Grant, Pool
from skate._node.tasks import FALSE_STARTS, Task, Tasks
from skate._node.throttle import Throttle
from skate._node.waiting import WaitingLanes
from skate._wire.messages import UNITS, Done, Failure, Forget, Interrupt, Load


class Scheduler:
    def __init__(self, pool: Pool, groups: Groups, tasks: Tasks, launcher: Launcher) -> None:
        self._pool, self._groups, self._tasks, self._launcher = pool, groups, tasks, launcher
        cpus = pool.total.get("CPU", 0) / UNITS
        self.throttle = Throttle(cpus)
        self.idle = IdleWorkers(kept=max(1, math.ceil(cpus)))
        self.leases: dict[Worker, Lease] = {}
        self.waiting = WaitingLanes()
        self.is_dirty = False
        """Whether `schedule` may have something to do."""
        self._backlogged: dict[Lease, None] = {}
        """Leases that may have tasks which another worker could start sooner."""
        self._deadlines: dict[Worker, tuple[Task, float]] = {}
        self._loaded: dict[Worker, set[Definition]] = {}
        self._turns = count(1)
        self._now = 0.0

    # As the tasks' venue

    def expect(self, task: Task) -> None:
        pass

    def admit(self, task: Task) -> None:
        lane: Lane = task.place.lane
        if lane.group is not None and lane.group.state == "REMOVED":
            self._tasks.finish(task, removal(lane.group.id, lane.shape.for_actors))
            return
        if not lane.is_waiting:
            self.waiting.add(lane)
            lane.turn, lane.stalled_since = next(self._turns), None
        lane.queue[task.id] = task
        self.is_dirty = True

    def readmit(self, task: Task) -> None:
        self.admit(task)
        if task.id in (queue := task.place.lane.queue):
            queue.move_to_end(task.id, last=False)

    def withdraw(self, task: Task) -> bool:
        if task.worker is not None:
            self._recall(self.leases[task.worker], keep=task)
        lane: Lane = task.place.lane
        lane.queue.pop(task.id, None)
        if not lane.queue:
            self.waiting.discard(lane)
        self.is_dirty = True
        return task.worker is None

    def interrupt(self, task: Task, force: bool, recursive: bool) -> None:
        assert task.worker is not None
        task.worker.link.put(Interrupt(task.id))
        if force:
            self.stop(task.worker, Failure("TaskCancelledError", ""), task)

    # Handing out work

    def schedule(self, now: float) -> None:
        self._now, self.is_dirty, self.throttle.wake_at = now, False, math.inf
        if self._groups.pending:
            self._groups.place()
        if count := self.waiting.count:
            # While others wait too, a lease must run dry, so that its resources come up for them.
            is_contested = count > 1 or bool(self._groups.pending)
            firsts = self.waiting.firsts()
            self.throttle.deepest_queued = 0
            for first in firsts if count == 1 else sorted(firsts, key=self._rank):
                self._serve(first, is_contested)
                for lane in self.waiting.behind(first, self._is_shut_out) if count > 1 else ():
                    self._serve(lane, is_contested)
        if self._backlogged:
            self._rebalance()

    def _rank(self, lane: Lane) -> tuple[int, int]:
        """What waiting tasks may be waiting for goes first, the deepest first of all. Equals take turns."""
        return -lane.depth if self.throttle.levels[lane.depth - 1].blocked else -1, lane.turn

    def _is_shut_out(self, lane: Lane) -> bool:
        free = self._pool.free
        return lane.group is None and any(free.get(name, 0) <= 0 for name, _ in lane.shape.resources)

    def _serve(self, lane: Lane, is_contested: bool) -> None:
        queue = lane.queue
        opened = []
        while queue and (grant := self._acquire(lane)) is not None:
            opened.append(self._open(lane, grant))
        if queue:
            for lease in opened if is_contested else list(lane.hungry):
                if lease in lane.hungry:
                    self._top_up(lease)
        if not queue:
            self.waiting.discard(lane)
        elif lane.depth > self.throttle.deepest_queued:
            self.throttle.deepest_queued = lane.depth

    def _acquire(self, lane: Lane) -> Grant | None:
        grant = lane.acquire(self._pool)
        if grant is None or lane.shape.for_actors or self.throttle.allows(lane.depth, self._now):
            return grant
        grant.release()
        return None

    def _open(self, lane: Lane, grant: Grant) -> Lease:
        task = lane.queue.popitem(last=False)[1]
        definition: Definition = task.place.definition
        flavor = lane.flavor._replace(gpus=tuple(gpu for gpu, _ in grant.gpus)) if grant.gpus else lane.flavor
        worker = (None if definition.house else self.idle.take(flavor)) or self._launcher.start(flavor)
        worker.depth, worker.placement = lane.depth, lane.shape.placement
        lane.turn, lane.stalled_since = next(self._turns), None
        self.waiting.send_to_back(lane)
        lease = self.leases[worker] = Lease(worker, lane, grant, lane.turn)
        if lane.group is not None:
            lane.group.tenants += 1
        if definition.house is not None:
            lease.name = definition.work.name
            definition.house(worker)
            return lease
        worker.host = self
        lane.leases += 1
        self.throttle.levels[lane.depth].leases += 1
        self._send(task, worker)
        if definition.window > 1:
            lane.hungry[lease] = None
        if not worker.is_up:
            self._backlogged[lease] = None
        return lease

    def _top_up(self, lease: Lease) -> None:
        lane, worker = lease.lane, lease.worker
        queue = worker.queue
        window = next(reversed(queue.values())).place.definition.window
        if not lane.queue:
            return
        del lane.hungry[lease]
        if len(queue) > window // 2:
            return
        for _ in range(-(-len(lane.queue) // lane.leases)):
            task = lane.queue.popitem(last=False)[1]
            self._send(task, worker)
            if len(queue) >= task.place.definition.window:
                break
        self._backlogged[lease] = None

    def _send(self, task: Task, worker: Worker) -> None:
        definition: Definition = task.place.definition
        if worker not in definition.calls:
            definition.calls[worker] = 0
            self._loaded.setdefault(worker, set()).add(definition)
            function = self._tasks.objects.payload(definition.function)
            worker.channel.put(Load(definition.id, definition.work, definition.needs, function))
        self._tasks.send(task, worker, definition.id)

    def _rebalance(self) -> None:
        """Where resources are free, share out what is queued at a busy or starting worker."""
        for lease in list(self._backlogged):
            worker, lane = lease.worker, lease.lane
            if lease not in self._backlogged:
                continue
            if len(worker.queue) < 2 and worker.is_up:
                del self._backlogged[lease]
            elif (worker.is_up or self.idle.has_one_up(worker.flavor)) and (grant := self._acquire(lane)):
                grant.release()
                self._recall(lease)
                self._serve(lane, is_contested=True)

    def _recall(self, lease: Lease, keep: Task | None = None) -> None:
        """Put what the worker has not claimed back in its lane, apart from `keep`."""
        self._backlogged.pop(lease, None)
        lease.lane.hungry.pop(lease, None)
        for task in lease.worker.recall():
            if task is not keep:
                self.readmit(task)
        if not lease.worker.queue and not lease.worker.is_ending:
            self.vacate(lease.worker)
            self.idle.add(lease.worker, self._now)

    def vacate(self, worker: Worker) -> None:
        """Take back the worker's resources."""
        lease = self.leases.pop(worker)
        lane = lease.lane
        if not lane.shape.for_actors:
            if lease.is_blocked:
                self._set_blocked(lease, False)
            lane.leases -= 1
            self.throttle.levels[lane.depth].leases -= 1
            lane.hungry.pop(lease, None)
            self._backlogged.pop(lease, None)
        lease.grant.release()
        if lane.group is not None:
            lane.group.tenants -= 1
            self._groups.settle(lane.group)
        self.is_dirty = True

    # As the workers' host

    def on_started(self, worker: Worker, id: bytes, now: float) -> None:
        if (task := worker.queue.get(id)) is not None and task.work.timeout_s is not None:
            self._deadlines[worker] = task, now + task.work.timeout_s

    def on_blocked(self, worker: Worker, id: bytes, is_blocked: bool) -> None:
        if worker.host is self and id in worker.queue and (lease := self.leases[worker]).is_blocked != is_blocked:
            self._set_blocked(lease, is_blocked)
            if is_blocked:
                self._recall(lease)

    def _set_blocked(self, lease: Lease, is_blocked: bool) -> None:
        lease.is_blocked, self.is_dirty = is_blocked, True
        self.throttle.levels[lease.lane.depth].blocked += 1 if is_blocked else -1
        if is_blocked:
            lease.grant.lend_cpus()
        else:
            lease.grant.reclaim_cpus()

    def on_done(self, worker: Worker, task: Task, done: Done) -> None:
        lease = self.leases[worker]
        definition: Definition = task.place.definition
        definition.note_duration(done.seconds)
        lease.has_progressed = self.is_dirty = True
        if lease.is_blocked:
            self._set_blocked(lease, False)
        if self._deadlines:
            self._deadlines.pop(worker, None)
        if worker.is_ending:  # its resources come back when it has gone
            lease.lane.hungry.pop(lease, None)
        elif worker.queue:
            lease.lane.hungry[lease] = None
        elif self._is_spent(worker, definition, done):
            lease.lane.hungry.pop(lease, None)
            self._launcher.retire(worker)
            if not lease.grant.gpus:  # a GPU's memory is free only once the process has gone
                self.vacate(worker)
        else:
            self.vacate(worker)
            self.idle.add(worker, self._now)
        self._tasks.on_done(task, done)

    @staticmethod
    def _is_spent(worker: Worker, definition: Definition, done: Done) -> bool:
        if definition.work.max_calls:
            definition.calls[worker] += 1
            if definition.calls[worker] >= definition.work.max_calls:
                return True
        return done.failure is not None and done.failure.kind == "RuntimeEnvSetupError"

    def stop(self, worker: Worker, failure: Failure, task: Task | None = None) -> None:
        """With a `task`, do so only if that is what the worker is running."""
        if worker.is_ending:
            return
        if (lease := self.leases.get(worker)) is None:
            self.idle.discard(worker)
            worker.was_dismissed = True
            self._launcher.kill(worker)
            return
        self._recall(lease)
        # Any before the last have finished, and word of that is on its way.
        last = next(reversed(worker.queue.values()), None)
        if last is not None and (task is None or task is last):
            lease.verdict, worker.was_dismissed = (last, failure), True
            lease.was_crowded = failure.kind == "OutOfMemoryError" and self.throttle.make_room(self._now)
            self._launcher.kill(worker)

    def on_exit(self, worker: Worker, how: str) -> None:
        self.idle.discard(worker)
        self._deadlines.pop(worker, None)
        for definition in self._loaded.pop(worker, ()):
            del definition.calls[worker]
        if (lease := self.leases.get(worker)) is None:
            return
        unclaimed = worker.recall()
        claimed = list(worker.queue.values())
        worker.queue.clear()
        self.vacate(worker)
        for task in unclaimed:
            task.false_starts += not worker.is_up
            if task.false_starts < FALSE_STARTS:
                self.readmit(task)
            else:
                text = f"No worker could be started for {task.work.name}(). The last one {how}"
                self._tasks.finish(task, Failure("WorkerCrashedError", text))
        for task in claimed:
            self._lose(task, lease, how)

    def _lose(self, task: Task, lease: Lease, how: str) -> None:
        task.worker = None
        if lease.verdict is None or lease.verdict[0] is not task:
            text = (
                f"{task.work.name}() failed, with no retries left (max_retries={task.work.max_retries}). "
                f"Its worker (pid {lease.worker.pid}) {how}"
            )
            self._tasks.on_lost(task, Failure("WorkerCrashedError", text))
        elif (failure := lease.verdict[1]).kind != "OutOfMemoryError":
            self._tasks.finish(task, failure)
        elif lease.was_crowded and task.may_retry():
            self.readmit(task)  # with fewer beside it, so this cannot go on for ever, and uses up no retry
        else:
            self._tasks.on_lost(task, failure)

    # Other events

    def forget(self, definition: Definition) -> None:
        for worker in definition.calls:
            self._loaded[worker].remove(definition)
            worker.channel.put(Forget(definition.id))
        definition.routes.clear()

    def remove_group(self, group: Group) -> None:
        self._groups.remove(group)
        self.is_dirty = True
        for worker, lease in list(self.leases.items()):
            if lease.lane.group is group:
                worker.host.stop(worker, removal(group.id, lease.lane.shape.for_actors))
        for lane in [lane for lane in self.waiting if lane.group is group]:
            while lane.queue:
                self._tasks.finish(lane.queue.popitem(last=False)[1], removal(group.id, lane.shape.for_actors))

    def tick(self, now: float) -> None:
        self._now, self.is_dirty = now, True
        for lease in list(self._backlogged):
            if not lease.has_progressed and len(lease.worker.queue) > 1:  # a task is not as short as it seemed
                next(iter(lease.worker.queue.values())).place.definition.note_duration(1)
                self._recall(lease)
            lease.has_progressed = False
        for worker, (task, deadline) in list(self._deadlines.items()):
            if now >= deadline:
                del self._deadlines[worker]
                text = f"{task.work.name}() was stopped after its timeout_s={task.work.timeout_s:g} seconds."
                self.stop(worker, Failure("TaskTimeoutError", text), task)
        if spare := self.idle.surplus(now):
            self.throttle.shrink()
            for worker in spare:
                self._launcher.retire(worker)
        self.throttle.relax(now, is_idle=not self.waiting.count and not self.throttle.running())
