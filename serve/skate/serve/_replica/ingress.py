"""Readies a user's ASGI app to run in a replica."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import sys
import types
from collections.abc import AsyncIterator, Iterator
from typing import Any

from starlette.applications import Starlette
from starlette.responses import PlainTextResponse

from skate.serve._internals import unknown_internals
from skate.serve._loops import spawn
from skate.serve._methods import base_named, class_name
from skate.serve._replica.replies import UNAVAILABLE
from skate.serve.exceptions import RayServeException


def prepare(app: Any, instance: object) -> Any:
    if inspect.isfunction(app) and not inspect.signature(app).parameters:
        app = app()
    if isinstance(app, Starlette):
        app.debug = False  # which would put tracebacks in replies
        for error in UNAVAILABLE:
            app.exception_handlers.setdefault(error, _overloaded)
    if "fastapi" in sys.modules:
        for route in _routes(app):
            _bind(route, instance)
    return app


async def _overloaded(request: object, error: Exception) -> PlainTextResponse:
    return PlainTextResponse("Service Unavailable", 503, {"retry-after": "1"})


def _routes(router: Any) -> Iterator[Any]:
    """Those of included routers and mounted apps too, and through middleware that wraps an app."""
    if not hasattr(router, "routes") and hasattr(router, "app"):
        yield from _routes(router.app)
    for route in getattr(router, "routes", ()):
        if hasattr(route, "endpoint"):
            yield route
        elif hasattr(route, "routes") or not type(route).__module__.startswith("fastapi."):
            yield from _routes(route)
        elif hasattr(route, "original_router"):
            yield from _routes(route.original_router)
        else:  # or its methods would answer 422
            raise RayServeException(unknown_internals("fastapi", f"{type(route).__name__}.original_router"))


def _bind(route: Any, instance: object) -> None:
    """FastAPI took a method's first parameter for a query's. Have it make the route again, of the bound method."""
    from fastapi.routing import APIRoute, APIWebSocketRoute

    kind: Any = next((kind for kind in (APIRoute, APIWebSocketRoute) if isinstance(route, kind)), None)
    if kind and inspect.isfunction(route.endpoint) and (owner := _owner(route, instance)) is not None:
        options = {name: getattr(route, name) for name in inspect.signature(kind).parameters if hasattr(route, name)}
        kind.__init__(route, **options | {"endpoint": types.MethodType(route.endpoint, owner)})


def _owner(route: Any, instance: object) -> object | None:
    """What the endpoint's first parameter stands for, if that is the instance or its class."""
    function = route.endpoint
    if (first := next(iter(inspect.signature(function).parameters.values()), None)) is None:
        return None
    if first.name == "self":
        return instance
    if (base := base_named(type(instance), class_name(function))) is None:
        return None
    member = vars(base).get(function.__name__)
    if isinstance(member, classmethod):
        return type(instance)
    # FastAPI also serves a function in a class's body that takes no instance at all.
    hint = str(first.annotation).strip("'\"").rpartition(".")[2]
    is_typed = first.annotation is not first.empty and hint not in ("Self", base.__name__)
    is_input = is_typed or first.default is not first.empty or first.name in route.param_convertors
    return None if is_input or isinstance(member, staticmethod) else instance


@contextlib.asynccontextmanager
async def lifespan(app: Any, state: dict[str, Any]) -> AsyncIterator[None]:
    """An app that ends without answering has no lifespan, which ASGI allows."""
    events: asyncio.Queue[dict[str, str]] = asyncio.Queue()
    answers: asyncio.Queue[dict[str, str]] = asyncio.Queue()

    async def run() -> None:
        with contextlib.suppress(Exception):
            scope = {"type": "lifespan", "asgi": {"version": "3.0", "spec_version": "2.0"}, "state": state}
            await app(scope, events.get, answers.put)
        for _ in ("startup", "shutdown"):
            answers.put_nowait({"type": ""})

    async def announce(event: str) -> None:
        events.put_nowait({"type": f"lifespan.{event}"})
        if (answer := await answers.get())["type"].endswith(".failed"):
            raise RayServeException(f"The {event} of the app's lifespan failed:\n{answer.get('message', '')}")

    spawn(run())
    await announce("startup")
    yield
    await announce("shutdown")
