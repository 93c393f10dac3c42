"""`skate slurm`: a program, on a cluster of its own that fills a Slurm allocation."""

from __future__ import annotations

import os
from typing import Any

import click

from skate._cli.errors import reported
from skate._cli.flags import join_timeout_flag, node_flags
from skate._cli.run import HandOver


@click.command(
    short_help="Run a program on the hosts of a Slurm allocation.", context_settings={"allow_interspersed_args": False}
)
@click.option("-m", "is_module", is_flag=True, help="PROGRAM is a module's name, and not a script.")
@click.option("--interface", metavar="NAME", help="The network for the nodes to use, such as ib0.")
@join_timeout_flag("How long to wait for every host's node.")
@click.argument("program")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def slurm(
    is_module: bool, interface: str | None, join_timeout: int, program: str, arguments: tuple[str, ...], **flags: Any
) -> None:
    """Start a node on each host of this Slurm job, run PROGRAM as `skate run` does, and stop the nodes.

    Run it once, in an sbatch script or under salloc. Each node offers what Slurm granted on its host, unless a flag
    says otherwise. The exit code is the program's.
    """
    from skate._slurm.launcher import start_cluster

    if not is_module and not os.path.exists(program):
        raise click.UsageError(f"There is no script {program!r} in {os.getcwd()}. Name one, or a module with -m.")
    if os.environ.get("SKATE_ENGINE") == "ray":
        raise click.UsageError("SKATE_ENGINE is ray, but this command starts a cluster of Skate's own. Unset it.")
    with reported():
        start_cluster({name: value for name, value in flags.items() if value is not None}, interface, join_timeout)
    raise HandOver(["-m" if is_module else "--", program, *arguments])


slurm.params += node_flags()
