"""Serve's panel on the dashboard."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from skate.serve._control import directory, reports


def panel(read: Callable[[str], Mapping[str, bytes]]) -> dict[str, Any] | None:
    rows = []
    for app in directory.apps_in(read):
        overview = reports.overview(app)
        for name, deployment in overview.deployments.items():
            replicas = ", ".join(f"{count} {state.lower()}" for state, count in deployment.replica_states.items())
            status = deployment.status if overview.status.value == "RUNNING" else overview.status
            message = (deployment.message or overview.message).strip().rpartition("\n")[2]
            rows.append([app.name, overview.route_prefix or "", name, status.value, replicas, message])
    columns = ["Application", "Route", "Deployment", "Status", "Replicas", "Message"]
    return {"title": "Serve applications", "columns": columns, "rows": rows} if rows else None
