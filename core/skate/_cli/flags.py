"""Kinds of flag for starting nodes: those checked as `init` checks them, and Ray's that are ignored or refused."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

import click

from skate._session import _CHECKS

PORT = click.IntRange(0, 65535)

IGNORED = (
    *("--object-manager-port", "--min-worker-port", "--max-worker-port", "--worker-port-list"),
    *("--ray-client-server-port", "--dashboard-agent-listen-port", "--dashboard-agent-grpc-port"),
    *("--runtime-env-agent-port", "--metrics-export-port", "--redis-shard-ports", "--redis-username"),
    *("--redis-password", "--plasma-directory", "--system-config", "--include-log-monitor"),
)
IGNORED_SWITCHES = ("--disable-usage-stats", "--no-monitor", "--no-redirect-output", "--enable-object-reconstruction")
REFUSED = (
    *("--labels", "--labels-file", "--node-name", "--autoscaling-config", "--tracing-startup-hook"),
    *("--system-reserved-cpu", "--system-reserved-memory", "--cgroup-path", "--proxy-server-url"),
)
REFUSED_SWITCHES = ("--enable-resource-isolation", "--ray-debugger-external")


def join_timeout_flag(help: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    seconds = click.IntRange(1, 10**9)
    return click.option("--join-timeout", type=seconds, default=300, show_default=True, metavar="SECONDS", help=help)


def node_flags() -> list[click.Option]:
    return [
        _node_option("num_cpus", "N", "CPUs to offer. By default, all that the node may use."),
        _node_option("num_gpus", "N", "GPUs to offer. By default, all that it sees."),
        _node_option("resources", "JSON", """Custom resources, such as '{"disk": 2}'.""", json.loads),
        _node_option("_memory", "BYTES", "The `memory` resource."),
        _node_option("memory_limit", "BYTES", "What workers may use together."),
        _node_option("object_store_memory", "BYTES", "The size of the object store."),
        _node_option("object_spilling_directory", "PATH", "Where objects go when the store is full.", str),
        _node_option("object_spilling_quota", "BYTES", "The disk that they may take."),
        _node_option("_temp_dir", "PATH", "The folder for logs and shipped code.", str),
    ]


def _node_option(name: str, metavar: str, help: str, parse: Callable[[str], Any] = float) -> click.Option:
    """The flag for the `init` option `name`."""
    flag = "--" + name.strip("_").replace("_", "-")

    def convert(context: click.Context, parameter: click.Parameter, text: str | None) -> Any:
        if text is None:
            return None
        try:
            value = parse(text)
        except ValueError:
            raise click.UsageError(f"{flag} takes {_FORMS[parse]}, not {text!r}.") from None
        try:
            _CHECKS[name](flag, value)
        except (TypeError, ValueError) as error:
            raise click.UsageError(str(error)) from None
        return value

    return click.Option([flag, name], metavar=metavar, help=help, callback=convert)


_FORMS: dict[Callable[[str], Any], str] = {float: "a plain number", json.loads: """JSON, such as '{"disk": 2}'"""}


def rays_other_flags() -> list[click.Option]:
    def refuse(context: click.Context, parameter: click.Parameter, value: object) -> None:
        if value:
            raise click.UsageError(f"Skate does not support {parameter.opts[0]}. Leave it out; see docs/cli.md.")

    return [
        click.Option(
            [flag],
            is_flag=flag in IGNORED_SWITCHES + REFUSED_SWITCHES,
            callback=refuse if flag in REFUSED + REFUSED_SWITCHES else None,
            hidden=True,
            expose_value=False,
        )
        for flag in IGNORED + IGNORED_SWITCHES + REFUSED + REFUSED_SWITCHES
    ]
