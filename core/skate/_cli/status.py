"""`skate status`: a cluster's nodes, and how much of each resource is in use."""

from __future__ import annotations

from collections.abc import Sequence

import click

from skate._cli.errors import reported
from skate._engine import NodeInfo
from skate._observe.text import columns

_IN_BYTES = ("memory", "object_store_memory")


@click.command(short_help="Show a cluster's nodes and resources.")
@click.option(
    "--address",
    envvar=["SKATE_ADDRESS", "RAY_ADDRESS"],
    default="auto",
    metavar="HOST:PORT",
    help="The head. By default, that of this machine's node.",
)
@click.option("-v", "--verbose", is_flag=True, help="Show each node's resources too.")
@click.option("--redis-password", hidden=True, expose_value=False)
def status(address: str, verbose: bool) -> None:
    """Show a cluster's nodes, and how much of each resource is in use."""
    from skate._client.joining import join_cluster

    with reported():
        engine = join_cluster(address, {"log_to_driver": False, "is_tool": True})
        try:
            head, nodes = engine.context().address, engine.nodes()
        finally:
            engine.shutdown()
    click.echo("\n".join(describe(head, nodes, verbose)))


def describe(head: str, nodes: Sequence[NodeInfo], verbose: bool) -> list[str]:
    living = [node for node in nodes if node.alive]
    lines = [f"Cluster at {head}: {len(living)} alive, {len(nodes) - len(living)} dead", ""]
    rows = [[node.id, node.address, node.hostname, *_state(node)] for node in nodes]
    lines += columns([["NODE", "ADDRESS", "HOST", "STATE", "CPU", "GPU"], *rows])
    lines += ["", "In use:", *_usage(living)]
    for node in living if verbose else ():
        lines += ["", f"In use on {node.id}:", *_usage([node])]
    return lines


def _state(node: NodeInfo) -> list[str]:
    return ["alive", _share("CPU", [node]), _share("GPU", [node])] if node.alive else ["dead", "-", "-"]


def _usage(nodes: Sequence[NodeInfo]) -> list[str]:
    names = sorted({name for node in nodes for name in node.total if not name.startswith("node:")})
    return columns([["", name, _share(name, nodes)] for name in names])


def _share(name: str, nodes: Sequence[NodeInfo]) -> str:
    total = sum(node.total.get(name, 0.0) for node in nodes)
    used = total - sum(node.available.get(name, 0.0) for node in nodes)
    if name in _IN_BYTES:
        return f"{used / 2**30:.2f}/{total / 2**30:.2f} GiB"
    return f"{round(used, 4):.12g}/{total:.12g}"
