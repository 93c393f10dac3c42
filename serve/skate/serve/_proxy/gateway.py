"""What a proxy's connections share: the routes, the counts and the access log. Only its loop may touch it."""

from __future__ import annotations

import asyncio
import itertools
import json
import logging
import re
import sys
import time
import uuid
from collections import defaultdict
from email.utils import formatdate
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from skate.serve._logs import timestamp
from skate.serve._metrics import Tally
from skate.serve._proxy.polling import Poller
from skate.serve._records import Key
from skate.serve._routing.client import Client
from skate.serve.config import HTTPOptions
from skate.serve.schema import LoggingConfig

MODEL_HEADERS = (b"serve_multiplexed_model_id", b"serve-multiplexed-model-id")

is_request_id = re.compile(rb"[!-~]{1,200}").fullmatch

_LOG_DELAY_S = 0.05


class Route(NamedTuple):
    key: Key
    prefix: str
    """Without a trailing slash, so that of the root is empty."""
    log_encoding: str | None


class Gateway:
    def __init__(self, client: Client, options: HTTPOptions, logging_config: LoggingConfig) -> None:
        self.client, self.options = client, options
        self.loop = asyncio.get_running_loop()
        self.poller = Poller(self.loop.call_soon, time.monotonic)
        self.tallies: defaultdict[str, Tally] = defaultdict(Tally)
        """By application. Requests that matched none are under ""."""
        self.date_line = b""
        self.is_draining = False
        self._routes: dict[bytes, Route] = {}
        self._longest_prefix = 0
        self._unrouted = Route(("", ""), "", _log_encoding(logging_config))
        self._id_start, self._id_counter = str(uuid.uuid4())[:24].encode(), itertools.count()
        self._unlogged: list[str] = []
        client.on_update = self._follow
        self._follow()
        self.tick()

    def tick(self) -> None:
        self.date_line = b"date: %b\r\n" % formatdate(usegmt=True).encode()

    def new_request_id(self) -> bytes:
        return b"%b%012x" % (self._id_start, next(self._id_counter))

    def match(self, path: bytes) -> Route | None:
        """The route with the longest prefix, of whole segments."""
        routes = self._routes
        if len(routes) == 1 and not self._longest_prefix:
            return routes[b""]
        path = unquote_to_bytes(path)[: self._longest_prefix + 1] if b"%" in path else path[: self._longest_prefix + 1]
        while (route := routes.get(path)) is None and path:
            path = path.rpartition(b"/")[0]
        return route

    def record(
        self, route: Route | None, status: int, began: float, peer: str, method: str, path: bytes, request_id: bytes
    ) -> None:
        self.poller.on_answered(request_id)
        route = route or self._unrouted
        elapsed_s = self.tallies[route.key[0]].add(status, began)
        if route.log_encoding is None:
            return
        when, id, place = timestamp(time.time()), request_id.decode(), path.decode("ascii", "backslashreplace")
        if route.log_encoding == "JSON":
            fields = {"time": when, "request_id": id, "application": route.key[0], "client": peer, "method": method}
            line = json.dumps(fields | {"path": place, "status": status, "latency_ms": round(elapsed_s * 1000, 2)})
        else:
            line = f"{when} {id} {route.key[0] or '-'} {peer} {method} {place} {status} {elapsed_s * 1000:.1f}ms"
        if not self._unlogged:
            self.loop.call_later(_LOG_DELAY_S, self.flush_log)
        self._unlogged.append(line + "\n")

    def flush_log(self) -> None:
        lines, self._unlogged = self._unlogged, []
        sys.stderr.write("".join(lines))
        sys.stderr.flush()

    def _follow(self) -> None:
        table = self.client.snapshot.table
        self._routes = {
            prefix.rstrip("/").encode(): Route(
                key, prefix.rstrip("/"), _log_encoding(table.targets[key].settings.logging_config)
            )
            for prefix, key in table.routes.items()
        }
        self._longest_prefix = max(map(len, self._routes), default=0)
        for key in set(table.routes.values()) - self.client.routers.keys():
            self.client.open_router(key)
        for app in self.tallies.keys() - {"", *(app for app, _ in table.targets)}:
            del self.tallies[app]


def _log_encoding(config: LoggingConfig) -> str | None:
    return config.encoding if config.enable_access_log and config.level <= logging.INFO else None
