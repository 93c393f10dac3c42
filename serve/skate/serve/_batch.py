"""`@serve.batch`: gathers concurrent calls into one."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping, Set
from typing import Any

import msgspec

from skate.serve import _batch_room
from skate.serve._loops import spawn
from skate.serve._methods import base_named, class_name
from skate.serve._parsing import Amount, PositiveCount, parse
from skate.serve.context import RequestContext, get_multiplexed_model_id, this_request
from skate.serve.exceptions import RayServeException

_BUFFERED_ITEMS = 64
"""How far a streaming batch may run ahead of its slowest caller."""


class _Options(msgspec.Struct):
    max_batch_size: PositiveCount
    batch_wait_timeout_s: Amount
    max_concurrent_batches: PositiveCount
    isolate_errors: bool


def batch(
    function: Callable[..., Any] | None = None,
    /,
    max_batch_size: int = 10,
    batch_wait_timeout_s: float = 0.01,
    max_concurrent_batches: int = 1,
    *,
    isolate_errors: bool = False,
) -> Any:
    """Make an async function of lists into one of single items.

    It returns one result for each item. An exception among them is raised to that item's caller alone. With
    `isolate_errors`, a batch that raises is run again in halves until the items to blame are found.
    """
    given = {name: value for name, value in locals().items() if name != "function"}
    options = parse(_Options, given, "options of serve.batch")
    if function is None:
        return functools.partial(batch, **given)
    is_stream = inspect.isasyncgenfunction(function)
    if not (is_stream or inspect.iscoroutinefunction(function)):
        raise TypeError(f"serve.batch takes an `async def` function or method, and options by name, not {function!r}.")
    if is_stream and isolate_errors:
        raise ValueError("isolate_errors cannot run a generator again. Yield an exception in the item's place instead.")
    batcher = _Batcher(function, options)

    async def call(*args: Any, **kwargs: Any) -> Any:
        with batcher.join(args, kwargs) as member:
            return _unwrap(await member.next())

    async def stream(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        with batcher.join(args, kwargs) as member:
            while (item := await member.next()) is not StopIteration:
                yield _unwrap(item)

    wrapper: Any = functools.wraps(function)(stream if is_stream else call)
    wrapper.set_max_batch_size = functools.partial(batcher.set, "max_batch_size")
    wrapper.set_batch_wait_timeout_s = functools.partial(batcher.set, "batch_wait_timeout_s")
    return wrapper


def _unwrap(result: Any) -> Any:
    if isinstance(result, BaseException):
        raise result
    return result


class _Member:
    """One call, for the length of a `with` block."""

    def __init__(self, queue: _Queue, arguments: dict[str, Any]) -> None:
        self._queue, self.arguments = queue, arguments
        self.kind = get_multiplexed_model_id(), tuple(arguments)
        """Calls share a batch only if they want the same model, and give the same parameters."""
        self.request = this_request.get()
        self.arrived_at = time.monotonic()
        self.results: asyncio.Queue[Any] = asyncio.Queue(_BUFFERED_ITEMS)
        self.next = self.results.get
        self.batch: _Batch | None = None
        self.has_left = False

    def __enter__(self) -> _Member:
        self._queue.add(self)
        return self

    def __exit__(self, *exception: object) -> None:
        self.has_left = True
        while not self.results.empty():  # its batch may be waiting for room
            self.results.get_nowait()
        if self.batch is None:
            self._queue.remove(self)
        else:
            self.batch.on_left()
            self.batch = None


class _Batch:
    def __init__(self, function: Callable[..., Any], members: list[_Member], isolates: bool) -> None:
        self._function, self._present, self._isolates = function, len(members), isolates
        for member in members:
            member.batch = self
        self.task = spawn(self._run(members))

    def on_left(self) -> None:
        self._present -= 1
        if not self._present:
            self.task.cancel()

    async def _run(self, members: list[_Member]) -> None:
        if request := members[0].request:  # a context of its own, so that no one request's end cancels its calls
            this_request.set(RequestContext(request.id, request.model_id))
        await self._attempt(members)

    async def _attempt(self, members: list[_Member]) -> None:
        if not (members := [member for member in members if not member.has_left]):
            return
        try:
            outcome: Any = self._function(
                {name: [one.arguments[name] for one in members] for name in members[0].arguments}
            )
            if inspect.isasyncgen(outcome):
                async with contextlib.aclosing(outcome):
                    async for results in outcome:
                        await self._share(members, results)
                        await asyncio.sleep(0)  # lets the callers send what they have
                await self._share(members, [StopIteration] * len(members))
            else:
                await self._share(members, await outcome)
        except BaseException as error:
            if not self._present:
                return
            if self._isolates and len(members) > 1:
                await self._attempt(members[: len(members) // 2])
                await self._attempt(members[len(members) // 2 :])
            else:
                await self._share(members, [error] * len(members))

    async def _share(self, members: list[_Member], results: Any) -> None:
        # A set has no order, and iterating over a mapping or a table gives its keys or columns.
        is_sequence = not (isinstance(results, str | bytes | Mapping | Set) or hasattr(results, "columns"))
        if not is_sequence or not hasattr(results, "__len__") or len(results) != len(members):
            found = f"{type(results).__name__}" + (f" of {len(results)}" if hasattr(results, "__len__") else "")
            raise RayServeException(f"A batch of {len(members)} needs a sequence of as many results, not a {found}.")
        for member, result in zip(members, results, strict=True):
            if not member.has_left:
                await member.results.put(result)


class _Queue:
    """The calls that wait for one instance's method."""

    def __init__(self, function: Callable[..., Any], options: _Options, on_idle: Callable[[], object]) -> None:
        self._function, self._options, self._on_idle = function, options, on_idle
        self._lanes: dict[object, deque[_Member]] = {}
        self._running = 0
        self._timer: asyncio.Handle | None = None

    def add(self, member: _Member) -> None:
        lane = self._lanes.setdefault(member.kind, deque())
        lane.append(member)
        if len(lane) in (1, self._options.max_batch_size):
            self._look_in(0)

    def remove(self, member: _Member) -> None:
        self._lanes[member.kind].remove(member)
        if not self._lanes[member.kind]:
            del self._lanes[member.kind]
            self._look_in(0)

    def _look_in(self, delay_s: float) -> None:
        """Even a delay of 0 lets the calls of this turn of the loop join first."""
        if self._timer is not None:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(delay_s, self._start_batches)

    def _start_batches(self) -> None:
        options = self._options
        while self._lanes and self._running < options.max_concurrent_batches:
            cutoff = time.monotonic() - options.batch_wait_timeout_s
            lanes = sorted(self._lanes.values(), key=lambda lane: lane[0].arrived_at)
            due = (lane for lane in lanes if lane[0].arrived_at <= cutoff or len(lane) >= options.max_batch_size)
            if (lane := next(due, None)) is None:
                return self._look_in(lanes[0][0].arrived_at - cutoff)
            members = [lane.popleft() for _ in range(min(len(lane), options.max_batch_size))]
            if not lane:
                del self._lanes[members[0].kind]
            self._running += 1
            _Batch(self._function, members, options.isolate_errors).task.add_done_callback(self._on_batch_done)
        if not self._lanes and not self._running:
            self._on_idle()

    def _on_batch_done(self, task: object) -> None:
        self._running -= 1
        self._look_in(0)


class _Batcher:
    """Has a queue for each instance that is being called, and so nothing that cannot be pickled while none is."""

    def __init__(self, function: Callable[..., Any], options: _Options) -> None:
        self._function, self._options = function, options
        self._signature = inspect.signature(function)
        parameters = self._signature.parameters
        if any(one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD) for one in parameters.values()):
            raise TypeError(f"{function.__name__} cannot be batched with *args or **kwargs. Name each parameter.")
        self._first, self._class_name = next(iter(parameters), ""), class_name(function)
        self._queues: dict[tuple[int, object], _Queue] = {}

    def set(self, name: str, value: object) -> None:
        parse(_Options, msgspec.structs.asdict(self._options) | {name: value}, "options of serve.batch")
        setattr(self._options, name, value)
        self._ask_for_room()

    def join(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Member:
        arguments = self._signature.bind(*args, **kwargs).arguments
        owner = {self._first: arguments.pop(self._first)} if self._is_method_call(args) else {}
        key = id(owner.get(self._first)), asyncio.get_running_loop()
        if (queue := self._queues.get(key)) is None:
            self._ask_for_room()
            queue = _Queue(functools.partial(self._call, owner), self._options, lambda: self._queues.pop(key, None))
            self._queues[key] = queue
        return _Member(queue, arguments)

    def _is_method_call(self, args: tuple[Any, ...]) -> bool:
        if self._first in ("self", "cls"):
            return True
        if not (self._class_name and args):
            return False
        base = base_named(args[0] if isinstance(args[0], type) else type(args[0]), self._class_name)
        return base is not None and not isinstance(vars(base).get(self._function.__name__), staticmethod)

    def _ask_for_room(self) -> None:
        options = self._options
        _batch_room.ask(self._function.__qualname__, options.max_batch_size * options.max_concurrent_batches)

    def _call(self, owner: dict[str, Any], lists: dict[str, list[Any]]) -> Any:
        bound = inspect.BoundArguments(self._signature, owner | lists)
        return self._function(*bound.args, **bound.kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_queues": {}}
