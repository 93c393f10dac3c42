"""Runs an async actor's calls, on an event loop that has a thread to itself."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import itertools
import threading
from time import monotonic
from typing import Any

from skate._client.payloads import Kept
from skate._wire import messages as m
from skate._wire.calling import as_async_generator, gathered
from skate._worker.calls import Calls, Finder, is_ahead
from skate._worker.running import Running, current

Job = tuple[Running, m.Run, Finder]


class EventLoop:
    def __init__(self, calls: Calls, name: str) -> None:
        self._calls = calls
        self.loop = asyncio.new_event_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        self._unstarted: list[Job] = []
        threading.Thread(target=self._serve, name=f"skate-async-{name}", daemon=True).start()

    def add(self, task: Running, run: m.Run, find: Finder) -> None:
        self._unstarted.append((task, run, find))

    def start_added(self) -> None:
        """A batch costs the loop one wake-up."""
        if self._unstarted:
            jobs, self._unstarted = self._unstarted, []
            self.loop.call_soon_threadsafe(self._start, jobs)

    def _serve(self) -> None:
        asyncio.set_event_loop(self.loop)
        while True:
            try:
                self.loop.run_forever()
            except SystemExit as error:  # from a task that the actor started itself
                self._calls.leave(error)
            except KeyboardInterrupt:
                pass

    def _start(self, jobs: list[Job]) -> None:
        for job in jobs:
            self._tasks.add(self.loop.create_task(self._run(*job)))

    async def _run(self, task: Running, run: m.Run, find: Finder) -> None:
        calls, began, handle = self._calls, monotonic(), asyncio.current_task()
        assert handle is not None
        if calls.is_leaving:
            return
        current.set(task)
        kept: Kept = []
        task.interrupt = lambda: self.loop.call_soon_threadsafe(handle.cancel)
        calls.engine.enter(task)
        try:
            if task.is_cancelled:
                raise asyncio.CancelledError
            args, kwargs = calls.arguments(run)
            loaded = monotonic()
            value = find()(*args, **kwargs)
            del args, kwargs
            if inspect.iscoroutine(value):
                value = await value
            if task.work.returns == m.STREAMING:
                await self._stream(task, value)
            elif inspect.isasyncgen(value) and task.work.returns:
                value = await gathered(value)
            results = calls.results(task.work, value, kept)
        except BaseException as error:
            calls.fail(task, error, began)
        else:
            calls.finish(task, m.Done(task.id, results, monotonic() - began, None, False, began, loaded - began))
        finally:
            task.interrupt = task.wake = None
            self._tasks.discard(handle)

    async def _stream(self, task: Running, items: Any) -> None:
        news = asyncio.Event()
        if task.work.backpressure:
            task.wake = lambda: self.loop.call_soon_threadsafe(news.set)
        async with contextlib.aclosing(as_async_generator(task.work.name, items)) as generator:
            for index in itertools.count():
                try:
                    self._calls.publish(task, index, await anext(generator))
                except StopAsyncIteration:
                    return
                while is_ahead(task, index):
                    await news.wait()
                    news.clear()
                if task.is_cancelled:
                    return
