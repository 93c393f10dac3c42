"""Gathers the routes: the core's, and then those that libraries offer through an entry point."""

from __future__ import annotations

import importlib
import logging
from collections.abc import Iterator
from importlib.metadata import entry_points

from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import BaseRoute, Route

from skate._http.dashboard import Dashboard
from skate._http.jobs import JobRoutes
from skate._jobs.manager import JobManager
from skate._version import __version__

logger = logging.getLogger("skate")

ROUTES_GROUP = "skate.http_routes"
_JOBS_API_VERSION = "4"


def make_app(jobs: JobManager, dashboard: Dashboard, session_name: str) -> Starlette:
    versions = {
        "version": _JOBS_API_VERSION,
        "ray_version": importlib.import_module("skate._compat.finder").RAY_VERSION,
        "ray_commit": "",
        "session_name": session_name,
        "skate_version": __version__,
    }
    version = [Route(path, lambda request: JSONResponse(versions)) for path in ("/api/version", "/api/ray/version")]
    return Starlette(routes=[*version, *JobRoutes(jobs).routes(), *dashboard.routes(), *_library_routes()])


def _library_routes() -> Iterator[BaseRoute]:
    for entry in entry_points(group=ROUTES_GROUP):
        try:
            routes = list(entry.load()())
            if strays := [route for route in routes if not isinstance(route, BaseRoute)]:
                raise TypeError(f"{strays[0]!r} is not a Starlette route.")
        except Exception:  # one library's fault must not cost the cluster its jobs
            logger.exception("The routes of %s (%s) are left out.", entry.name, entry.value)
        else:
            yield from routes
