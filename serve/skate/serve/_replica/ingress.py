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

from skate.serve._loops import spawn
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
        else:
            yield from _routes(getattr(route, "original_router", route))


def _bind(route: Any, instance: object) -> None:
    """FastAPI took a method's `self` for a query parameter. Have it make the route again, of the bound method."""
    from fastapi.routing import APIRoute, APIWebSocketRoute

    kind: Any = next((kind for kind in (APIRoute, APIWebSocketRoute) if isinstance(route, kind)), None)
    if kind and inspect.isfunction(route.endpoint) and [*inspect.signature(route.endpoint).parameters][:1] == ["self"]:
        options = {name: getattr(route, name) for name in inspect.signature(kind).parameters if hasattr(route, name)}
        kind.__init__(route, **options | {"endpoint": types.MethodType(route.endpoint, instance)})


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
