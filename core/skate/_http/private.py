"""Serves the dashboard alone, for a cluster whose head does not. It is no driver, and ends with the cluster."""

from __future__ import annotations

import asyncio
import socket
import sys

import msgspec
from starlette.applications import Starlette

from skate._http.dashboard import Dashboard
from skate._http.server import make_server


def main() -> None:
    descriptor, host, token, session_dir = msgspec.json.decode(sys.stdin.buffer.read())
    serve(socket.socket(fileno=descriptor), host, token, session_dir)


def serve(listener: socket.socket, host: str, token: str, session_dir: str) -> None:
    async def run() -> None:
        dashboard = Dashboard(session_dir, None)
        server = make_server(Starlette(routes=dashboard.routes()), listener, host, token)
        serving = asyncio.create_task(server.serve([listener]))
        try:
            await dashboard.keep_sampling()
        finally:
            server.should_exit = True
            await serving

    asyncio.run(run())
