"""Event loops on threads of their own, and tasks that nobody awaits."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import signal
import threading
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

logger = logging.getLogger("skate.serve")

_tasks: set[asyncio.Task[Any]] = set()


def start_loop(name: str) -> asyncio.AbstractEventLoop:
    import uvloop

    loop: asyncio.AbstractEventLoop = uvloop.new_event_loop()
    threading.Thread(target=_run, args=(loop,), name=name, daemon=True).start()
    return loop


def _run(loop: asyncio.AbstractEventLoop) -> None:
    asyncio.set_event_loop(loop)
    loop.run_forever()


def run_on(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> T:
    """Wait, on another thread, for `work` to run on `loop`."""
    return asyncio.run_coroutine_threadsafe(work, loop).result()


def spawn(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Start a task that belongs to no request. It is kept until it ends, and its failure is logged."""
    task = contextvars.Context().run(asyncio.get_running_loop().create_task, work)
    _tasks.add(task)
    task.add_done_callback(_forget)
    return task


def _forget(task: asyncio.Task[Any]) -> None:
    _tasks.discard(task)
    if not task.cancelled() and (error := task.exception()):
        logger.error("A task of Serve failed.", exc_info=error)


async def as_coroutine(awaitable: Awaitable[T]) -> T:
    return await awaitable


async def first(*awaitables: Awaitable[Any]) -> tuple[int, Any]:
    """The position and result of whichever ends first. The others are cancelled."""
    tasks = [asyncio.create_task(as_coroutine(awaitable)) for awaitable in awaitables]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        position = next(position for position, task in enumerate(tasks) if task.done())
        return position, tasks[position].result()
    finally:
        for task in tasks:
            if not task.cancel() and not task.cancelled():
                task.exception()


def on_sigterm(leave: Callable[[], object]) -> None:
    """Have SIGTERM call `leave` on a new thread, where it may block."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=leave, daemon=True).start())
