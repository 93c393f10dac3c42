"""The commands that look at a running cluster. Each imports what it needs, so that `skate --help` stays quick."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import click

from skate._cli.errors import reported
from skate._observe.text import columns, printable, size

if TYPE_CHECKING:
    from skate._observe.observer import Observer

_KINDS = ("nodes", "tasks", "actors", "objects", "placement-groups", "jobs", "workers")
_WIDEST = 80

_address = click.option(
    "--address", metavar="HOST:PORT", help="A head, or a private cluster's folder. By default, this machine's cluster."
)
_format = click.option(
    "--format",
    "form",
    type=click.Choice(["table", "json"]),
    default="table",
    show_default=True,
    help="How to print it.",
)
_kind = click.argument("kind", type=click.Choice(_KINDS))


@contextlib.contextmanager
def _observing(address: str | None) -> Iterator[Observer]:
    from skate._observe.observer import observing

    with reported(), observing(address) as observer:
        yield observer
    if observer.silent:
        click.echo(f"This is incomplete: there was no answer from {', '.join(sorted(observer.silent))}.", err=True)


def _say(text: str) -> None:
    click.echo(printable(text))


def _cell(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(one, str) for one in value):
        value = "; ".join(value)
    text = "-" if value in (None, "") else value if isinstance(value, str) else json.dumps(value)
    text = printable(" ".join(text.split()))
    return text if len(text) <= _WIDEST else f"{text[: _WIDEST - 3]}..."


def _table(rows: Sequence[dict[str, Any]], fields: Sequence[str]) -> str:
    return "\n".join(
        columns([[name.upper() for name in fields], *([_cell(row[name]) for name in fields] for row in rows)])
    )


def _fields(row: dict[str, Any]) -> str:
    texts = {name: value if isinstance(value, str) else json.dumps(value) for name, value in row.items()}
    return "\n".join(f"{name}: {text}".replace("\n", "\n    ") for name, text in texts.items())


def _filters(context: click.Context, parameter: click.Parameter, given: Sequence[str]) -> list[tuple[str, ...]]:
    found = [re.fullmatch(r"\s*(\w+)\s*(!?=)\s*(.*)", one) for one in given]
    if not all(found):
        raise click.BadParameter("write it as FIELD=VALUE or FIELD!=VALUE, such as state=FAILED.")
    return [one.groups() for one in found if one]


@click.command("list", short_help="List tasks, actors, objects and more.")
@_kind
@click.option("--filter", "-f", "filters", multiple=True, callback=_filters, help="FIELD=VALUE or FIELD!=VALUE.")
@click.option("--limit", type=int, default=100, show_default=True, help="The most rows to show.")
@click.option("--detail", is_flag=True, help="Show every field, as JSON always does.")
@_format
@_address
def list_(kind: str, filters: Any, limit: int, detail: bool, form: str, address: str | None) -> None:
    """List a cluster's nodes, tasks, actors, objects, placement groups, jobs or workers."""
    from skate._observe import tables

    with _observing(address) as observer:
        found = tables.listing(observer, kind, filters, limit)
    if form == "json":
        click.echo(json.dumps(found.rows, indent=2))
    elif not found.rows:
        click.echo(f"There are no {'such ' * bool(filters)}{kind}.")
    else:
        _say("\n\n".join(map(_fields, found.rows)) if detail else _table(found.rows, tables.KINDS[kind].shown.split()))
    if found.has_more:
        click.echo(f"There are more than {limit:,}. Raise --limit, or pass --filter.", err=True)
    if found.dropped:
        click.echo(f"{found.dropped:,} old {kind} have been dropped.", err=True)


@click.command(short_help="Show one task, actor or the like in full.")
@_kind
@click.argument("id")
@_format
@_address
def get(kind: str, id: str, form: str, address: str | None) -> None:
    """Show every field of one thing that `skate list` lists."""
    from skate._observe import tables

    with _observing(address) as observer:
        if (row := tables.find(observer, kind, id)) is None:
            raise click.ClickException(f"The cluster's {kind} have none with the id {id}. It may have been dropped.")
    _say(json.dumps(row, indent=2) if form == "json" else _fields(row))


@click.command(short_help="Count tasks, actors and objects by state.")
@click.argument("kind", type=click.Choice(["tasks", "actors", "objects"]), required=False)
@_format
@_address
def summary(kind: str | None, form: str, address: str | None) -> None:
    """Count tasks by function, actors by class and objects by place. By default, all three."""
    from skate._observe import tables

    makers = {
        "tasks": lambda observer: tables.task_summary(observer)[0],
        "actors": tables.actor_summary,
        "objects": tables.object_summary,
    }
    with _observing(address) as observer:
        found = {name: make(observer) for name, make in makers.items() if kind in (None, name)}
    if form == "json":
        click.echo(json.dumps(found, indent=2))
        return
    for row in (row for rows in found.values() for row in rows):
        row |= {name: round(value, 3) for name, value in row.items() if isinstance(value, float)}
        if "state_counts" in row:
            row["state_counts"] = ", ".join(f"{count:,} {state}" for state, count in row["state_counts"].items())
    _say("\n\n".join(_table(rows, list(rows[0])) if rows else f"There are no {name}." for name, rows in found.items()))


@click.command(short_help="Say why something has not finished.")
@click.argument("id", required=False)
@_address
def explain(id: str | None, address: str | None) -> None:
    """Say why a task, object, actor or placement group is waiting, down to the root cause.

    Without ID, explain what the cluster's programs are waiting for.
    """
    from skate._observe.explaining import explanations
    from skate._observe.observer import from_hex

    with _observing(address) as observer:
        found = explanations(observer, [from_hex(id)] if id else [])
    _say("\n\n".join(one.text for one in found) or "Nothing is waiting.")


@click.command(short_help="Show what fills the object store.")
@_format
@_address
def memory(form: str, address: str | None) -> None:
    """Show what fills each node's object store, what made it and who holds it."""
    from skate._observe.memory import describe, usage

    with _observing(address) as observer:
        found = usage(observer)
    _say(json.dumps(found, indent=2) if form == "json" else describe(found))


@click.command(short_help="Print what every worker is running.")
@_address
def stack(address: str | None) -> None:
    """Print the Python stacks of every driver, actor and busy worker. None of them is stopped for it."""
    with _observing(address) as observer:
        for process in observer.processes(wants_stacks=True):
            stacks = process["stacks"].rstrip() or "It is running none of your code, or has not answered."
            _say(f"== {process['name']}, on the node {process['node_id']}\n{stacks}\n")


@click.command(short_help="Write a trace of the tasks, and read it.")
@click.argument("file", type=click.Path(dir_okay=False), default="timeline.json")
@_address
def timeline(file: str, address: str | None) -> None:
    """Write a trace that Perfetto opens to FILE, by default timeline.json, and print a short reading of the run."""
    from skate._observe.timeline import fetch, reading, write

    with _observing(address) as observer:
        write(found := fetch(observer), file)
    _say("\n".join([*reading(found), f"Wrote {file}"]))


@click.command(short_help="Print what workers and nodes have written.")
@click.argument("id", required=False)
@click.option("--node-id", help="The node whose file is meant.")
@click.option("--tail", type=click.IntRange(-1), default=1000, show_default=True, help="The last lines, or -1 for all.")
@click.option("--follow", "-f", is_flag=True, help="Go on printing new lines.")
@_address
def logs(id: str | None, node_id: str | None, tail: int, follow: bool, address: str | None) -> None:
    """Print the workers' output of the job, actor or task with this ID, or the file with this name.

    Without ID, list the files.
    """
    from skate._observe.logs import locate, read

    with _observing(address) as observer:
        if id is None:
            files = observer.reports("logs", node_id).items()
            rows = [[name, node, size(count)] for node, sizes in files for name, count in sorted(sizes.items())]
            _say("\n".join(columns([["FILE", "NODE", "SIZE"], *rows])))
            return
        for line in read(observer, locate(observer, id, node_id), tail, follow):
            click.echo(line, nl=False)


@click.command(short_help="Serve the dashboard of a running cluster.")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), help="By default 8265, or a free one if that is taken.")
@_address
def dashboard(host: str, port: int | None, address: str | None) -> None:
    """Serve the dashboard and /metrics until Ctrl-C, or until the cluster ends.

    A started cluster's head does so already. This is for a private cluster, or for looking from another machine.
    """
    from skate._http import launch

    with _observing(address) as observer:
        launch.require_extra()
        from skate._http.private import serve

        listener, url, token = launch.prepare_private(host, port)
        click.echo(launch.invitation(url))
        serve(listener, host, token, observer.session_dir)


COMMANDS = (list_, get, summary, explain, memory, stack, timeline, logs, dashboard)
