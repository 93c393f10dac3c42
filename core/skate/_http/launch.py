"""Starts the HTTP server's process. It imports nothing from the `dashboard` extra."""

from __future__ import annotations

import importlib.util
import ipaddress
import logging
import os
import socket
import subprocess
import sys
import threading
from typing import Any

import msgspec

from skate._checks import is_count, is_text
from skate._cluster.records import Record
from skate._cluster.tokens import ensure_token
from skate._processes import python_command
from skate.exceptions import RayError, RaySystemError

DEFAULT_MAX_JOBS = 16
_USUAL_PORT = 8265
_EXTRA = ("starlette", "uvicorn", "websockets")


class HttpConfig(msgspec.Struct):
    """It travels through a pipe, which keeps the token out of the list of processes."""

    head: Record
    token: str
    host: str
    url: str
    listener: int
    temp_dir: str | None
    parent: int | None
    max_jobs: int


def is_available() -> bool:
    """Whether the `dashboard` extra is installed."""
    return all(map(importlib.util.find_spec, _EXTRA))


def require_extra() -> None:
    if not is_available():
        raise RaySystemError(f"HTTP and jobs need the dashboard extra. Install it with: pip install {' '.join(_EXTRA)}")


def start_http(
    head: Record, token: str, host: str, port: int, temp_dir: str | None, parent: int | None, max_jobs: int | None
) -> Record:
    """Return once the server answers. It ends with the head. Port 0 stands for any that is free."""
    require_extra()
    is_text("The dashboard's host", host)
    is_count(0, 65535)("The dashboard's port", port)
    max_jobs = DEFAULT_MAX_JOBS if max_jobs is None else max_jobs
    is_count(1)("The number of jobs at once", max_jobs)
    head_host = head.address.rpartition(":")[0]
    log_path = f"{head.session_dir}/logs/http.log"
    log = os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    with open(log, "wb"), _listen(host, port) as listener:
        config = HttpConfig(head, token, host, _url(listener, head_host), listener.fileno(), temp_dir, parent, max_jobs)
        process = _spawn("skate._http.main", config, listener, subprocess.PIPE, log)
    assert process.stdout is not None
    with process.stdout:
        answer = msgspec.json.decode(process.stdout.readline() or b"null", type=Record | str | None)
    if isinstance(answer, Record):
        return answer
    raise RaySystemError(answer or f"The HTTP server ended while it was starting. See {log_path}.")


def prepare_private(host: str, port: int | None) -> tuple[socket.socket, str, str]:
    """The socket, URL and token of a dashboard that no head serves."""
    try:
        listener = _listen(host, _USUAL_PORT if port is None else port)
    except RaySystemError:
        if port is not None:
            raise
        listener = _listen(host, 0)
    return listener, _url(listener, "127.0.0.1"), ensure_token()[0]


def invitation(url: str) -> str:
    return f"The dashboard is at {url}. It asks for the token that `skate get-auth-token` prints."


def start_private(session_dir: str, host: str | None, port: int | None) -> str | None:
    """Return its HOST:PORT. It ends with the cluster. A program is not failed for want of it."""
    try:
        require_extra()
        listener, url, token = prepare_private(host := host or "127.0.0.1", port)
    except RayError as error:
        logging.getLogger("skate").warning("There is no dashboard. %s", error)
        return None
    with listener, open(f"{session_dir}/logs/http.log", "ab") as log:
        _spawn("skate._http.private", (listener.fileno(), host, token, session_dir), listener, log, log)
    print(invitation(url), file=sys.stderr)
    return url.removeprefix("http://")


def _spawn(module: str, config: object, listener: socket.socket, stdout: Any, stderr: Any) -> subprocess.Popen[bytes]:
    options = {"stdin": subprocess.PIPE, "stdout": stdout, "stderr": stderr}
    process = subprocess.Popen(python_command(module), pass_fds=[listener.fileno()], start_new_session=True, **options)
    assert process.stdin is not None
    threading.Thread(target=process.wait, name="skate-http-reaper", daemon=True).start()
    with process.stdin:
        process.stdin.write(msgspec.json.encode(config))
    return process


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:  # the second is for a name that cannot be encoded
        raise RaySystemError(
            f"Cannot serve HTTP on {host}:{port}: {error}. Choose another --dashboard-port or --dashboard-host."
        ) from None


def _url(listener: socket.socket, head_host: str) -> str:
    host, port, *_ = listener.getsockname()
    if ipaddress.ip_address(host).is_unspecified:
        host = "::1" if ":" in host else head_host
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
