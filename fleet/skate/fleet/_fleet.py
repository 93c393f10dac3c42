"""What a user does with a fleet's folder."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from skate._common.checks import check_count
from skate.fleet._forecasts import Observed, Question, horizon_and_level, span, warn_of_libraries
from skate.fleet._page import page
from skate.fleet._predict import Reading, id_columns, key_of, predict
from skate.fleet._registry import MEMBERS, opened
from skate.fleet._sources import FileOptions
from skate.fleet._status import FACTS, Status, read_status
from skate.fleet._writer import writing


class Fleet:
    """A folder that `fit` has made. Each method uses the version that is current, unless it is given another.

    Its models are pickles, so use only a folder that you trust.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser().absolute()
        with opened(self.folder) as index:
            index.version()

    def __repr__(self) -> str:
        return f"Fleet({str(self.folder)!r})"

    def predict(
        self,
        ids: Iterable[Any] | None = None,
        *,
        horizon: int | None = None,
        level: float | None = None,
        future: Any = None,
        observations: Any = None,
        version: int | None = None,
        date_format: str | None = None,
        decimal: str | None = None,
        encoding: str | None = None,
        delimiter: str | None = None,
        skip_rows: int = 0,
        sheet: str | int | None = None,
    ) -> pd.DataFrame:
        """A row for each series and step. The last six options say how the two tables are written."""
        with opened(self.folder) as index:
            chosen = index.version(version)
            settings = chosen.settings
            file = FileOptions(encoding, delimiter, skip_rows, sheet, (settings.options or {}).get("encoding"))
            reading = Reading(date_format, decimal, file)
            warn_of_libraries(chosen)
            asked = horizon_and_level(settings, horizon, level)
            observed, coming = reading.rows(observations, settings, True), reading.rows(future, settings, False)
            if ids is None:
                entries = index.entries(chosen)
            else:
                listed = [ids] if isinstance(ids, str | int) else ids
                entries = [index.entry(chosen, key_of(one, settings.layout)) for one in listed]
            if not entries:
                raise ValueError("ids is empty. Leave it out to forecast every series.")
            for key in observed.keys() - {entry.key for entry in entries}:
                index.entry(chosen, key)  # which refuses an id that is misspelt, or has lost its zeros
            times, questions = span(observed.values()), []
            for key, *_ in entries:
                moves_on = key in observed or settings.method.ends == "table"
                news = Observed(observed.get(key), *times) if times and moves_on else None
                questions.append(Question(key, *asked, news, coming.get(key)))
            return predict(index, chosen, entries, questions)

    def status(self, *, version: int | None = None, top: int = 10) -> Status:
        """`top` is how many failures and worst series it lists."""
        with opened(self.folder) as index:
            return read_status(index, index.version(version), check_count("top", top, 0))

    def write_html(self, path: str | os.PathLike[str], *, version: int | None = None, top: int = 10) -> None:
        """Write the status as one page, which plots the series that it lists."""
        status = self.status(version=version, top=top)
        with opened(self.folder) as index:
            Path(path).write_text(page(index, index.version(status.version), status), encoding="utf-8")

    def series(self, *, version: int | None = None) -> pd.DataFrame:
        """A row for each series: its ids, state, model, error, mae, baseline_mae, rmsse and baseline_rmsse."""
        with opened(self.folder) as index:
            chosen = index.version(version)
            rows = index.query(f"SELECT key, {', '.join(FACTS)} FROM {MEMBERS} ORDER BY key", chosen.number)
        facts = pd.DataFrame(rows, columns=["key", *FACTS]).astype(dict.fromkeys(FACTS[3:], float))
        return pd.concat([pa.table(id_columns(facts.pop("key"), chosen.settings)).to_pandas(), facts], axis=1)

    def versions(self) -> pd.DataFrame:
        """A row for each: version, published, series, reused and is_current."""
        with opened(self.folder) as index:
            rows = index.query("SELECT number, published, series, reused, number = version FROM versions, current")
        frame = pd.DataFrame(rows, columns=["version", "published", "series", "reused", "is_current"])
        return frame.astype({"is_current": bool})

    def rollback(self, version: int | None = None) -> int:
        """Make a version the current one, by default the one before it. Return its number."""
        with writing(self.folder) as writer:
            return writer.roll_back(version)

    def prune(self, keep: int = 2) -> list[int]:
        """Delete all versions but the newest `keep` and the current one, and free their space. Return their numbers."""
        keep = check_count("keep", keep, 1)
        with writing(self.folder) as writer:
            return writer.prune(keep)

    def serve(
        self,
        *,
        host: str | None = None,
        port: int | None = None,
        name: str = "fleet",
        route_prefix: str = "/",
        num_replicas: int = 1,
        cache_bytes: int = 2**28,
    ) -> str:
        """Deploy the fleet as the Serve application `name`, and return its URL."""
        from skate import serve
        from skate.fleet._service import application

        app = application(self.folder, num_replicas, check_count("cache_bytes", cache_bytes, 0))
        serve.run(app, name=name, route_prefix=route_prefix, host=host, port=port)
        return serve.get_url() + route_prefix.rstrip("/")
