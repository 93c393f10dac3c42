"""The `skate fleet` commands. An option that is not given is left to the library's default."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click
import pandas as pd

import skate
from skate._common.commands import Reporting
from skate._common.signals import until_signalled, wait_for
from skate._common.text import spreadsheet_text
from skate.data import spreadsheets
from skate.exceptions import RayError
from skate.fleet import Fleet, FleetError
from skate.fleet import fit as fit_fleet
from skate.fleet._candidates import BUILT_IN

F = TypeVar("F", bound=Callable[..., Any])

_MODELS = f"Any of {', '.join(BUILT_IN)}. [theta, or ridge with regressors]"

_folder = click.argument("folder", type=click.Path(path_type=Path))
_version = click.option("--version", type=int, help="A version other than the current one.")


def _table_options(command: F) -> F:
    for option in (
        click.option("--sheet", help="The name of a workbook's sheet, where it has several."),
        click.option("--skip-rows", type=int, help="The lines above the header, where that is in doubt."),
        click.option("--delimiter", help="A CSV file's delimiter, where that is in doubt."),
        click.option("--encoding", help="A CSV file's encoding. [utf-8]"),
        click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark, where that is in doubt."),
        click.option("--date-format", help="How dates are written, where that is in doubt, such as %d/%m/%Y."),
    ):
        command = option(command)
    return command


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _listed(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> list[str] | None:
    return [name.strip() for value in values for name in value.split(",") if name.strip()] if values else None


def _find_models_here() -> None:
    """A script that fitted a user's model could import it from the current folder, and a command cannot."""
    sys.path.append(os.getcwd())


def _write_csv(frame: pd.DataFrame, file: Any) -> None:
    """For people, whose spreadsheets would run an id such as =1+1 as a formula."""
    texts = {
        name: column.map(spreadsheet_text) for name, column in frame.items() if pd.api.types.is_string_dtype(column)
    }
    frame.assign(**texts).rename(columns=spreadsheet_text).to_csv(file, index=False)


_WRITERS: dict[str, Callable[[pd.DataFrame, Path], object]] = {
    ".csv": _write_csv,
    ".parquet": lambda frame, path: frame.to_parquet(path, index=False),
    ".xlsx": spreadsheets.write_excel,
}


@click.group(cls=Reporting, mendable=(FleetError, RayError, LookupError))
def fleet() -> None:
    """Train, track and serve a forecasting model for each of many series."""


@fleet.command()
@click.argument("table")
@click.option("--out", "-o", required=True, metavar="FOLDER", help="The fleet's folder.")
@click.option("--id", multiple=True, callback=_listed, help="The columns that name a series. [unique_id]")
@click.option("--time", help="The column of dates or steps. [ds]")
@click.option("--target", help="The column to forecast. [y]")
@click.option("--regressors", multiple=True, callback=_listed, help="Columns that are known in advance.")
@click.option("--model", "models", multiple=True, callback=_listed, help=_MODELS)
@click.option("--season", type=int, help="The steps in a season, such as 7 for days in a week. [by the step]")
@click.option("--horizon", type=int, help="The steps to forecast. [one season]")
@click.option("--level", type=float, help="The interval's coverage, in percent. [80]")
@click.option("--windows", type=int, help="The backtests of each model. [2]")
@click.option("--min-length", type=int, help="A series with fewer values gets the baseline. [8]")
@click.option("--freq", help="The step, such as D, W, M or 15min. By default it is found from the table.")
@click.option("--missing", type=click.Choice(["interpolate", "zero", "error"]), help="What absent rows mean.")
@click.option("--duplicates", type=click.Choice(["error", "sum", "mean"]), help="For rows with one time. [error]")
@click.option("--ends", type=click.Choice(["table", "own"]), help="Where forecasts start. [table, for dates]")
@_table_options
@click.option("--remember/--no-remember", default=True, help="Keep the options of the last fit. [remember]")
@click.option("--refit", type=click.Choice(["changed", "failed", "all"]), help="What to fit again. [changed]")
@click.option("--timeout-s", type=float, help="How long one series may take. [600]")
@click.option("--num-cpus", type=float, help="The CPUs that one series uses. [1]")
def fit(table: str, out: str, **options: Any) -> None:
    """Fit a model to each series of TABLE, a CSV, Excel or Parquet file or a folder of them.

    Run it again to resume, or to fit the series that have changed. The options are remembered.
    """
    status = fit_fleet(table, out, **_given(options)).status()
    if status.with_errors:
        click.echo(f"Models failed for {status.with_errors:,} series. `skate fleet status` says why.", err=True)


@fleet.command()
@_folder
@_version
@click.option("--top", type=int, help="How many failures and worst series to list. [10]")
@click.option("--html", type=click.Path(dir_okay=False), help="Also write a page that plots them, to this file.")
def status(folder: Path, html: str | None, **options: Any) -> None:
    """Show counts, failures, accuracy against the baseline and the worst series."""
    click.echo(Fleet(folder).status(**_given(options)))
    if html:
        Fleet(folder).write_html(html, **_given(options))
        click.echo(f"\nWrote {html}")


@fleet.command()
@_folder
@click.option("--out", "-o", type=click.Path(dir_okay=False, path_type=Path), help="A .parquet, .csv or .xlsx file.")
@click.option("--horizon", type=int, help="The steps to forecast. [the fit's]")
@click.option("--level", type=float, help="The interval's coverage, in percent. [the fit's]")
@click.option("--future", metavar="TABLE", help="The regressors' values for the steps to forecast.")
@click.option("--observations", metavar="TABLE", help="Values since the fit, to forecast on from.")
@_version
@_table_options
def predict(folder: Path, out: Path | None, **options: Any) -> None:
    """Forecast every series. Without --out, print CSV."""
    if out and out.suffix.lower() not in _WRITERS:
        raise click.BadParameter("it must end in .parquet, .csv or .xlsx.", param_hint="--out")
    _find_models_here()
    frame = Fleet(folder).predict(**_given(options))
    if out is None:
        _write_csv(frame, sys.stdout)
        return
    draft = out.with_name(f".{os.getpid()}.{out.name}")
    try:
        _WRITERS[out.suffix.lower()](frame, draft)
        draft.replace(out)
    finally:
        draft.unlink(missing_ok=True)
    click.echo(f"Wrote {len(frame):,} rows to {out}", err=True)


@fleet.command()
@_folder
@click.option("--host", help="The address to listen on. [127.0.0.1]")
@click.option("--port", type=click.IntRange(0, 65535), help="The HTTP port, or 0 for a free one. [8000]")
@click.option("--route-prefix", help="The path to answer at. [/]")
@click.option("--name", default="fleet", help="The Serve application's name. [fleet]")
@click.option("--num-replicas", type=click.IntRange(1), help="The processes that answer. [1]")
@click.option("--cache-bytes", type=int, help="The memory for models in each. [256 MiB]")
def serve(folder: Path, **options: Any) -> None:
    """Answer forecast requests over HTTP, always from the current version, until SIGINT or SIGTERM."""
    opened = Fleet(folder)
    _find_models_here()
    skate.init()
    url = opened.serve(**_given(options))
    with until_signalled() as signalled:
        click.echo(f"Serving at {url}/forecast?id=ID")
        wait_for(signalled)
    skate.serve.delete(options["name"])


@fleet.command()
@_folder
def versions(folder: Path) -> None:
    """List the versions."""
    click.echo(Fleet(folder).versions().to_string(index=False))


@fleet.command()
@_folder
@click.argument("version", type=int, required=False)
def rollback(folder: Path, version: int | None) -> None:
    """Make VERSION the current one. By default, that is the one before it."""
    click.echo(f"Version {Fleet(folder).rollback(version)} is now the current one.")


@fleet.command()
@_folder
@click.option("--keep", type=int, help="How many of the newest to keep, besides the current one. [2]")
def prune(folder: Path, **options: Any) -> None:
    """Delete old versions, and free their space."""
    dropped = Fleet(folder).prune(**_given(options))
    click.echo(f"Deleted {len(dropped)} version{'s' * (len(dropped) != 1)}.")
