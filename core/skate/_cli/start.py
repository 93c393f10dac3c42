"""`skate start`: a head, or a node that joins one."""

from __future__ import annotations

import contextlib
import shlex
import signal
import subprocess
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

import click
from click.core import ParameterSource

from skate._cli.errors import reported
from skate._cli.flags import PORT, join_timeout_flag, node_flags, rays_other_flags
from skate._cli.stop import GRACE_S, end
from skate._cluster import records, tokens
from skate._cluster.addresses import DEFAULT_PORT, local_address, machine_address, own_address, parse_address
from skate._cluster.launch import start_node, tell_of_end
from skate._cluster.records import Record
from skate._http.launch import DEFAULT_MAX_JOBS, is_available, start_http
from skate._processes import wait_for_exit
from skate._wire.launch import Membership

_FOR_HEADS = ("port", "include_dashboard", "dashboard_host", "dashboard_port", "max_running_jobs")
_ENDINGS = (signal.SIGINT, signal.SIGTERM)


@click.command(short_help="Start a cluster's head, or join this machine to one.")
@click.option("--head", is_flag=True, help="Start a new cluster.")
@click.option("--address", metavar="HOST:PORT", help="Join the cluster with this head.")
@click.option("--port", type=PORT, default=DEFAULT_PORT, show_default=True, help="The head's port. 0 is any free one.")
@click.option("--node-manager-port", type=PORT, default=0, help="A joining node's port. By default, any free one.")
@click.option("--node-ip-address", metavar="IP", help="The only address to listen on, and the one to give to others.")
@join_timeout_flag("How long to wait for the head to answer.")
@click.option("--block", is_flag=True, help="Stay in the foreground, and exit with the node's code.")
@click.option(
    "--include-dashboard",
    type=bool,
    is_flag=False,
    flag_value=True,
    default=None,
    help="Whether the head serves HTTP, which jobs need. By default it does if the dashboard extra is installed.",
)
@click.option("--dashboard-host", default="127.0.0.1", show_default=True, metavar="IP", help="Where HTTP listens.")
@click.option("--dashboard-port", type=PORT, default=8265, show_default=True, help="The HTTP port.")
@click.option(
    "--max-running-jobs", type=click.IntRange(1), default=DEFAULT_MAX_JOBS, show_default=True, help="Further jobs wait."
)
def start(
    head: bool,
    address: str | None,
    port: int,
    node_manager_port: int,
    node_ip_address: str | None,
    join_timeout: int,
    block: bool,
    include_dashboard: bool | None,
    dashboard_host: str,
    dashboard_port: int,
    max_running_jobs: int,
    **node_options: Any,
) -> None:
    """Start a cluster with --head, or join this machine to one with --address."""
    if head == (address is not None):
        raise click.UsageError("Give either --head, to start a cluster, or --address HOST:PORT, to join one.")
    options = {name: value for name, value in node_options.items() if value is not None}
    with reported(), _undone_on_failure() as started:
        ip = None if node_ip_address is None else local_address(node_ip_address)
        if address is not None:
            _refuse_head_flags()
            process, node = _join(address, ip, node_manager_port, join_timeout, options, block)
            started.append(node)
            click.echo(f"Joined the cluster at {node.cluster}, as the node at {node.address}.")
        else:
            serves_http = _decide_on_http(include_dashboard)
            token, is_new = tokens.ensure_token()
            process, node = _start_head(token, ip, port, options, block)
            started.append(node)
            if serves_http:
                temp_dir = options.get("_temp_dir")
                started.append(
                    start_http(node, token, dashboard_host, dashboard_port, temp_dir, None, max_running_jobs)
                )
            click.echo(_head_report(*started, token_is_new=is_new))
        if block:  # before the last line, after which a signal is a request to stop and not an interruption
            for number in _ENDINGS:
                signal.signal(number, lambda number, _: process.send_signal(number))
        click.echo(
            f"Logs are in {node.session_dir}/logs. `skate status` shows the cluster, and `skate stop` ends this."
        )
    if block:
        _follow(process, *started)


start.params += [*node_flags(), *rays_other_flags()]


@contextlib.contextmanager
def _undone_on_failure() -> Iterator[list[Record]]:
    """A start that fails or is interrupted leaves nothing running."""
    for number in _ENDINGS:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    started: list[Record] = []
    try:
        yield started
    except BaseException:
        end(started, GRACE_S)
        raise


def _refuse_head_flags() -> None:
    context = click.get_current_context()
    for name in _FOR_HEADS:
        if context.get_parameter_source(name) is ParameterSource.COMMANDLINE:
            remedy = "Use --node-manager-port for this node's port" if name == "port" else "Leave it out"
            raise click.UsageError(f"--{name.replace('_', '-')} is only for --head. {remedy}.")


def _start_head(
    token: str, ip: str | None, port: int, options: dict[str, Any], block: bool
) -> tuple[subprocess.Popen[bytes], Record]:
    for other in records.running():
        if other.role == "head" and other.address.endswith(f"{ip or ''}:{port}"):
            raise ValueError(f"A head is already running at {other.address}. Run `skate stop`, or pass another --port.")
    membership = Membership(token, None, (ip or "0.0.0.0", port), 0, None)
    return start_node({"_node_ip_address": ip or machine_address(), **options}, membership, dies_with_caller=block)


def _join(
    address: str, ip: str | None, port: int, patience_s: float, options: dict[str, Any], block: bool
) -> tuple[subprocess.Popen[bytes], Record]:
    head = None if address == "auto" else parse_address(address)
    if (neighbour := records.local_node(head)) is not None:
        head = parse_address(neighbour.cluster)  # not "localhost", or other machines could not reach this node
    elif head is None:
        raise ValueError("--address=auto found no cluster on this machine. Give the head's HOST:PORT.")
    token = tokens.required_token()
    ip = ip or own_address(head[0])
    click.echo(f"Waiting up to {patience_s} s for the head at {head[0]}:{head[1]}.", err=True)
    membership = Membership(token, head, (ip, port), patience_s, None)
    return start_node({"_node_ip_address": ip, **options}, membership, dies_with_caller=block)


def _decide_on_http(wanted: bool | None) -> bool:
    if wanted is False or is_available():
        return wanted is not False
    remedy = f"HTTP and jobs need the dashboard extra. Install it with:\n  {_install_command('dashboard')}"
    if wanted:
        raise ValueError(remedy)
    click.echo(f"This head will take no jobs. {remedy}\n", err=True)
    return False


def _install_command(extra: str) -> str:
    """It names the extra's packages, because Skate itself is not on PyPI."""
    from importlib.metadata import requires

    requirements = (line.partition(";") for line in requires("skate") or ())
    packages = [package.strip() for package, _, marker in requirements if extra in marker]
    return shlex.join([sys.executable, "-m", "pip", "install", *packages])


def _head_report(head: Record, http: Record | None = None, *, token_is_new: bool) -> str:
    lines = [
        f"Started a head at {head.address}.",
        "",
        f"{'A new token was saved' if token_is_new else 'Its token is'} in {tokens.token_source()}.",
        "Whoever has the token can run code on the cluster. To pass it to another machine,",
        "print it here with `skate get-auth-token`, and there set SKATE_AUTH_TOKEN to it",
        "or save it as ~/.skate/auth_token.",
        "",
        "To add a machine:",
        f"  skate start --address={head.address}",
        "To connect a program:",
        f'  skate.init("{head.address}")',
    ]
    if http is not None:
        lines += ["To submit a job:", f"  skate job submit --address={http.address} --working-dir . -- python main.py"]
    return "\n".join([*lines, ""])


def _follow(process: subprocess.Popen[bytes], node: Record, *companions: Record) -> NoReturn:
    code = wait_for_exit(process)
    end(companions, GRACE_S)
    if code:
        tell_of_end("The node", code, node.session_dir)
    sys.exit(code if code >= 0 else 128 - code)
