"""Refs to values that may not exist yet, and generators of them."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Generator
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar

from skate import _engine
from skate.exceptions import RayError, RaySystemError

if TYPE_CHECKING:
    from concurrent.futures import Future

T_co = TypeVar("T_co", covariant=True)


class ObjectRef(Generic[T_co]):
    """A handle on a value in the cluster. The value lives as long as any process holds one."""

    # An engine makes one instance for each id, so identity is equality, and sets of refs work at the speed of C.
    __slots__ = ("__weakref__", "_engine", "_id", "_state", "_watched")
    __module__ = "skate"

    def __init__(self, id: bytes, engine: _engine.Engine, watched: bool = True) -> None:
        self._id = id
        self._engine = engine
        self._state: Any = None
        """The engine's own."""
        self._watched = watched

    def hex(self) -> str:
        return self._id.hex()

    def binary(self) -> bytes:
        return self._id

    def future(self) -> Future[T_co]:
        """Return a `concurrent.futures.Future` for the value. To stop the task, use `skate.cancel`."""
        from concurrent.futures import Future

        future: Future[T_co] = Future()

        turn = threading.Lock()  # whoever takes it tells the future's waiters: the value's arrival, or `cancel`

        def complete() -> None:
            if turn.acquire(blocking=False) and future.set_running_or_notify_cancel():
                try:
                    future.set_result(self._value())
                except BaseException as error:
                    future.set_exception(error)

        def let_go(done: Future[T_co]) -> None:
            withdrawals.pop()()  # a future keeps its callbacks, which must not keep the ref
            if turn.acquire(blocking=False):
                done.set_running_or_notify_cancel()

        run_later = _completer()
        withdrawals = [self._engine.on_ready(self, lambda: run_later(complete))]
        future.add_done_callback(let_go)
        return future

    def __await__(self) -> Generator[Any, None, T_co]:
        yield from until_ready(self).__await__()
        return self._value()

    def _value(self) -> T_co:
        try:
            value: T_co = self._engine.get([self], None)[0]
        except RayError as error:
            error.__traceback__ = None  # as in get()
            raise error
        return value

    def __repr__(self) -> str:
        return f"ObjectRef({self._id.hex()})"

    def __reduce__(self) -> tuple[Any, ...]:
        return adopt, (self._engine.export(self),)

    def __copy__(self) -> ObjectRef[T_co]:
        return self

    def __deepcopy__(self, memo: object) -> ObjectRef[T_co]:
        return self


def adopt(id: bytes) -> ObjectRef[Any]:
    if _engine.current is None:
        raise RaySystemError("Cannot unpickle an ObjectRef or actor handle: Skate is not running in this process.")
    return _engine.current.adopt(id)


async def until_ready(ref: ObjectRef[Any]) -> None:
    import asyncio

    loop = asyncio.get_running_loop()
    ready = asyncio.Event()

    def wake() -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(ready.set)

    withdraw = ref._engine.on_ready(ref, wake)
    try:
        await ready.wait()
    finally:
        withdraw()


_completions: dict[int, SimpleQueue[Callable[[], None]]] = {}
"""By process id, because a forked child has no threads."""


def _completer() -> Callable[[Callable[[], None]], None]:
    """Futures are completed on a thread of their own, since unpickling and done-callbacks are users' code."""
    fresh: SimpleQueue[Callable[[], None]] = SimpleQueue()
    queue = _completions.setdefault(os.getpid(), fresh)

    def serve() -> None:
        while True:
            queue.get()()

    if queue is fresh:
        threading.Thread(target=serve, name="skate-futures", daemon=True).start()
    return queue.put


class ObjectRefGenerator(Generic[T_co]):
    """The items of a generator task, as refs, while it runs. An exception arrives through the last of them."""

    __module__ = "skate"

    def __init__(self, stream: _engine.Stream) -> None:
        self._stream = stream

    def __iter__(self) -> ObjectRefGenerator[T_co]:
        return self

    def __next__(self) -> ObjectRef[T_co]:
        if (ref := self._stream.take()) is None:
            raise StopIteration
        return ref

    def __aiter__(self) -> ObjectRefGenerator[T_co]:
        return self

    async def __anext__(self) -> ObjectRef[T_co]:
        while not self._is_ready(upcoming := self._stream.peek()):
            await until_ready(upcoming)
        if (ref := self._stream.take()) is None:
            raise StopAsyncIteration
        return ref

    def completed(self) -> ObjectRef[None]:
        """A ref that resolves when the task ends. It raises if the task's process or actor was lost."""
        return self._stream.completed

    def next_ready(self) -> bool:
        """Whether `next` would return a ref without waiting."""
        return self._is_ready(self._stream.peek()) and not self.is_finished()

    def is_finished(self) -> bool:
        """Whether the task has ended and every item has been taken."""
        return self._stream.is_finished()

    @staticmethod
    def _is_ready(ref: ObjectRef[Any]) -> bool:
        return bool(ref._engine.wait([ref], 1, 0, fetch=False))

    def __reduce__(self) -> NoReturn:
        raise TypeError("An ObjectRefGenerator cannot leave the process that made it. Pass the refs that it yields.")
