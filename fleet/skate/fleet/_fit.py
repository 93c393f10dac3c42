"""Fits a fleet: reads the table, keeps the fits that still hold, makes the others, and publishes."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

import skate
from skate._common.checks import check_above, check_amount, check_choice
from skate.fleet._candidates import Candidate, identity, resolve
from skate.fleet._code import code_of
from skate.fleet._fleet import Fleet
from skate.fleet._options import REMEMBERED, Options, describe_options, remembered
from skate.fleet._packing import Needs, fit_all
from skate.fleet._progress import Progress
from skate.fleet._reading import plain_errors, read_table
from skate.fleet._series import Series
from skate.fleet._settings import Method, Settings
from skate.fleet._sources import Source, open_table
from skate.fleet._status import FILLED, describe_calendar, describe_filled
from skate.fleet._writer import Writer, check_folder, writing


def fit(
    table: Any,
    out: str | os.PathLike[str],
    *,
    id: str | Sequence[str] | None = None,
    time: str | None = None,
    target: str | None = None,
    regressors: str | Sequence[str] | None = None,
    models: Any = None,
    season: int | None = None,
    horizon: int | None = None,
    level: float | None = None,
    windows: int | None = None,
    min_length: int | None = None,
    freq: str | int | None = None,
    missing: str | None = None,
    duplicates: str | None = None,
    ends: str | None = None,
    date_format: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    skip_rows: int | None = None,
    sheet: str | int | None = None,
    remember: bool = True,
    refit: str = "changed",
    timeout_s: float = 600,
    num_cpus: float | None = None,
    num_gpus: float = 0,
    progress: bool = True,
) -> Fleet:
    """Fit a model to each series of a table, and publish them as the next version in the folder `out`.

    The table is a DataFrame, a Dataset or a path. An option from `id` to `sheet` that is left out is what the folder's
    current version was given, unless `remember` is false, and otherwise has its default. docs/fleet.md explains each.

    It raises `DataError` if the table cannot be read without guessing, and `FleetError` if no series can be fitted.
    """
    given = {name: value for name, value in locals().items() if name in REMEMBERED and value is not None}
    check_choice("refit", refit, ("changed", "failed", "all"))
    num_gpus = check_amount("num_gpus", num_gpus)
    if num_cpus is None:
        num_cpus = 0 if num_gpus else 1
    num_cpus = check_amount("num_cpus", num_cpus) if num_gpus else check_above("num_cpus", num_cpus, 0)
    needs = Needs(num_cpus, num_gpus, check_above("timeout_s", timeout_s, 0))
    check_folder(folder := Path(out).expanduser().absolute())
    kept = {name: value for name, value in remembered(folder).items() if name not in given} if remember else {}
    reminder = f"Kept from the last fit: {describe_options(kept)}" if kept else ""
    try:
        settings, candidates, series, count = _prepared(table, given, kept)
    except ValueError as error:
        if reminder:
            error.args = (f"{error} {reminder}. To start afresh, pass remember=False (--no-remember).",)
        raise

    with writing(folder) as writer, contextlib.closing(Progress(count, progress)) as shown:
        for sentence in (reminder, describe_calendar(settings.method), describe_filled(settings.filled)):
            shown.say(sentence)
        _fit_changed(series, candidates, settings.method, needs, refit, writer, shown)
        shown.finish(writer.publish(settings), writer.index.version().number)
    return Fleet(folder)


def _prepared(
    table: Any, given: dict[str, Any], kept: dict[str, Any]
) -> tuple[Settings, list[Candidate], Iterator[Series], int]:
    """Check the options and the whole table. Return the settings, the candidates, the series and their number."""
    options = Options(**kept | given)
    resolve(options.models, 1, bool(options.regressors))  # so that a mistake shows before the table is read
    skate.get_runtime_context()  # which starts a cluster, if there is none
    skate.util.preload("skate.fleet", *sys.modules.keys() & {"sklearn", "statsforecast", "torch"})
    with plain_errors():
        file = dataclasses.replace(options.file, encoding=given.get("encoding"), earlier_encoding=kept.get("encoding"))
        source = open_table(table, file)
    if mark := kept.get("decimal"):  # it only settles a doubt, and not against what this kind of file usually has
        source = Source(source.dataset, mark if source.usual_decimal in (None, mark) else None)
    layout = msgspec.structs.replace(options.layout, decimal=given.get("decimal"))
    read = read_table(source, layout, options.freq, options.duplicates)
    season = options.season_on(read.grid)
    candidates = resolve(options.models, season, bool(options.regressors))
    method = Method(
        models=list(map(identity, candidates)),
        grid=read.grid,
        regressors=tuple(name.strip().casefold() for name in read.layout.regressors),
        season=season,
        horizon=options.horizon or season,
        level=options.level,
        windows=options.windows,
        min_length=options.min_length,
        missing=options.missing or "interpolate",
        duplicates=options.duplicates,
        ends=options.ends or ("table" if read.is_dated or options.missing == "zero" else "own"),
    )
    imported = {candidate.name: code_of(candidate.model)[1] for candidate in candidates}
    settings = Settings(read.layout, read.id_types, method, options.to_remember(kept | given), imported)
    counts, series = read.series(settings)
    filled = {kind: counts[kind] for kind in ("steps", *FILLED)}
    return msgspec.structs.replace(settings, filled=filled), candidates, series, counts["series"]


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
