"""`skate stop`: ends what `skate start` started, found by its records and never by name."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Sequence

import click

from skate._cli.errors import reported
from skate._cluster import records
from skate._cluster.records import Record

GRACE_S = 16
_KILL_S = 30  # a process with a large store takes a while to give it back
_NAMES = {"http": "HTTP server", "node": "node", "head": "head"}
"""In the order to end them, so that none takes the head's going for a failure."""


@click.command(short_help="Stop this machine's nodes.")
@click.option("-f", "--force", is_flag=True, help="Kill them at once.")
@click.option(
    "-g",
    "--grace-period",
    type=click.IntRange(0),
    default=GRACE_S,
    show_default=True,
    metavar="SECONDS",
    help="How long they get to end before they are killed.",
)
@click.option("-v", "--verbose", is_flag=True, hidden=True, expose_value=False)
def stop(force: bool, grace_period: int) -> None:
    """Stop all that this user started on this machine with `skate start`. Stopping a head ends its cluster."""
    with reported():
        started = [record for record in records.running() if record.parent is None and record.role in _NAMES]
        killed = end(started, 0 if force else grace_period)
    for record in started:
        verb = "Killed" if record in killed else "Stopped"
        click.echo(f"{verb} the {_NAMES[record.role]} at {record.address} (pid {record.pid}).")
    if not started:
        click.echo("Nothing that `skate start` started is running on this machine.")


def end(started: Sequence[Record], grace_s: float) -> list[Record]:
    """Return once all have gone, with those that had to be killed."""
    deadline = time.monotonic() + grace_s
    if grace_s:
        for role in _NAMES:
            # A third each at most, so that one that hangs does not cost the others their turn.
            _signal_and_wait([record for record in started if record.role == role], signal.SIGTERM, grace_s / 3)
    stubborn = _wait(started, deadline - time.monotonic())
    if left := _signal_and_wait(stubborn, signal.SIGKILL, _KILL_S):
        raise TimeoutError(f"Process {left[0].pid} is still there after SIGKILL. It may be stuck on a disk or device.")
    return stubborn


def _signal_and_wait(targets: Sequence[Record], number: int, timeout_s: float) -> list[Record]:
    for record in _wait(targets, 0):
        with contextlib.suppress(ProcessLookupError):
            os.kill(record.pid, number)
    return _wait(targets, timeout_s)


def _wait(targets: Sequence[Record], timeout_s: float) -> list[Record]:
    """Return those still running."""
    deadline = time.monotonic() + timeout_s
    while (left := [record for record in records.running() if record in targets]) and time.monotonic() < deadline:
        time.sleep(0.02)
    return left
