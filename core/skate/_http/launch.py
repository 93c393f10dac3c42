"""Starts the HTTP server's process. It imports nothing from the `dashboard` extra."""

from __future__ import annotations

import importlib.util
import ipaddress
import os
import socket
import subprocess
import threading

import msgspec

from skate._checks import is_count, is_text
from skate._cluster.folders import user_root
from skate._cluster.records import Record
from skate._processes import python_command
from skate.exceptions import RaySystemError

DEFAULT_MAX_JOBS = 16
_EXTRA = ("starlette", "uvicorn", "websockets")


class HttpConfig(msgspec.Struct):
    """It travels through a pipe, which keeps the token out of the list of processes."""

    head: Record
    token: str
    host: str
    url: str
    listener: int
    jobs_dir: str
    parent: int | None
    max_jobs: int


def is_available() -> bool:
    """Whether the `dashboard` extra is installed."""
    return all(map(importlib.util.find_spec, _EXTRA))


def start_http(
    head: Record, token: str, host: str, port: int, temp_dir: str | None, parent: int | None, max_jobs: int | None
) -> Record:
    """Return once the server answers. It ends with the head. Port 0 stands for any that is free."""
    if not is_available():
        raise RaySystemError(f"HTTP and jobs need the dashboard extra. Install it with: pip install {' '.join(_EXTRA)}")
    is_text("The dashboard's host", host)
    is_count(0, 65535)("The dashboard's port", port)
    max_jobs = DEFAULT_MAX_JOBS if max_jobs is None else max_jobs
    is_count(1)("The number of jobs at once", max_jobs)
    head_host, _, head_port = head.address.rpartition(":")
    jobs_dir = f"{user_root(temp_dir)}/jobs/{head_port}"
    log_path = f"{head.session_dir}/logs/http.log"
    log = os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    with open(log, "wb"), _listen(host, port) as listener:
        config = HttpConfig(head, token, host, _url(listener, head_host), listener.fileno(), jobs_dir, parent, max_jobs)
        process = subprocess.Popen(
            python_command("skate._http.main"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
    assert process.stdin is not None and process.stdout is not None
    threading.Thread(target=process.wait, name="skate-http-reaper", daemon=True).start()
    with process.stdin:
        process.stdin.write(msgspec.json.encode(config))
    with process.stdout:
        answer = msgspec.json.decode(process.stdout.readline() or b"null", type=Record | str | None)
    if isinstance(answer, Record):
        return answer
    raise RaySystemError(answer or f"The HTTP server ended while it was starting. See {log_path}.")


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
