"""An actor: its instance, and the order that its calls run in."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
from collections import deque
from collections.abc import Callable
from typing import Any

from skate._definitions import Code, Interface, Routine, bind_method
from skate._engine import ActorExit, Context
from skate._local.calls import Arguments, Call, in_background
from skate._local.objects import Objects, failure
from skate._options import Options
from skate._refs import ObjectRef
from skate._wire import ids
from skate._wire.pickling import Pickled
from skate.exceptions import ActorDiedError, RayError, RayTaskError


class _Life:
    """From one run of the constructor to the next death."""

    def __init__(self, constructor: Call, limits: dict[str, int], is_async: bool) -> None:
        self.constructor: Call | None = constructor
        """None once it has succeeded."""
        self.instance: object = None
        self.running: dict[str, set[Call]] = {group: set() for group in limits}
        self.loop = asyncio.new_event_loop() if is_async else None
        if self.loop:
            in_background(_serve, self.loop)


class Actor:
    def __init__(
        self,
        objects: Objects,
        code: Code,
        options: Options,
        interface: Interface,
        arguments: Arguments,
        context: Context,
        waits_for: list[ObjectRef[Any]],
    ) -> None:
        self.id = bytes.fromhex(context.actor_id or "")
        self.interface = interface
        self.context = context
        self.death: ObjectRef[str] = objects.create(ids.death_id(self.id))
        self._objects = objects
        self._class = code.target
        self._constructor = Routine(code, interface.constructor, Options())
        self._arguments: Arguments | None = arguments
        self._waits_for = waits_for
        self._restarts = options.max_restarts
        self._limits = {"": options.max_concurrency or (1000 if interface.is_async else 1)} | options.concurrency_groups
        self._is_serial = self._limits == {"": 1} and not interface.is_async
        self._queues: dict[tuple[str | None, str], deque[Call]] = {}
        """By caller and concurrency group."""
        self._life: _Life | None = None
        self._refusal: Callable[..., Any] | None = None

    def start(self, handle: ObjectRef[Any] | None = None) -> None:
        """Run the constructor: the first time on the creator's thread if possible, and keeping its `handle` alive."""
        with self._objects.lock:
            if self._arguments is None:
                return
            context = dataclasses.replace(self.context, task_id=self._objects.mint().hex())
            call = Call(self._objects, self._constructor, self._arguments, context, 0, self._waits_for)
            life = self._life = _Life(call, self._limits, self.interface.is_async)
            self._objects.on_ready(call.done, functools.partial(self._constructed, life))
            self._objects.on_ready(call.done, lambda: handle)
            construct = functools.partial(self._construct, life)
            call.is_inline = handle is not None and call.is_ready and call.may_run_inline and life.loop is None
            if not call.is_inline:
                self._objects.on_ready(call.ready, functools.partial(self._launch, life, call, construct))
                return
        self._run(life, call, construct)

    def submit(self, call: Call) -> None:
        with self._objects.lock:
            if self._refusal:
                return call.fail(self._refusal(may_have_started=False))
            self._queues.setdefault(_queue_of(call), deque()).append(call)
            if not call.is_ready:
                self._objects.on_ready(call.ready, self._dispatch)
                self._objects.on_ready(call.done, self._dispatch)
            life = self._life
            call.is_inline = self._dispatch(keep=call if self._is_serial and call.may_run_inline else None)
        if life and call.is_inline:
            self._run(life, call, _method(life, call))

    def die(
        self,
        reason: str,
        may_restart: bool = False,
        kind: type[RayError] = ActorDiedError,
        cause: BaseException | None = None,
    ) -> None:
        with self._objects.lock:
            if self._refusal:
                return
            text = f"The actor {self.interface.class_name} died: {reason}"
            refusal = functools.partial(failure, kind, text, cause=cause)
            restarts = may_restart and self._restarts != 0
            life, self._life = self._life, None
            if not restarts:
                self._refusal, self._arguments = refusal, None
            if life:
                for call in sorted(set().union(*life.running.values()), key=lambda call: call.id, reverse=True):
                    if restarts and not call.is_done and call.take_retry():
                        self._queues.setdefault(_queue_of(call), deque()).appendleft(call)
                    else:
                        call.fail(refusal(may_have_started=True))
                if life.constructor:
                    life.constructor.fail(refusal())
                if life.loop:
                    life.loop.call_soon_threadsafe(life.loop.stop)
            if restarts:
                self._restarts -= 1
                self.context = dataclasses.replace(self.context, actor_restarted=True)
                return self.start()
            queues, self._queues = self._queues, {}
            for queue in queues.values():
                for call in queue:
                    call.fail(refusal(may_have_started=call.started))
            self._objects.resolve(self.death, Pickled(text))

    def _construct(self, life: _Life, /, *args: Any, **kwargs: Any) -> None:
        life.instance = self._class(*args, **kwargs)

    def _constructed(self, life: _Life) -> None:
        if life is not self._life or life.constructor is None:
            return
        if callable(outcome := self._objects.outcome(life.constructor.done)):
            error = outcome()
            self.die(f"its constructor failed.\n{error}", cause=error if isinstance(error, RayTaskError) else None)
        else:
            life.constructor = None
            self._dispatch()

    def _dispatch(self, keep: Call | None = None) -> bool:
        """Start every call that can start, except `keep`. Return whether that one is now the caller's to run."""
        kept = False
        with self._objects.lock:
            while (life := self._life) and not life.constructor and (call := self._take_next(life)):
                life.running[call.routine.options.concurrency_group].add(call)
                if call is keep:
                    kept = True
                else:
                    self._launch(life, call, _method(life, call))
        return kept

    def _take_next(self, life: _Life) -> Call | None:
        heads = [
            queue[0]
            for (_, group), queue in self._queues.items()
            if len(life.running[group]) < self._limits[group] and (queue[0].is_ready or queue[0].is_done)
        ]
        if call := min(heads, key=lambda call: call.id, default=None):
            queue = self._queues[_queue_of(call)]
            queue.popleft()
            if not queue:
                del self._queues[_queue_of(call)]
        return call

    def _launch(self, life: _Life, call: Call, function: Callable[..., Any]) -> None:
        if life is not self._life:
            return
        call.context = dataclasses.replace(call.context, actor_restarted=self.context.actor_restarted)
        if life.loop:
            asyncio.run_coroutine_threadsafe(self._run_on_loop(life, call, function), life.loop)
        else:
            in_background(self._run, life, call, function)

    def _run(self, life: _Life, call: Call, function: Callable[..., Any]) -> None:
        try:
            call.run(function)
        except ActorExit:
            self.die("it called exit_actor().")
        finally:
            self._release(life, call)

    async def _run_on_loop(self, life: _Life, call: Call, function: Callable[..., Any]) -> None:
        try:
            await call.run_on_loop(function)
        except ActorExit:
            self.die("it called exit_actor().")
        finally:
            self._release(life, call)

    def _release(self, life: _Life, call: Call) -> None:
        with self._objects.lock:
            life.running[call.routine.options.concurrency_group].discard(call)
            self._dispatch()


def _queue_of(call: Call) -> tuple[str | None, str]:
    return call.caller, call.routine.options.concurrency_group


def _method(life: _Life, call: Call) -> Callable[..., Any]:
    return bind_method(life.instance, str(call.routine.target))


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    asyncio.set_event_loop(loop)
    loop.run_forever()
    for task in (tasks := asyncio.all_tasks(loop)):
        task.cancel()
    loop.run_until_complete(asyncio.gather(*tasks, return_exceptions=True))
    loop.close()
