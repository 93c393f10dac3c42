"""The HTTP server's process. It reads its configuration from standard input, and answers on standard output."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import signal
import socket
import sys
from collections.abc import Callable
from typing import cast

import msgspec

from skate import _session
from skate._client.engine import ClientEngine
from skate._cluster import records
from skate._http.app import make_app
from skate._http.dashboard import Dashboard
from skate._http.launch import HttpConfig
from skate._http.server import make_server
from skate._jobs import storage
from skate._jobs.inheritance import CONFIG_VARIABLE
from skate._jobs.manager import JobManager
from skate.exceptions import RayError

_WATCH_INTERVAL_S = 0.1


def main() -> None:
    config = msgspec.json.decode(sys.stdin.buffer.read(), type=HttpConfig)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    os.environ.pop(CONFIG_VARIABLE, None)  # a job may have started this head
    with open(os.dup(1), "wb", buffering=0) as launcher:
        os.dup2(2, 1)

        def answer(outcome: records.Record | str) -> None:
            with contextlib.suppress(BrokenPipeError):
                launcher.write(msgspec.json.encode(outcome) + b"\n")

        try:
            asyncio.run(_serve(config, answer))
        except (RayError, OSError) as error:
            answer(f"Cannot start the HTTP server: {error}")
            raise


async def _serve(config: HttpConfig, on_serving: Callable[[records.Record], None]) -> None:
    head = config.head
    listener = socket.socket(fileno=config.listener)
    listener.set_inheritable(False)
    jobs = JobManager(head, storage.claim(head.address.rpartition(":")[2], config.temp_dir), config.max_jobs)
    sys.orig_argv = []  # so that it is not listed as a job
    _session.init(head.address, log_to_driver=False)
    engine = cast(ClientEngine, _session.connected_engine())
    dashboard = Dashboard(head.session_dir, jobs)
    server = make_server(
        make_app(jobs, dashboard, os.path.basename(head.session_dir)), listener, config.host, config.token
    )
    told_to_stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, told_to_stop.set)
    serving, sampling = asyncio.create_task(server.serve([listener])), asyncio.create_task(dashboard.keep_sampling())
    # The socket listens already, so a request that comes before uvicorn accepts only waits.
    engine.kv_put(_session.DASHBOARD_KEY, config.url.removeprefix("http://").encode(), True)
    record = records.Record("http", head.cluster, config.url, head.session_dir, head.node, config.parent)
    records.publish(record)
    on_serving(record)
    while engine.link.end is None and not told_to_stop.is_set() and not serving.done():
        await asyncio.sleep(_WATCH_INTERVAL_S)
    sampling.cancel()
    await jobs.close()  # first, so that whoever follows a log is told how the job ended
    server.should_exit = True
    await serving
    with contextlib.suppress(RayError):
        engine.kv_delete(_session.DASHBOARD_KEY)
