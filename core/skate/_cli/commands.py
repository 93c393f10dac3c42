"""The table of commands, with their help."""

import click

from skate._cli import auth, job, run, start, status, stop
from skate._version import __version__


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="%(prog)s %(version)s")
def skate() -> None:
    """Run Python functions and classes in parallel, with Ray's interface."""


@skate.command("run", short_help=run.SUMMARY, add_help_option=False, context_settings={"ignore_unknown_options": True})
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run_program(arguments: tuple[str, ...]) -> None:
    run.run(list(arguments))


for command in (start.start, status.status, stop.stop, job.job, auth.get_auth_token):
    skate.add_command(command)
