"""One run of a function or method, from its copied arguments to its results."""

from __future__ import annotations

import asyncio
import bdb
import contextlib
import inspect
import logging
import os
import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from skate._definitions import Parameters, Routine
from skate._engine import ActorExit, Args, Context, Kwargs
from skate._local.objects import Failure, Objects, Outcome, failure, snapshot
from skate._local.streams import Stream
from skate._refs import ObjectRef, until_ready
from skate._wire import ids
from skate._wire.pickling import Pickled
from skate.exceptions import RayTaskError, TaskCancelledError
from skate.util._failures import capture

logger = logging.getLogger("skate")

current: ContextVar[Call | None] = ContextVar("skate_local_call", default=None)


class Arguments:
    def __init__(self, objects: Objects, parameters: Parameters, args: Args, kwargs: Kwargs) -> None:
        self.inputs = [value for value in (*args, *kwargs.values()) if type(value) is ObjectRef]
        self._objects = objects
        what = f"the arguments of {parameters.name}()"
        self._pickled = snapshot((args, kwargs), what, lambda: parameters.label(args, kwargs))

    def load(self) -> tuple[Args, Kwargs]:
        args, kwargs = self._pickled.load()
        return tuple(map(self._fill, args)), {name: self._fill(value) for name, value in kwargs.items()}

    def _fill(self, value: object) -> object:
        return self._objects.value(value) if type(value) is ObjectRef else value


class Call:
    def __init__(
        self,
        objects: Objects,
        routine: Routine,
        arguments: Arguments,
        context: Context,
        retries: int,
        waits_for: Sequence[ObjectRef[Any]] = (),
    ) -> None:
        self.id = bytes.fromhex(context.task_id or "")
        self.routine = routine
        self.context = context
        self.started = False
        self.cancelled = False
        self.done = objects.create()
        """Resolves as soon as the results have, which may be before the code returns."""
        self.ready = objects.create()
        """Resolves once the arguments, and whatever else it waits for, have."""
        self.stream: Stream | None = None
        self.refs: list[ObjectRef[Any]] = []
        if isinstance(routine.returns, str):
            self.stream = Stream(objects, self.id, routine.options._generator_backpressure_num_objects)
        else:
            self.refs = [objects.create(id) for id in ids.result_ids(self.id, routine.returns)][: routine.returns]

        parent = current.get()
        self.parent = parent.id if parent else None
        self.caller = (parent.context.actor_id or parent.context.task_id) if parent else None
        # An actor's event loop must stay free, and a generator that waits for its consumer cannot share its thread.
        self.may_run_inline = not (parent and parent.loop) and routine.options._generator_backpressure_num_objects < 0
        self.is_inline = False
        self.loop: asyncio.AbstractEventLoop | None = None

        self._objects = objects
        self._arguments = arguments
        self._retries = retries
        self._attempt = 0
        self._task: asyncio.Task[Any] | None = None
        self._inputs = [*waits_for, *arguments.inputs]
        self._missing = len(self._inputs) + 1
        for ref in self._inputs:
            objects.on_ready(ref, self._count_input)
        self._count_input()

    @property
    def is_ready(self) -> bool:
        return self._objects.outcome(self.ready) is not None

    @property
    def is_done(self) -> bool:
        return self._objects.outcome(self.done) is not None

    def run(self, function: Callable[..., Any]) -> None:
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            asyncio.run(self.run_on_loop(function))
        else:
            with contextlib.suppress(StopIteration):
                self._execute(function).send(None)  # without a loop, it never suspends

    async def run_on_loop(self, function: Callable[..., Any]) -> None:
        self.loop, self._task = asyncio.get_running_loop(), asyncio.current_task()
        await self._execute(function)

    def take_retry(self) -> bool:
        """If a retry is left, spend it. Whatever the run before it goes on to do no longer counts."""
        if self._attempt == self._retries:
            return False
        self._attempt += 1
        return True

    def cancel(self) -> None:
        self.cancelled = True
        self.fail(failure(TaskCancelledError, f"{self.routine.name} was cancelled."))

    def fail(self, reason: Failure) -> None:
        """Give every result this error. A coroutine or generator stops at its next pause, and other code runs on."""
        with self._objects.lock:
            if self.is_done:
                return
            if self.stream:
                self.stream.add(reason)
            self._finish([reason] * len(self.refs), reason)
            if self.loop and self._task and not self.loop.is_closed():
                self.loop.call_soon_threadsafe(self._task.cancel)

    def _count_input(self) -> None:
        with self._objects.lock:
            self._missing -= 1
            if self._missing == 0:
                self._objects.resolve(self.ready, Pickled(None))

    async def _execute(self, function: Callable[..., Any]) -> None:
        for ref in self._inputs:
            if callable(outcome := self._objects.outcome(ref)):
                self.fail(outcome)
        token = current.set(self)
        try:
            while not self.is_done:
                self.started, attempt = True, self._attempt
                try:
                    args, kwargs = self._arguments.load()
                    result = function(*args, **kwargs)
                    if self.loop and inspect.iscoroutine(result):
                        result = await result
                    if attempt == self._attempt:
                        await self._deliver(result)
                    return
                except ActorExit:
                    raise
                except BaseException as error:
                    if _ends_the_program(error):
                        self.cancel()
                        raise
                    if attempt != self._attempt or self.is_done:
                        return
                    if not (self._is_retried(error) and self.take_retry()):
                        self.fail(_TaskFailure(self.routine.name, error))
        finally:
            current.reset(token)

    async def _deliver(self, result: Any) -> None:
        name, count = self.routine.name, len(self.refs)
        if self.stream:
            return await self._stream_out(self.stream, result)
        if count == 0:
            values = []
        elif count == 1 and not (inspect.isgenerator(result) or inspect.isasyncgen(result)):
            values = [result]
        elif inspect.isasyncgen(result):
            values = [value async for value in result]
        else:
            values = list(result)
        if len(values) != count:
            raise ValueError(f"{name} has num_returns={count}, but gave {len(values)} values.")
        self._finish([snapshot(value, f"the result of {name}()") for value in values], Pickled(None))

    async def _stream_out(self, stream: Stream, result: Any) -> None:
        index = 0
        async with contextlib.aclosing(result if inspect.isasyncgen(result) else _as_async(result)) as items:
            async for item in items:
                index += 1
                if index > stream.produced:  # a retry yields the earlier items again
                    stream.add(snapshot(item, f"an item of {self.routine.name}()"))
                if room := stream.room():
                    await until_ready(room) if self.loop else self._objects.block_on(room)
                if self.is_done:
                    break
        self._finish([], Pickled(None))

    def _finish(self, outcomes: Sequence[Outcome], summary: Outcome) -> None:
        with self._objects.lock:
            for ref, outcome in zip(self.refs, outcomes, strict=True):
                self._objects.resolve(ref, outcome)
            if self.stream:
                self.stream.end()
            self._objects.resolve(self.done, summary)

    def _is_retried(self, error: BaseException) -> bool:
        wanted = self.routine.options.retry_exceptions
        return wanted and isinstance(error, Exception) if isinstance(wanted, bool) else isinstance(error, tuple(wanted))


def in_background(function: Callable[..., object], *args: object) -> None:
    threading.Thread(target=function, args=args, name="skate-local", daemon=True).start()


async def _as_async(items: Any) -> Any:
    for item in items:
        yield item


def _ends_the_program(error: BaseException) -> bool:
    """Ctrl-C, and the debugger's `quit`, are meant for the driver whose thread the call has borrowed."""
    return isinstance(error, KeyboardInterrupt | bdb.BdbQuit) and threading.current_thread() is threading.main_thread()


class _TaskFailure:
    """The `Failure` of code that raised. It is logged if its refs are dropped unread."""

    def __init__(self, name: str, error: BaseException) -> None:
        self._is_unread = False
        self._name = name
        self._text, cause = capture(name, error)
        self._cause = Pickled(cause)
        self._is_unread = os.environ.get("RAY_IGNORE_UNHANDLED_ERRORS") != "1"

    def __call__(self) -> RayTaskError:
        self._is_unread = False
        return RayTaskError(self._name, self._text, self._cause.load()).as_instanceof_cause()

    def __del__(self) -> None:
        if self._is_unread:
            logger.warning(f"Unhandled error, whose ref was dropped before anything read it:\n{self._text}")
