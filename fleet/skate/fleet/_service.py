"""Answers requests over HTTP. Each one reads the current version's number, so a new one needs no signal."""

from __future__ import annotations

import asyncio
import logging
import threading
from collections import OrderedDict
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from starlette.requests import Request
from starlette.responses import Response

import skate
from skate import serve
from skate.fleet._dates import ISO, STEPS
from skate.fleet._errors import DataError, FleetError, UnknownSeriesError
from skate.fleet._forecasts import Forecaster, Observed, Question, horizon_and_level, rows_by_key, span
from skate.fleet._predict import key_of
from skate.fleet._records import mismatches
from skate.fleet._registry import Registry, Version, opened
from skate.fleet._rows import Rows
from skate.fleet._settings import Layout
from skate.fleet._sources import as_in_table

MAX_BODY_BYTES, MAX_VALUES = 2**24, 1_000_000
_OVERHEAD_BYTES = 2000

logger = logging.getLogger("skate.fleet")

_Row = dict[str, str | int | float | None]


class _Ask(msgspec.Struct, forbid_unknown_fields=True):
    id: str | int | list[str | int] | dict[str, str | int]
    horizon: int | None = None
    level: float | None = None
    observations: list[_Row] = []
    future: list[_Row] = []


class Cache:
    """The series that were asked for most recently. One counts as its record, and as much again for its model."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes, self.size_bytes = most_bytes, 0
        self._held: OrderedDict[tuple[Any, ...], tuple[Forecaster, int]] = OrderedDict()

    def get(self, index: Registry, version: Version, key: str) -> Forecaster:
        entry = index.entry(version, key)
        if entry not in self._held:
            size_bytes = 2 * entry.size + _OVERHEAD_BYTES
            self._held[entry] = Forecaster(version, entry.model, index.record(version, entry)), size_bytes
            self.size_bytes += size_bytes
        self._held.move_to_end(entry)
        forecaster = self._held[entry][0]
        forecaster.version = version  # since versions share the fits that have not changed
        while self.size_bytes > self._most_bytes:
            self.size_bytes -= self._held.popitem(last=False)[1][1]
        return forecaster


class Forecasts:
    def __init__(self, folder: Path, cache_bytes: int) -> None:
        self._folder, self._cache = folder, Cache(cache_bytes)
        self._turn = threading.Lock()
        """Models need not be thread-safe. A batch gives it up after each series."""
        self._checked = 0

    async def __call__(self, request: Request) -> Response:
        route = request.scope["path"].removeprefix(request.scope.get("root_path", "")).rstrip("/")
        try:
            match request.method, route:
                case "GET", "/forecast":
                    return await asyncio.to_thread(self._answer, _from_query(request))
                case "POST", "/forecast":
                    body = bytearray()
                    async for piece in request.stream():
                        if len(body := body + piece) > MAX_BODY_BYTES:
                            return _reply({"error": f"A request may have {MAX_BODY_BYTES:,} bytes."}, 413)
                    return await asyncio.to_thread(self._answer, msgspec.json.decode(body, type=_Ask | list[_Ask]))
                case "GET", "":
                    return await asyncio.to_thread(self._describe)
            return _reply({"error": "Use GET /, GET /forecast?id=ID or POST /forecast."}, 404 + (route == "/forecast"))
        except UnknownSeriesError as error:
            return _reply({"error": str(error)}, 404)
        except (ValueError, msgspec.MsgspecError) as error:
            return _reply({"error": str(error)}, 400)
        except FleetError:
            logger.exception("A forecast failed.")
            return _reply({"error": "The forecast failed. The server's log says why."}, 500)

    def _describe(self) -> Response:
        with opened(self._folder) as index:
            version = index.version()
        layout, method = version.settings.layout, version.settings.method
        columns = {"id": layout.ids, "time": layout.time, "target": layout.target, "regressors": layout.regressors}
        facts = {"series": version.series, "horizon": method.horizon, "level": method.level, "columns": columns}
        return _reply({"version": version.number, **facts, "cached_bytes": self._cache.size_bytes})

    def _answer(self, asked: _Ask | list[_Ask]) -> Response:
        with opened(self._folder) as index:
            version = index.version()
            if version.number != self._checked:
                self._checked = version.number
                if changed := mismatches(version.libraries):
                    logger.warning("%s", changed)
            if isinstance(asked, _Ask):
                return _reply(self._forecast(index, version, asked))
            if sum(ask.horizon or version.settings.method.horizon for ask in asked) > MAX_VALUES:
                return _reply({"error": f"The horizons of a batch may add up to {MAX_VALUES:,}."}, 413)
            return _reply([self._forecast(index, version, ask) for ask in asked])

    def _forecast(self, index: Registry, version: Version, ask: _Ask) -> dict[str, Any]:
        layout, grid = version.settings.layout, version.settings.method.grid.of_forecasts
        if ask.future and not layout.regressors:
            raise DataError("This fleet has no regressors, so it has no use for their future values.")
        observed = _rows(ask.observations, key := key_of(ask.id, layout), layout.target, version)
        times = span([observed] if observed else [])
        question = Question(
            key,
            *horizon_and_level(version.settings, ask.horizon, ask.level),
            Observed(observed, *times) if times else None,
            _rows(ask.future, key, None, version),
        )
        with self._turn:
            end, (forecast, lower, upper), model = self._cache.get(index, version, key).answer(question)
        return {
            "id": dict(zip(layout.ids, layout.split(key), strict=True)),
            "version": version.number,
            "model": model,
            "time": grid.labels(end + np.arange(1, question.horizon + 1) * grid.size),
            "forecast": forecast.tolist(),
            "lower": lower.tolist(),
            "upper": upper.tolist(),
        }


def _from_query(request: Request) -> _Ask:
    query = request.query_params
    if not (ids := query.getlist("id")):
        raise DataError("Name the series, as in /forecast?id=ID. With several id columns, give id once for each.")
    return msgspec.convert({**query, "id": ids}, _Ask, strict=False)


def _rows(given: list[_Row], key: str, target: str | None, version: Version) -> Rows | None:
    """Times are whole numbers or in ISO 8601, as they are in replies."""
    if not given:
        return None
    settings, own = version.settings, version.settings.layout
    form = STEPS if settings.method.grid.unit == "step" else ISO
    wanted = Layout((), own.time, target, own.regressors, form, ".")
    layout = as_in_table(wanted, list(dict.fromkeys(name for row in given for name in row)))
    texts = {name: ["" if row.get(name) is None else str(row[name]) for row in given] for name in layout.columns}
    table = pa.table(texts | {"": ["this"] * len(given)})
    found = rows_by_key(table, msgspec.structs.replace(layout, ids=("",)), settings)
    return found["this"]._replace(key=key)


def _reply(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def application(folder: Path, num_replicas: int, cache_bytes: int) -> serve.Application:
    """Its replicas run on this machine, since others may not see the folder."""
    here = skate.get_runtime_context().get_node_id()
    (resources,) = (node["Resources"] for node in skate.nodes() if node["NodeID"] == here)
    machine = {name: 0.001 for name in resources if name.startswith("node:") and not name.startswith("node:__")}
    deployment: serve.Deployment = serve.deployment(Forecasts).options(
        num_replicas=num_replicas, ray_actor_options={"resources": machine}
    )
    return deployment.bind(folder, cache_bytes)
