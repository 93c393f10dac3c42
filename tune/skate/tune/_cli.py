"""The `skate tune` commands."""

from __future__ import annotations

from pathlib import Path

import click

from skate._common.commands import Reporting
from skate._common.text import printable
from skate.tune.error import TuneError


@click.group(cls=Reporting, mendable=(TuneError,))
def tune() -> None:
    """Look at experiments."""


@tune.command()
@click.argument("folder", metavar="DIR")
@click.option("--metric", help="What to rank the trials by. By default, the experiment's own metric.")
@click.option("--mode", type=click.Choice(["min", "max"]), help="Whether lower or higher is better.")
@click.option("--top", type=click.IntRange(1), default=10, show_default=True, help="How many trials to print.")
@click.option(
    "--output",
    "-o",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The page to write. By default report.html in DIR or, if that is remote, here.",
)
def report(folder: str, metric: str | None, mode: str | None, top: int, output: Path | None) -> None:
    """Print the best trials of the experiment in DIR, and write a page of charts.

    It needs neither a cluster nor the training code, and the experiment may still be running.
    """
    from skate.tune._report import page
    from skate.tune._table import Table, usual_metrics, usual_parameters
    from skate.tune.analysis import ExperimentAnalysis

    analysis = ExperimentAnalysis(folder)
    objectives = dict(analysis._objectives)
    metric = metric or next(iter(objectives), None)
    if metric is None or not (mode := mode or objectives.get(metric)):
        names = printable(", ".join(analysis._names()))
        raise click.UsageError(f"Say what is best, with --metric and --mode. The metrics are: {names}.")
    ranked = analysis._ranked(*analysis._goal(metric, mode))
    output = output or Path(analysis.experiment_path if analysis._folder.is_local else "", "report.html")
    text = page(analysis, ranked, metric, mode)
    if best := ranked[:top]:
        order = "lowest" if mode == "min" else "highest"
        click.echo(printable(f"The {len(best)} of {len(analysis.trials):,} trials with the {order} {metric}:"))
        click.echo(Table.of(best, usual_parameters(best), usual_metrics(best, [metric, *objectives])).text())
        if failed := sum(trial.error is not None for trial in analysis.trials):
            click.echo(f"{failed:,} failed, and {'is' if failed == 1 else 'are'} not ranked.")
    else:
        click.echo(printable(analysis._why_none_is_best(metric)))
    try:
        output.write_text(text, encoding="utf-8")
    except OSError as error:
        raise click.ClickException(f"Cannot write the page: {error}. Choose another file with --output.") from None
    click.echo(printable(f"Wrote {output}"))
