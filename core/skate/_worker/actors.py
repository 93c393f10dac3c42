"""Holds an actor's instance, and runs each of its calls on the right thread."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from skate._definitions import bind_method
from skate._wire import messages as m
from skate._worker import output
from skate._worker.calls import Calls, Finder
from skate._worker.running import Running, current

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

    from skate._worker.async_calls import EventLoop


class ActorHost:
    def __init__(self, become: m.Become, calls: Calls, prepare: Callable[[], None]) -> None:
        self._become, self._spec, self._calls, self._prepare = become, become.spec, calls, prepare
        self._engine = calls.engine
        self._instance: Any = None
        self._loops: dict[str, EventLoop] = {}
        self._pools: dict[str, ThreadPoolExecutor] = {}
        self._engine.actor = become
        output.set_label(self._spec.class_name)
        if self._spec.mode == "async":
            from skate._worker.async_calls import EventLoop

            self._loops = {group: EventLoop(calls, group) for group in self._spec.concurrency}
        elif self._spec.mode == "threaded":
            from concurrent.futures import ThreadPoolExecutor

            self._pools = {
                group: ThreadPoolExecutor(size, "skate-actor") for group, size in self._spec.concurrency.items()
            }

    def run(self, run: m.Run, work: m.Work) -> None:
        task = Running(run.id, work, self._spec.needs, run.placement)
        find: Finder = partial(bind_method, self._instance, work.method)
        if not work.method:
            self._engine.placement, find = run.placement, self._find_constructor
        if self._loops:
            self._loops[work.concurrency_group].add(task, run, find)
        elif self._pools and work.method:
            self._pools[work.concurrency_group].submit(self._run_in_pool, task, run, find)
        else:
            self._engine.main_task = task
            self._calls.run(task, run, find)
            self._engine.main_task = None

    def end_batch(self) -> None:
        for loop in self._loops.values():
            loop.start_added()

    def _run_in_pool(self, task: Running, run: m.Run, find: Finder) -> None:
        if not self._calls.is_leaving:
            current.set(task)
            self._calls.run(task, run, find)

    def _find_constructor(self) -> Callable[..., None]:
        self._prepare()
        cls = self._engine.payloads.unpack(self._become.cls)

        def construct(*args: Any, **kwargs: Any) -> None:
            self._instance = cls(*args, **kwargs)
            if cls.__repr__ is not object.__repr__:
                with contextlib.suppress(Exception):
                    output.set_label(repr(self._instance)[:100])

        return construct

    def close(self) -> None:
        instance, self._instance = self._instance, None
        if hasattr(type(instance), "__ray_shutdown__") and inspect.iscoroutine(ending := instance.__ray_shutdown__()):
            import asyncio

            asyncio.run_coroutine_threadsafe(ending, self._loops[""].loop).result()
