"""The table of commands, with their help."""

import functools
from collections.abc import Callable

import click

from skate._cli import auth, job, observe, run, slurm, start, status, stop
from skate._version import __version__

COMMANDS_GROUP = "skate.commands"
_LAUNCHER = ("attach", "down", "exec", "get-head-ip", "monitor", "rsync-down", "rsync-up", "submit", "up")


class _WithLibraries(click.Group):
    """Libraries add commands through an entry point. Each is loaded only when it is named or listed."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted({*super().list_commands(ctx), *_offered()})

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _LAUNCHER:
            raise click.ClickException(
                f"Skate does not support `{cmd_name}`, or the rest of Ray's cluster launcher and autoscaler. "
                "Run `skate start` on each machine, and `skate job submit` to send them a program."
            )
        return super().get_command(ctx, cmd_name) or _offered().get(cmd_name, lambda: None)()


@functools.cache
def _offered() -> dict[str, Callable[[], click.Command | None]]:
    """This reads a file of every installed package, which the core's own commands need not wait for."""
    from importlib.metadata import entry_points

    return {entry.name: entry.load for entry in entry_points(group=COMMANDS_GROUP)}


@click.group(cls=_WithLibraries, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="%(prog)s %(version)s")
def skate() -> None:
    """Run Python functions and classes in parallel, with Ray's interface."""


@skate.command("run", short_help=run.SUMMARY, add_help_option=False, context_settings={"ignore_unknown_options": True})
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run_program(arguments: tuple[str, ...]) -> None:
    run.run(list(arguments))


for command in (start.start, status.status, stop.stop, slurm.slurm, job.job, auth.get_auth_token, *observe.COMMANDS):
    skate.add_command(command)
