"""The dashboard's files, the routes that its page reads, and /metrics. Only the last is public."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator
from importlib import resources
from importlib.metadata import entry_points

import msgspec
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import BaseRoute, Route

from skate._http.guard import OPEN_PATHS
from skate._jobs.history import UnknownJobError
from skate._jobs.manager import JobManager
from skate._observe import logs, memory, prometheus, tables, timeline
from skate._observe.explaining import explanations
from skate._observe.observer import Observer, from_hex
from skate._observe.tables import Row

PANELS_GROUP = "skate.panels"
_SAMPLE_S, _SAMPLES = 3.0, 600
_NODES_CHARTED, _RUNS_DRAWN, _LOG_BYTES = 100, 3000, 2**17
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; frame-ancestors 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class Dashboard:
    def __init__(self, session_dir: str, jobs: JobManager | None) -> None:
        self._session_dir, self._jobs = session_dir, jobs
        self._samples: dict[str, deque[Row]] = {}
        self._latest: dict[str, Row] = {}

    def routes(self) -> list[BaseRoute]:
        return [
            *(Route(path, _file) for path in OPEN_PATHS),
            Route("/metrics", self._metrics),
            Route("/api/dashboard/{view}", self._view),
        ]

    @contextlib.contextmanager
    def _observing(self) -> Iterator[Observer]:
        with contextlib.closing(Observer(self._session_dir)) as observer:
            yield observer

    async def keep_sampling(self) -> None:
        """Return once the cluster has ended."""
        with contextlib.suppress(ConnectionError, FileNotFoundError), self._observing() as observer:
            pause_s = 0.2  # so that the first visitor sees a figure
            while True:
                with contextlib.suppress(TimeoutError):
                    self._note(await asyncio.to_thread(observer.reports, "vitals"))
                await asyncio.sleep(pause_s)
                pause_s = min(2 * pause_s, _SAMPLE_S)

    def _note(self, vitals: dict[str, Row]) -> None:
        self._samples = {node: self._samples.get(node) or deque(maxlen=_SAMPLES) for node in vitals}
        for node, now in vitals.items():
            if (before := self._latest.get(node)) is not None and now["cpu_all_s"] > before["cpu_all_s"]:
                self._samples[node].append(
                    {
                        "time": time.time(),
                        "cpu": (now["cpu_busy_s"] - before["cpu_busy_s"]) / (now["cpu_all_s"] - before["cpu_all_s"]),
                        "gpu": sum(gpu["busy"] for gpu in now["gpus"]) / len(now["gpus"]) if now["gpus"] else None,
                        "memory": now["memory_used"] / now["memory_total"],
                        "store": now["store_used"] / now["store_total"],
                    }
                )
        self._latest = vitals

    def _metrics(self, request: Request) -> Response:
        with self._observing() as observer:
            return PlainTextResponse(prometheus.exposition(observer), media_type="text/plain; version=0.0.4")

    async def _view(self, request: Request) -> Response:
        name, query = request.path_params["view"], dict(request.query_params)
        if name not in _VIEWS:
            return PlainTextResponse(f"There is no view {name!r}.", 404)

        def answer(given: Row) -> bytes:
            with self._observing() as observer:
                return msgspec.json.encode(_VIEWS[name](observer, given))

        try:
            content = await asyncio.to_thread(answer, query | self._from_the_loop(name, query))
        except (ValueError, KeyError, UnknownJobError) as error:
            return PlainTextResponse(str(error), 400, _HEADERS)
        except OSError as error:
            return PlainTextResponse(str(error), 503, _HEADERS)
        return Response(content, media_type="application/json", headers=_HEADERS)

    def _from_the_loop(self, view: str, query: Row) -> Row:
        """What a view needs that its thread may not touch."""
        if view == "jobs":
            return {"submitted": [job.dict() for job in self._jobs.history.all()] if self._jobs else []}
        if view == "log":
            return {"log": self._jobs.log(query["submission"]) if self._jobs and "submission" in query else None}
        charted = list(self._samples.items())[: _NODES_CHARTED if view == "nodes" else 0]
        return {"samples": {node: list(samples) for node, samples in charted}, "latest": self._latest}


def _file(request: Request) -> Response:
    name = OPEN_PATHS[request.scope["path"]]
    content = resources.files("skate._http").joinpath("static").joinpath(name).read_bytes()
    return Response(content, media_type=_TYPES[name.rpartition(".")[2]], headers=_HEADERS)


def _nodes(observer: Observer, given: Row) -> object:
    rows = tables.listing(observer, "nodes", limit=tables.MOST_ROWS).rows
    return [
        row | {"samples": given["samples"].get(row["node_id"]), "now": given["latest"].get(row["node_id"])}
        for row in rows
    ]


def _tasks(observer: Observer, given: Row) -> object:
    filters = [(key, "=", given[key]) for key in ("name", "state") if given.get(key)]
    return tables.listing(observer, "tasks", filters, 50)._asdict()


def _timeline(observer: Observer, given: Row) -> object:
    found = timeline.fetch(observer, _RUNS_DRAWN)
    found = found._replace(runs=found.runs[-_RUNS_DRAWN:], dropped=0)
    runs = [run._asdict() | {"row": row} for run, row in timeline.lanes(found.runs)]
    return {"runs": runs, "reading": timeline.reading(found), "is_cut": len(runs) == _RUNS_DRAWN}


def _log(observer: Observer, given: Row) -> object:
    if given["log"] is not None:
        return given["log"].tail()
    start, content = logs.page(observer, logs.of_job(given["job"]), -_LOG_BYTES)
    return content[content.find(b"\n") + 1 if start else 0 :].decode(errors="replace")


def _panels(observer: Observer, given: Row) -> object:
    panels = []
    for entry in sorted(entry_points(group=PANELS_GROUP), key=lambda entry: entry.name):
        try:
            if (panel := entry.load()(observer.values)) is not None:
                rows = [list(map(str, row)) for row in panel["rows"]]
                panels.append({"title": str(panel["title"]), "columns": list(map(str, panel["columns"])), "rows": rows})
        except Exception as error:  # one library's fault must not cost the others their panels
            panels.append({"title": entry.name, "columns": ["This panel has failed"], "rows": [[repr(error)]]})
    return panels


_VIEWS: dict[str, Callable[[Observer, Row], object]] = {
    "nodes": _nodes,
    "jobs": lambda observer, given: tables.with_drivers(observer, given["submitted"])[:200],
    "log": _log,
    "functions": lambda observer, given: tables.task_summary(observer)[0][:200],
    "tasks": _tasks,
    "actors": lambda observer, given: tables.listing(observer, "actors", limit=500)._asdict(),
    "memory": lambda observer, given: memory.usage(observer),
    "timeline": _timeline,
    "trace": lambda observer, given: timeline.events(timeline.fetch(observer)),
    "waiting": lambda observer, given: [
        one._asdict() for one in explanations(observer, [from_hex(given["id"])] if "id" in given else [], 5)
    ],
    "panels": _panels,
}
