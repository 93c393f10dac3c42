"""Serve's routes on the head's HTTP server, which checks the cluster's token before they run."""

from __future__ import annotations

import json
from typing import Any

import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from skate.serve import _api, _importing
from skate.serve._files import parse_configuration
from skate.serve.exceptions import RayServeException

_PATH = "/api/serve/applications/"
_CONFIGURATION_BYTES = 2**20


def routes() -> list[Route]:
    return [
        Route(_PATH, _show, methods=["GET"]),
        Route(_PATH, _apply, methods=["PUT"]),
        Route(_PATH, _shut_down, methods=["DELETE"]),
    ]


def _show(request: Request) -> Response:
    status: dict[str, Any] = msgspec.to_builtins(_api.status())
    releases = _api.releases()
    for name, application in status["applications"].items():
        application |= {"name": name, "deployed_app_config": releases[name].source if name in releases else None}
    proxies = {node: {"status": state, "url": status["urls"].get(node)} for node, state in status["proxies"].items()}
    return JSONResponse({"proxies": proxies, "applications": status["applications"]})


async def _apply(request: Request) -> Response:
    body = b""
    async for piece in request.stream():
        if len(body := body + piece) > _CONFIGURATION_BYTES:
            return PlainTextResponse(f"A configuration may have {_CONFIGURATION_BYTES:,} bytes.", 413)
    changes: list[str] = []
    try:
        await run_in_threadpool(_importing.apply, parse_configuration(json.loads(body)), changes.append, prune=True)
    except (RayServeException, ImportError, TypeError, ValueError) as error:
        return PlainTextResponse("\n".join([*changes, str(error)]), 400)
    return PlainTextResponse("\n".join(changes))


def _shut_down(request: Request) -> Response:
    _api.shutdown()
    return Response()
