"""The user's function or instance, and the threads that its synchronous parts run on. Its loop is the replica's."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import inspect
import pickle
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

from skate._common.text import suggest
from skate.serve import context
from skate.serve._deployment import ASGI_APP
from skate.serve.exceptions import RayServeException

_HOOKS = ("check_health", "reconfigure")
_END = object()


class Method:
    __slots__ = ("function", "is_async", "name", "takes_arguments")

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.name, self.function = name, function
        self.is_async = _is_async(function)
        self.takes_arguments = True
        with contextlib.suppress(ValueError):  # one written in C may have no signature
            self.takes_arguments = bool(inspect.signature(function).parameters)


class Servable:
    def __init__(self, name: str, threads: int) -> None:
        self._name, self.threads = name, threads
        self._pool = ThreadPoolExecutor(threads, "skate-serve-call")
        self._hook_pool = ThreadPoolExecutor(len(_HOOKS), "skate-serve-hook")
        """Apart, so that requests cannot hold up a health check."""
        self._methods: dict[str, Method] = {}
        self._user_config: bytes | None = None
        self._lifespan = contextlib.AsyncExitStack()
        self._is_function = False
        self.object: Any = None
        self.app: Any = None
        """Its ASGI app, if it is an ingress."""
        self.app_state: dict[str, Any] = {}
        self.abandoned = 0
        """How many threads are still running a request that has been cancelled."""

    async def construct(self, definition: bytes) -> None:
        target, args, kwargs = pickle.loads(definition)
        self._is_function = not inspect.isclass(target)
        if self._is_function:
            self.object = target
        elif inspect.iscoroutinefunction(target.__init__):
            self.object = target.__new__(target)
            await self.object.__init__(*args, **kwargs)
        else:
            self.object = target(*args, **kwargs)
        context.get_replica_context().servable_object = self.object
        if (app := getattr(target, ASGI_APP, None)) is not None:
            from skate.serve._replica import ingress

            self.app = ingress.prepare(app[0], self.object)
            await self._lifespan.enter_async_context(ingress.lifespan(self.app, self.app_state))

    @property
    def is_synchronous(self) -> bool:
        """Whether every request needs one of its threads."""
        if self._is_function:
            return not _is_async(self.object)
        members = (member for cls in type(self.object).__mro__ for member in vars(cls).values())
        return self.app is None and not any(map(_is_async, filter(inspect.isfunction, members)))

    async def configure(self, user_config: bytes | None) -> None:
        if user_config != self._user_config:
            if user_config is None:
                raise RayServeException("It has been given a user_config, and only a new replica can have none.")
            self._user_config = user_config  # even if it fails, since it may have been half applied
            await self._call_hook("reconfigure", pickle.loads(user_config))

    async def check_health(self) -> None:
        await self._call_hook("check_health")

    async def close(self) -> None:
        await self._lifespan.aclose()
        if not self._is_function and (finalizer := getattr(self.object, "__del__", None)):
            with contextlib.suppress(TypeError):  # so that it runs once
                type(self.object).__del__ = lambda _: None
            if inspect.isawaitable(ending := finalizer()):
                await ending

    def method(self, name: str) -> Method:
        if (found := self._methods.get(name)) is None:
            function = self.object if self._is_function and name == "__call__" else getattr(self.object, name, None)
            if not callable(function):
                names = [name for name in dir(type(self.object)) if not name.startswith("_")]
                raise RayServeException(f"The deployment {self._name!r} has no method {name!r}. {suggest(name, names)}")
            found = self._methods[name] = Method(name, function)
        return found

    async def call(self, method: Method, args: Any, kwargs: Any, pool: Executor | None = None) -> Any:
        if method.is_async:
            result = method.function(*args, **kwargs)
        else:
            result = await self._in_thread(functools.partial(method.function, *args, **kwargs), pool)
        return await result if inspect.iscoroutine(result) else result

    async def iterate(self, items: Any) -> AsyncGenerator[Any, None]:
        """Go through a generator of either kind, and close it however that ends."""
        if inspect.isasyncgen(items):
            async with contextlib.aclosing(items):
                async for item in items:
                    yield item
        else:
            with contextlib.closing(items):
                while (item := await self._in_thread(functools.partial(next, items, _END))) is not _END:
                    yield item

    async def _call_hook(self, name: str, *args: Any) -> None:
        if not self._is_function and hasattr(self.object, name):
            await self.call(self.method(name), args, {}, self._hook_pool)

    async def _in_thread(self, function: Callable[[], Any], pool: Executor | None = None) -> Any:
        future = (pool or self._pool).submit(contextvars.copy_context().run, _without_stop_iteration, function)
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            if pool is None and not future.cancel():  # a thread cannot be stopped, so its request keeps its place
                self.abandoned += 1
                await asyncio.gather(asyncio.wrap_future(future), return_exceptions=True)
                self.abandoned -= 1
            raise


def is_generator(value: object) -> bool:
    return inspect.isgenerator(value) or inspect.isasyncgen(value)


def _is_async(function: object) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)


def _without_stop_iteration(function: Callable[[], Any]) -> Any:
    """An asyncio future cannot hold one, and would never complete."""
    try:
        return function()
    except StopIteration as error:
        raise RuntimeError("The deployment raised StopIteration.") from error
