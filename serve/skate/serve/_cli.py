"""The `skate serve` commands."""

from __future__ import annotations

import json
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import click
import msgspec

import skate
from skate._common.commands import Reporting
from skate._common.packages import check_installed
from skate._common.signals import until_signalled, wait_for
from skate.exceptions import RayError
from skate.serve import _api, _importing
from skate.serve._files import Configuration, Entry, read_configuration
from skate.serve.config import ProxyLocation
from skate.serve.exceptions import RayServeException

F = TypeVar("F", bound=Callable[..., Any])

_FOLDER = click.Path(exists=True, file_okay=False, resolve_path=True)
_WATCH_MS = 200
_MENDABLE = (RayServeException, RayError, ImportError, OSError, TypeError, ValueError)

_address = click.option("--address", "-a", help="The cluster's head. By default, the one started on this machine.")
_app_dir = click.option("--app-dir", "-d", type=_FOLDER, default=".", help="Where modules are imported from.")


def _target_options(command: F) -> F:
    for option in (
        click.option("--port", type=click.IntRange(0, 65535), help="The HTTP port, or 0 for a free one. [8000]"),
        click.option("--host", help="The address to listen on. [127.0.0.1]"),
        click.option("--runtime-env-json", help="A runtime environment, as JSON."),
        click.option("--runtime-env", type=click.File("rb"), help="A runtime environment, as a YAML file."),
        click.option("--working-dir", type=_FOLDER, help="A folder to ship to the replicas, and to import from."),
        click.option("--route-prefix", help="The path that the application answers at. [/]"),
        click.option("--name", help="The application's name. [default]"),
        _app_dir,
        _address,
        click.argument("arguments", nargs=-1),
        click.argument("target"),
    ):
        command = option(command)
    return command


@click.group(cls=Reporting, mendable=_MENDABLE)
def serve() -> None:
    """Run and manage model endpoints."""
    check_installed("serve")


@serve.command()
@_target_options
@click.option("--blocking/--non-blocking", default=True, help="Whether to stay, and remove the application on exit.")
@click.option("--reload", "-r", is_flag=True, help="Deploy again whenever a Python or YAML file changes.")
def run(address: str | None, app_dir: str, blocking: bool, reload: bool, **given: Any) -> None:
    """Run TARGET until SIGINT or SIGTERM.

    TARGET is MODULE:NAME or a YAML file. ARGUMENTS are KEY=VALUE, for a function that builds the application.
    """
    if reload and not blocking:
        raise click.UsageError("--reload has to stay running, so it cannot go with --non-blocking.")
    target = _Target(**given)
    configuration = target.read()
    _join(address, app_dir, needs_cluster=not blocking)
    if not reload:
        target.deploy(configuration)
    if blocking:
        with until_signalled() as signalled:
            if reload:
                _reload(target, {app_dir, given["working_dir"] or app_dir}, signalled)
            else:
                target.announce()
            wait_for(signalled)
            click.echo("Finishing the requests that have been accepted.", err=True)
            _api.leave(sorted(target.names))
    else:
        target.announce()


@serve.command()
@_target_options
def deploy(address: str | None, app_dir: str, **given: Any) -> None:
    """Deploy TARGET on a started cluster, and leave it running.

    TARGET is as for `run`. Replicas are replaced, unless their deployment states a version and that is unchanged.
    A file also removes the applications that were deployed by import path and that it leaves out.
    """
    target = _Target(**given)
    configuration = target.read()
    _join(address, app_dir)
    target.deploy(configuration)
    target.announce()


@serve.command()
@_address
@click.option("--http-host", help="The address to listen on. [127.0.0.1]")
@click.option("--http-port", type=click.IntRange(0, 65535), help="The port, or 0 for a free one. [8000]")
@click.option(
    "--proxy-location",
    type=click.Choice([location.value for location in ProxyLocation]),
    help="Which nodes answer HTTP. [EveryNode]",
)
def start(address: str | None, http_host: str | None, http_port: int | None, proxy_location: str | None) -> None:
    """Start Serve on a started cluster, with no application."""
    _join(address)
    _api.start(proxy_location, {"host": http_host, "port": http_port})
    for url in _api.status().urls.values():
        click.echo(f"Listening at {url}")


@serve.command()
@_address
@click.option("--name", "-n", help="Show only this application.")
def status(address: str | None, name: str | None) -> None:
    """Show the proxies, applications and deployments, as YAML."""
    _join(address)
    found = _api.status()
    _show(found if name is None else _pick(name, found.applications))


@serve.command()
@_address
@click.option("--name", "-n", help="Show only this application.")
def config(address: str | None, name: str | None) -> None:
    """Show the configuration of the applications that were deployed by import path."""
    _join(address)
    sources = {name: release.source for name, release in _api.releases().items() if release.source}
    _show({"applications": list(sources.values())} if name is None else _pick(name, sources))


@serve.command()
@click.argument("import_paths", nargs=-1, required=True)
@_app_dir
@click.option("--output-path", "-o", type=click.File("w", encoding="utf-8"), help="Write it to this file.")
def build(import_paths: tuple[str, ...], app_dir: str, output_path: Any) -> None:
    """Write a YAML file for the applications at IMPORT_PATHS."""
    sys.path.insert(0, app_dir)
    _alias_ray()
    entries = []
    for number, path in enumerate(import_paths, 1):
        entry = Entry(name=f"app{number}", route_prefix=f"/app{number}" if import_paths[1:] else "/", import_path=path)
        entry.deployments = _importing.describe(entry)
        entries.append(entry)
    _show(Configuration(http_options={"host": "127.0.0.1", "port": 8000}, applications=entries), output_path)


@serve.command()
@_address
@click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
def shutdown(address: str | None, yes: bool) -> None:
    """Finish the requests that have been accepted, and remove every application."""
    _join(address)
    if yes or click.confirm("Remove every application of this cluster?", abort=True):
        _api.shutdown()
        click.echo("Serve has shut down.")


class _Target:
    """What the command line asks to deploy."""

    def __init__(self, target: str, arguments: tuple[str, ...], host: str | None, port: int | None, **flags: Any):
        self._target, self._arguments = target, arguments
        self._http = {name: value for name, value in (("host", host), ("port", port)) if value is not None}
        self._fields = {name: flags[name] for name in ("name", "route_prefix") if flags[name] is not None}
        self._environment = _environment(flags["runtime_env"], flags["runtime_env_json"], flags["working_dir"])
        self.file = os.path.abspath(target) if target.endswith((".yaml", ".yml")) or os.path.isfile(target) else None
        self.names: set[str] = set()

    def read(self) -> Configuration:
        if self._target.endswith(".py") and self.file:
            module = os.path.basename(self._target).removesuffix(".py")
            raise click.UsageError(f"Name the application as MODULE:NAME, such as {module}:app.")
        if self.file is None:
            if strays := [argument for argument in self._arguments if "=" not in argument]:
                raise click.UsageError(f"An argument has the form KEY=VALUE, not {strays[0]!r}.")
            args = dict(argument.split("=", 1) for argument in self._arguments)
            configuration = Configuration(applications=[Entry(import_path=self._target, args=args, **self._fields)])
        elif self._arguments or self._fields:
            raise click.UsageError("With a file, give names, route prefixes and arguments in the file.")
        else:
            configuration = read_configuration(self._target)
        configuration.http_options |= self._http
        for entry in configuration.applications:
            entry.runtime_env = self._environment | entry.runtime_env
        return configuration

    def deploy(self, configuration: Configuration) -> None:
        self.names |= {entry.name for entry in configuration.applications}
        _importing.apply(configuration, click.echo, prune=self.file is not None)

    def announce(self) -> None:
        found = _api.status()
        for name, application in found.applications.items():
            if name in self.names:
                is_routed = found.urls and application.route_prefix
                click.echo(f"Serving {name}" + (f" at {_api.get_url()}{application.route_prefix}" if is_routed else ""))


def _reload(target: _Target, folders: set[str], signalled: threading.Event) -> None:
    import watchfiles

    paths = folders | ({os.path.dirname(target.file)} if target.file else set())
    only = watchfiles.PythonFilter(extra_extensions=(".yaml", ".yml"))
    # The first round is a timeout. By then the watch has begun, so a change during the first deployment is not missed.
    rounds = watchfiles.watch(
        *paths, watch_filter=only, stop_event=signalled, rust_timeout=_WATCH_MS, yield_on_timeout=True
    )
    for number, changes in enumerate(rounds):
        if changes or not number:
            try:
                target.deploy(target.read())
            except _MENDABLE as error:
                click.echo(f"{error}\nWaiting for a change.", err=True)
            else:
                target.announce()


def _environment(file: Any, text: str | None, working_dir: str | None) -> dict[str, Any]:
    import yaml

    if file and text:
        raise click.UsageError("Give only one of --runtime-env and --runtime-env-json.")
    try:
        environment = (yaml.safe_load(file) if file else json.loads(text or "{}")) or {}
    except (yaml.YAMLError, ValueError) as error:
        raise click.UsageError(f"Cannot read the runtime environment: {error}") from None
    if not isinstance(environment, dict):
        raise click.UsageError(f"The runtime environment must be a mapping, not {environment!r}.")
    return environment | ({"working_dir": working_dir} if working_dir else {})


def _join(address: str | None, app_dir: str | None = None, needs_cluster: bool = True) -> None:
    if app_dir is not None:
        sys.path.insert(0, app_dir)
        _alias_ray()
    named = address or os.environ.get("SKATE_ADDRESS") or os.environ.get("RAY_ADDRESS")
    if named and named.startswith(("http://", "https://")):
        raise click.UsageError(f"The address must be the head's own HOST:PORT, as `skate start` prints, not {named}.")
    skate.init(named or ("auto" if needs_cluster else None))


def _alias_ray() -> None:
    """As under `skate run`, the application may be written for Ray. On Ray's own engine that name is taken."""
    if os.environ.get("SKATE_ENGINE") != "ray":
        skate.alias_ray()


def _pick(name: str, found: dict[str, Any]) -> Any:
    if name not in found:
        raise click.ClickException(f"There is no application {name!r}. There are: {', '.join(found) or 'none'}.")
    return found[name]


def _show(value: object, file: Any = None) -> None:
    import yaml

    click.echo(yaml.safe_dump(msgspec.to_builtins(value), sort_keys=False, allow_unicode=True), file, nl=False)
