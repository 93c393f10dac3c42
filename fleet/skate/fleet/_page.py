"""One HTML page about a version of a fleet. `page.html` draws the data that is gathered here."""

from __future__ import annotations

import re
from importlib import resources
from typing import Any

import msgspec
import numpy as np

from skate._common.packages import require
from skate.fleet._registry import Registry, Version
from skate.fleet._settings import SEPARATOR
from skate.fleet._status import Status, describe_filled, label


def page(index: Registry, version: Version, status: Status) -> str:
    method = version.settings.method

    def plotted(series: dict[str, Any]) -> dict[str, Any]:
        record = index.record(version, index.entry(version, SEPARATOR.join(series["id"].values())))
        recent = np.frombuffer(record.recent)[:: 1 + len(method.regressors)]
        forecast = np.frombuffer(record.forecast).reshape(3, -1)
        ticks = record.end + np.arange(1 - len(recent), 1 + forecast.shape[1]) * method.grid.size
        tested = np.append(np.frombuffer(record.tested), [np.nan] * record.lag)
        curves = {"recent": recent, "tested": tested[-len(recent) :], "forecast": forecast}
        lists = {name: curve.tolist() for name, curve in curves.items()}
        return series | lists | {"label": label(series), "times": method.grid.labels(ticks)}

    data = vars(status) | {
        "name": index.folder.name,
        "level": method.level,
        "filled": describe_filled(status.filled),
        "target": version.settings.layout.target,
        "worst": list(map(plotted, status.worst)),
        "failures": list(map(plotted, status.failures)),
    }
    parts = {
        "plotly": require("plotly.offline", "fleet").get_plotlyjs(),
        "data": msgspec.json.encode(data).decode().replace("<", "\\u003c"),
    }
    template = resources.files("skate.fleet").joinpath("page.html").read_text(encoding="utf-8")
    return re.sub(r"/\*(plotly|data)\*/", lambda found: parts[found[1]], template)
