"""Runs one task or actor call, and reports its outcome."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import os
import sys
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from time import monotonic
from types import CoroutineType
from typing import Any, NoReturn

from skate._client.payloads import Kept
from skate._engine import ActorExit, Kwargs
from skate._wire import messages as m
from skate._wire.calling import as_generator, exactly
from skate._wire.framing import FrameError
from skate._wire.tracebacks import format_traceback
from skate._worker import output
from skate._worker.engine import WorkerEngine
from skate._worker.failures import failure_of, is_retried
from skate._worker.running import Running

Finder = Callable[[], Callable[..., Any]]
"""Returns what to call. Whatever goes wrong in it is the call's error."""


class Calls:
    def __init__(self, engine: WorkerEngine) -> None:
        self.engine, self._payloads, self._link = engine, engine.payloads, engine.link
        self.is_leaving = False
        """The actor has asked to end, and starts nothing more."""

    def run(self, task: Running, run: m.Run, find: Finder) -> None:
        began = monotonic()
        kept: Kept = []
        self.engine.enter(task)
        try:
            function = find()
            args, kwargs = self.arguments(run)
            loaded = monotonic()
            if task.work.timeout_s is not None:
                self._link.send(m.Started(task.id))
            try:
                task.is_interruptible = True
                if task.is_cancelled:
                    raise KeyboardInterrupt
                value = function(*args, **kwargs)
                del args, kwargs
                if type(value) is CoroutineType:
                    import asyncio

                    value = asyncio.run(value)
                if task.work.returns == m.STREAMING:
                    self._stream(task, value)
                elif task.work.returns > 1 and inspect.isgenerator(value):
                    value = list(itertools.islice(value, task.work.returns + 1))
            finally:
                task.is_interruptible = False
            results = self.results(task.work, value, kept)
        except BaseException as error:
            self.fail(task, error, began)
        else:
            self.finish(task, m.Done(task.id, results, monotonic() - began, None, False, began, loaded - began))

    def arguments(self, run: m.Run) -> tuple[Sequence[Any], Kwargs]:
        if run.to_fetch is not None:
            inputs = self.engine.get(list(map(self.engine.adopt, run.to_fetch)), None)
            return self._payloads.unpack_arguments(run.args, inputs)
        if run.inputs:
            return self._payloads.unpack_arguments(run.args, list(map(self._payloads.unpack, run.inputs)))
        args, kwargs, _ = self._payloads.unpack(run.args)
        return args, kwargs

    def results(self, work: m.Work, value: Any, kept: Kept) -> list[m.Value]:
        pack = self._payloads.pack
        if work.returns <= 0:
            return []
        if work.returns == 1:
            if inspect.isgenerator(value):
                value = exactly(work.name, 1, value)[0]
            return [pack(value, kept, f"the result of {work.name}()", "result")]
        parts = exactly(work.name, work.returns, value)
        return [pack(part, kept, f"a result of {work.name}()", "result") for part in parts]

    def finish(self, task: Running, done: m.Done) -> None:
        output.flush()
        self.engine.report_imports()
        try:
            self._link.send(done)
        except FrameError as error:
            failure = m.Failure("RaySystemError", f"{task.work.name}(): {error}")
            self._link.send(m.Done(task.id, [], done.seconds, failure, began=done.began))
        self.engine.leave(task)

    def fail(self, task: Running, error: BaseException, began: float) -> None:
        if self._link.end is not None:
            _end_forked_child(error)
        if isinstance(error, SystemExit) and self.engine.actor is not None:
            self.leave(error)
            return
        kept: Kept = []
        if task.is_cancelled:
            failure, retry = m.Failure("TaskCancelledError", ""), False
        else:
            failure, retry = failure_of(error, task.work, self._payloads, kept), is_retried(error, task.work)
        self.finish(task, m.Done(task.id, [], monotonic() - began, failure, retry, began))

    def leave(self, error: SystemExit) -> None:
        self.is_leaving = True
        output.flush()
        if isinstance(error, ActorExit):
            self._link.send(m.Farewell("it called exit_actor().", may_restart=False))
        else:
            self._link.send(m.Farewell(f"it raised {error!r}.", may_restart=True))

    def publish(self, task: Running, index: int, item: object) -> None:
        kept: Kept = []
        value = self._payloads.pack(item, kept, f"an item of {task.work.name}()", "item")
        self._link.send(m.Yield(task.id, index, value))

    def _stream(self, task: Running, items: Any) -> None:
        generator = as_generator(task.work.name, items)
        news: SimpleQueue[None] = SimpleQueue()
        if task.work.backpressure:
            task.wake = lambda: news.put(None)
        with contextlib.closing(generator):
            for index in itertools.count():
                try:
                    self.publish(task, index, next(generator))
                except StopIteration:
                    return
                if is_ahead(task, index):
                    end_waiting = self.engine.begin_waiting()
                    while is_ahead(task, index):
                        news.get()
                    if end_waiting is not None:
                        end_waiting()
                if task.is_cancelled:
                    return


def _end_forked_child(error: BaseException) -> NoReturn:
    """A task forked, and the child has left the function by an exception. It exits as it would from a script."""
    code = error.code if isinstance(error, SystemExit) else format_traceback(error)
    if not isinstance(code, int | None):
        print(code, file=sys.stderr)
    output.flush()
    os._exit(code or 0 if isinstance(code, int | None) else 1)


def is_ahead(task: Running, index: int) -> bool:
    """Whether a generator that has just yielded this item must wait for its reader."""
    return 0 < task.work.backpressure <= index + 1 - task.consumed and not task.is_cancelled
