"""Puts an application on uvicorn, behind the guard."""

from __future__ import annotations

import contextlib
import os
import socket

import uvicorn
from starlette.types import ASGIApp

from skate._http.guard import Guard, HostPolicy
from skate.exceptions import RaySystemError

_REQUESTS_GRACE_S = 2


class _Server(uvicorn.Server):
    def capture_signals(self) -> contextlib.AbstractContextManager[None]:  # type: ignore[override]
        """uvicorn would stop serving, and then die of the signal, before the jobs had been ended."""
        return contextlib.nullcontext()


def make_server(app: ASGIApp, listener: socket.socket, host: str, token: str) -> uvicorn.Server:
    if not hasattr(uvicorn.Server, "capture_signals"):  # uvicorn does not document it
        raise RaySystemError(
            f"Skate needs uvicorn.Server.capture_signals, which uvicorn {uvicorn.__version__} lacks. "
            "Upgrade Skate, or install another uvicorn from 0.31 on."
        )
    hosts = HostPolicy(host, listener.getsockname()[0], os.environ.get("SKATE_HTTP_ALLOWED_HOSTS", ""))
    settings = uvicorn.Config(
        Guard(app, token, hosts),
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        lifespan="off",
        timeout_graceful_shutdown=_REQUESTS_GRACE_S,
    )
    settings.load()
    return _Server(settings)
