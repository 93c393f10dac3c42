"""Runs users' functions and methods inside Ray's workers."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from types import CoroutineType
from typing import Any, NoReturn

import ray

from skate import _engine
from skate._definitions import bind_method, load_interface
from skate._ray import errors
from skate._ray.cancelling import wake_when_cancelled
from skate._ray.deadlines import Deadline
from skate._ray.engine import RayEngine
from skate._ray.options import Work
from skate._ray.values import Packed
from skate._session import install_worker_engine
from skate._wire.calling import as_async_generator, as_generator, exactly, fill_in, gathered

Inputs = Sequence[Packed]


def start(archive: str) -> None:
    if not isinstance(_engine.current, RayEngine):
        install_worker_engine(RayEngine(archive, owns_connection=False))


class _Runner:
    def __init__(self) -> None:
        assert isinstance(_engine.current, RayEngine)
        self._engine, self._values = _engine.current, _engine.current.values

    def _find(self, work: Work) -> Callable[..., Any]:
        raise NotImplementedError

    def _begin(self, work: Work, arguments: Packed, inputs: Inputs) -> Callable[[], Any]:
        function, unpack = self._find(work), self._values.unpack
        args, kwargs = fill_in(unpack(arguments), list(map(unpack, inputs)))
        return lambda: function(*args, **kwargs)

    def _results(self, work: Work, value: Any) -> Any:
        pack = self._values.pack
        if work.returns == 0:
            return None
        if work.returns == 1 and not inspect.isgenerator(value):
            return pack(value, f"the result of {work.name}()", "result")
        parts = [pack(part, f"a result of {work.name}()", "result") for part in exactly(work.name, work.returns, value)]
        return parts[0] if work.returns == 1 else parts

    def _item(self, work: Work, item: Any) -> Packed:
        return self._values.pack(item, f"an item of {work.name}()", "item")

    def _fail(self, work: Work, error: BaseException) -> NoReturn:
        # These are how Ray cancels a call, and how it ends a worker whose task it will retry.
        if isinstance(error, KeyboardInterrupt | GeneratorExit) or "ray_terminate_msg" in vars(error):
            raise error
        raise errors.carry(self._values, work.name, error, work.retries(error)) from None

    def _run(self, work: Work, begin: Callable[[], Any]) -> Any:
        value = begin()
        return asyncio.run(value) if type(value) is CoroutineType else value

    def call(self, packed_work: bytes, arguments: Packed, inputs: Inputs) -> Any:
        work = Work.unpack(packed_work)
        try:
            return self._results(work, self._run(work, self._begin(work, arguments, inputs)))
        except BaseException as error:
            self._fail(work, error)

    def stream(self, packed_work: bytes, arguments: Packed, inputs: Inputs) -> Iterator[Packed]:
        work = Work.unpack(packed_work)
        try:
            value = self._run(work, self._begin(work, arguments, inputs))
            with contextlib.closing(as_generator(work.name, value)) as items:
                for item in items:
                    yield self._item(work, item)
        except BaseException as error:
            self._fail(work, error)


class Task(_Runner):
    def __init__(self, definition: Packed) -> None:
        super().__init__()
        self._definition = definition
        self._function: Callable[..., Any] | None = None
        wake_when_cancelled()

    def _find(self, work: Work) -> Callable[..., Any]:
        if self._function is None:
            self._function = self._values.unpack(self._definition)
        return self._function

    def call(self, packed_work: bytes, arguments: Packed, inputs: Inputs) -> Any:
        work = Work.unpack(packed_work)
        if work.timeout_s is None:
            return super().call(packed_work, arguments, inputs)
        with Deadline(work) as deadline:
            try:
                begin = self._begin(work, arguments, inputs)
                with deadline.running():
                    value = self._run(work, begin)
                return self._results(work, value)
            except BaseException as error:
                self._fail(work if deadline.may_retry else work._replace(retry_on=False), error)


class Actor(_Runner):
    def __init__(self, definition: Packed, pickled_interface: bytes, arguments: Packed, inputs: Inputs) -> None:
        super().__init__()
        self._engine.interface = interface = load_interface(pickled_interface)
        self._loop: asyncio.AbstractEventLoop | None = None
        unpack = self._values.unpack
        try:
            cls = unpack(definition)
            args, kwargs = fill_in(unpack(arguments), list(map(unpack, inputs)))
            self._instance = cls(*args, **kwargs)
        except _engine.ActorExit:
            ray.actor.exit_actor()
        except Exception as error:
            carrier = errors.carry(self._values, interface.constructor.name, error)
            errors.record_constructor_error(ray.get_runtime_context().get_actor_id(), carrier)
            raise carrier from None
        if interface.is_async:
            self._loop = asyncio.get_event_loop()

    def _find(self, work: Work) -> Callable[..., Any]:
        return bind_method(self._instance, work.method)

    def _fail(self, work: Work, error: BaseException) -> NoReturn:
        if isinstance(error, _engine.ActorExit):
            ray.actor.exit_actor()
        if isinstance(error, SystemExit | asyncio.CancelledError):
            raise error
        super()._fail(work, error)

    async def _run_async(self, work: Work, arguments: Packed, inputs: Inputs) -> Any:
        value = self._begin(work, arguments, inputs)()
        return await value if inspect.iscoroutine(value) else value

    async def call_async(self, packed_work: bytes, arguments: Packed, inputs: Inputs) -> Any:
        work = Work.unpack(packed_work)
        try:
            value = await self._run_async(work, arguments, inputs)
            return self._results(work, await gathered(value) if inspect.isasyncgen(value) else value)
        except BaseException as error:
            self._fail(work, error)

    async def stream_async(self, packed_work: bytes, arguments: Packed, inputs: Inputs) -> AsyncGenerator[Packed, None]:
        work = Work.unpack(packed_work)
        try:
            value = await self._run_async(work, arguments, inputs)
            async with contextlib.aclosing(as_async_generator(work.name, value)) as items:
                async for item in items:
                    yield self._item(work, item)
        except BaseException as error:
            self._fail(work, error)

    def close(self) -> None:
        instance = self._instance
        if hasattr(type(instance), "__ray_shutdown__") and inspect.iscoroutine(ending := instance.__ray_shutdown__()):
            if self._loop is not None and self._loop.is_running():
                asyncio.run_coroutine_threadsafe(ending, self._loop).result()
            else:
                asyncio.run(ending)
