"""Fits a fleet: reads the table, keeps the fits that still hold, makes the others, and publishes."""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

import skate
from skate._common.checks import check_above, check_amount, check_choice, check_count
from skate.fleet._candidates import Candidate, identity, resolve
from skate.fleet._fleet import Fleet
from skate.fleet._grid import parse_freq
from skate.fleet._packing import Needs, fit_all
from skate.fleet._progress import Progress
from skate.fleet._reading import plain_errors, read_table
from skate.fleet._series import Series
from skate.fleet._settings import MAX_HORIZON, Layout, Method, Settings, check_level
from skate.fleet._sources import open_table
from skate.fleet._writer import Writer, check_folder, writing


def fit(
    table: Any,
    out: str | os.PathLike[str],
    *,
    id: str | Sequence[str] = "unique_id",
    time: str = "ds",
    target: str = "y",
    regressors: str | Sequence[str] = (),
    models: Any = "theta",
    season: int = 1,
    horizon: int | None = None,
    level: float = 80,
    windows: int = 2,
    min_length: int = 8,
    freq: str | int | None = None,
    missing: str = "interpolate",
    duplicates: str = "error",
    date_format: str | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8",
    delimiter: str | None = None,
    skip_rows: int = 0,
    refit: str = "changed",
    timeout_s: float = 600,
    num_cpus: float | None = None,
    num_gpus: float = 0,
    progress: bool = True,
) -> Fleet:
    """Fit a model to each series of a long table, and publish them as the next version in the folder `out`.

    docs/fleet.md explains each option.
    """
    season = check_count("season", season, 1)
    candidates = resolve(models, season)
    horizon = check_count("horizon", season if horizon is None else horizon, 1, MAX_HORIZON)
    windows = check_count("windows", windows, 0, 1000)
    if not windows and len(candidates) > 1:
        raise ValueError("Choosing among several models takes a backtest, so windows must be at least 1.")
    check_choice("missing", missing, ("interpolate", "zero", "error"))
    check_choice("duplicates", duplicates, ("error", "sum", "mean"))
    check_choice("decimal", decimal, (None, ".", ","))
    check_choice("refit", refit, ("changed", "failed", "all"))
    rules = season, horizon, check_level(level), windows, check_count("min_length", min_length, 1), missing, duplicates
    if freq is not None:
        parse_freq(freq)
    num_gpus = check_amount("num_gpus", num_gpus)
    if num_cpus is None:
        num_cpus = 0 if num_gpus else 1
    num_cpus = check_amount("num_cpus", num_cpus) if num_gpus else check_above("num_cpus", num_cpus, 0)
    needs = Needs(num_cpus, num_gpus, check_above("timeout_s", timeout_s, 0))
    wanted = Layout(_names(id), time, target, _names(regressors), date_format, decimal)
    if not wanted.ids or not all(isinstance(name, str) and name for name in (target, *wanted.columns)):
        raise TypeError(f"id, time, target and regressors must be names of columns, not {list(wanted.columns)}.")
    check_folder(folder := Path(out).expanduser().absolute())

    skate.get_runtime_context()  # which starts a cluster, if there is none
    skate.util.preload("skate.fleet", *sys.modules.keys() & {"sklearn", "statsforecast", "torch"})
    with plain_errors():
        source = open_table(table, encoding, delimiter, skip_rows)
    read = read_table(source, wanted, freq)
    names = tuple(name.strip().casefold() for name in read.layout.regressors)
    method = Method(list(map(identity, candidates)), read.grid, names, *rules)
    settings = Settings(read.layout, read.id_types, method)
    count, series = read.series(settings)
    del source, read  # which frees their blocks

    with writing(folder) as writer, contextlib.closing(Progress(count, progress)) as shown:
        _fit_changed(series, candidates, method, needs, refit, writer, shown)
        shown.finish(writer.publish(settings), writer.index.version().number)
    return Fleet(folder)


def _names(given: str | Sequence[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


def _fit_changed(
    series: Iterator[Series],
    candidates: list[Candidate],
    method: Method,
    needs: Needs,
    refit: str,
    writer: Writer,
    shown: Progress,
) -> None:
    common, digests = hashlib.blake2b(msgspec.json.encode(method), digest_size=16), {}

    def changed() -> Iterator[Series]:
        for one in series:
            (hasher := common.copy()).update(msgspec.msgpack.encode(one))
            if refit != "all" and writer.reuse(one.key, hasher.digest(), even_failed=refit != "failed"):
                shown.count("unchanged")
            else:
                digests[one.key] = hasher.digest()
                yield one

    with contextlib.closing(fit_all(changed(), candidates, method, needs)) as batches:
        for outcomes in batches:
            for outcome in outcomes:
                writer.add(digests.pop(outcome.key), outcome)
                shown.count(outcome.state)
            writer.commit_if_due()
