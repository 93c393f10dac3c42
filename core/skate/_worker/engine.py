"""The engine that a worker's tasks see."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import socket
import sys
from collections import OrderedDict
from collections.abc import Callable
from functools import partial

from skate._client.engine import ClientEngine
from skate._client.waiting import Ref
from skate._definitions import Interface, load_interface
from skate._engine import Context
from skate._wire import messages as m
from skate._wire.ids import task_of
from skate._wire.launch import Setup
from skate._worker.running import Running, current

_EARLY_CANCELS_KEPT = 10_000


class WorkerEngine(ClientEngine):
    def __init__(self, connection: socket.socket, setup: Setup, store: tuple[int, int]) -> None:
        super().__init__(connection, setup.welcome, store, setup.env)
        self.setup = setup
        self.actor: m.Become | None = None
        self.placement: m.Placement | None = None
        """The actor's."""
        self.main_task: Running | None = None
        """What the main thread is running. Threads that it starts count as part of it."""
        self._running: dict[bytes, Running] = {}
        self._cancelled_early: OrderedDict[bytes, None] = OrderedDict()
        self.start()

    def enter(self, task: Running) -> None:
        self._running[task.id] = task
        if task.id in self._cancelled_early:
            task.is_cancelled = True

    def leave(self, task: Running) -> None:
        del self._running[task.id]

    def on_order(self, order: m.Interrupt | m.Consumed) -> None:
        if isinstance(order, m.Interrupt):  # it can overtake the task, which comes by the other socket
            self._cancelled_early[order.task] = None
            if len(self._cancelled_early) > _EARLY_CANCELS_KEPT:
                self._cancelled_early.popitem(last=False)
        if (task := self._running.get(order.task)) is None:
            return
        if isinstance(order, m.Consumed):
            task.consumed = max(task.consumed, order.count)
        else:
            task.is_cancelled = True
            if (interrupt := task.interrupt) is not None:
                interrupt()
        if (wake := task.wake) is not None:
            wake()

    def before_call(self) -> bytes | None:
        task = current.get() or self.main_task
        return None if task is None else task.id

    current_task = before_call

    def begin_waiting(self) -> Callable[[], None] | None:
        """A task lends its CPUs while it waits. An actor keeps them."""
        if (task := self.main_task) is None or self.actor is not None:
            return None
        self._count_wait(task, 1)
        return partial(self._count_wait, task, -1)

    def _count_wait(self, task: Running, change: int) -> None:
        with self.link.lock:
            task.waits += change
            if task.waits == max(change, 0) and task is self.main_task:
                self.link.send(m.Blocked(task.id, change > 0))

    def explain_end(self) -> m.Failure:
        if sys.platform != "linux":  # there the fork server adopts what this started, and ends it with more care
            with contextlib.suppress(OSError):
                os.killpg(0, 9)
        os._exit(1)

    def current_actor(self) -> tuple[Ref, Interface] | None:
        if self.actor is None:
            return None
        return self.adopt(self.actor.actor), load_interface(self.actor.spec.interface)

    def context(self) -> Context:
        task, actor = current.get() or self.main_task, self.actor
        needs = actor.spec.needs if actor is not None else m.Needs() if task is None else task.needs
        placement = self.placement if task is None else task.placement
        return dataclasses.replace(
            super().context(),
            task_id=None if task is None else task_of(task.id).hex(),
            task_name=None if task is None else task.work.name,
            cancelled=task is not None and task.is_cancelled,
            resources={name: amount / m.UNITS for name, amount in needs.resources},
            gpus=self.setup.gpus or (),
            placement_group=None if placement is None else placement.group,
            captures_children=placement is not None and placement.capture_children,
            actor_id=None if actor is None else actor.actor.hex(),
            actor_name=None if actor is None else actor.spec.name,
            actor_restarted=actor is not None and actor.restarted,
        )

    def shutdown(self) -> None:
        """A worker's life is its node's to end."""
