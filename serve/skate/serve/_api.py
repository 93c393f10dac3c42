"""The verbs of Serve."""

from __future__ import annotations

import contextlib
import logging
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

import skate
from skate._common.packages import check_installed
from skate._common.signals import until_signalled, wait_for
from skate._common.text import suggest
from skate.actor import ActorHandle
from skate.exceptions import RayActorError
from skate.serve import context
from skate.serve._control import directory
from skate.serve._deployment import Application, Deployment, parse_logging
from skate.serve._parsing import check_name, check_route_prefix, parse
from skate.serve._records import Release, Snapshot
from skate.serve._release import Draft
from skate.serve._routing import client
from skate.serve.config import HTTPOptions, ProxyLocation, gRPCOptions
from skate.serve.exceptions import RayServeException
from skate.serve.handle import DeploymentHandle
from skate.serve.schema import LoggingConfig, ServeStatus
from skate.util import actor_death

_UNSUPPORTED_HTTP = ("middlewares", "num_cpus", "root_url", "ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_NO_PROXY = (None, "NoServer")
_UNSET: Any = object()


def start(
    proxy_location: ProxyLocation | str | None = None,
    http_options: HTTPOptions | Mapping[str, Any] | None = None,
    grpc_options: object = None,
    logging_config: LoggingConfig | Mapping[str, Any] | None = None,
    *,
    detached: bool = True,
) -> None:
    """Start Serve with these options. `run` does so with the defaults. It always lasts as long as its cluster."""
    if grpc_options:
        gRPCOptions()  # which refuses
    given = msgspec.structs.asdict(http_options) if isinstance(http_options, HTTPOptions) else http_options or {}
    if isinstance(given, Mapping) and (proxy_location or given.get("location", "") in _NO_PROXY):
        given = {**given, "location": proxy_location or ProxyLocation.Disabled}
    http = parse(HTTPOptions, given, "http_options", _UNSUPPORTED_HTTP)
    wanted = directory.Instance(http, parse_logging(logging_config, LoggingConfig()))
    check_installed("serve")
    running = directory.establish(wanted)
    named = [name for name, value in given.items() if value is not None and name not in _UNSUPPORTED_HTTP]
    clashes = [name for name in named if getattr(http, name) != getattr(running.http, name)]
    clashes = [name for name in clashes if name != "port" or http.port]
    if clashes or (logging_config is not None and wanted.logging != running.logging):
        current = f"{clashes[0]}={getattr(running.http, clashes[0])!r}" if clashes else running.logging
        raise RayServeException(f"Serve is running already, with {current}. To change that, call serve.shutdown().")
    controller = directory.require()
    if failure := skate.get(controller.started.remote()):
        if not skate.get(controller.releases.remote()):
            shutdown()  # so that it can be started on another port
        raise RayServeException(failure)


def run(
    target: Application,
    blocking: bool = False,
    name: str = "default",
    route_prefix: str | None = _UNSET,
    logging_config: LoggingConfig | Mapping[str, Any] | None = None,
    *,
    host: str | None = None,
    port: int | None = None,
) -> DeploymentHandle[Any]:
    """Deploy an application, or replace the one with this name. Return its handle once it has the traffic.

    Replicas are replaced, unless their deployment states a `version` and that is unchanged. If the application cannot
    start, whatever had the name goes on serving. `route_prefix` is "/" by default, and None for no route.
    """
    if context.this_replica is not None and context.this_replica.servable_object is None:
        raise RayServeException(
            'A replica cannot call serve.run() as it loads. Put it under `if __name__ == "__main__":`.'
        )
    if not isinstance(target, Application):
        remedy = f"Pass {target.name}.bind(...)" if isinstance(target, Deployment) else "Pass a deployment's .bind(...)"
        raise TypeError(f"serve.run takes an application, not {target!r}. {remedy}.")
    check_name("an application", name)
    check_route_prefix(route_prefix := prefix_for(target, route_prefix))
    parse_logging(logging_config, LoggingConfig())
    start(http_options={"host": host, "port": port})
    logs, is_update = parse_logging(logging_config, default_logging()), name in releases()
    release = Draft(name, target, logs).publish(route_prefix, None)
    deployed = deploy(release)
    _adopt(deployed.controller, deployed.snapshot)
    if is_update and logs.level <= logging.INFO:
        print(deployed.summary, file=sys.stderr)
    if blocking:
        with until_signalled() as signalled:
            wait_for(signalled)
            leave([name])
    return DeploymentHandle(release.ingress, name)


def prefix_for(target: Application, given: str | None = _UNSET) -> str | None:
    return target._deployment._given.get("route_prefix", "/") if given is _UNSET else given


def default_logging() -> LoggingConfig:
    return instance.logging if skate.is_initialized() and (instance := directory.instance()) else LoggingConfig()


class Deployed(NamedTuple):
    controller: ActorHandle[Any]
    snapshot: Snapshot
    summary: str


def deploy(release: Release) -> Deployed:
    controller = directory.require()
    if refusal := skate.get(controller.deploy.remote(release)):
        raise RayServeException(refusal)
    if isinstance(outcome := skate.get(controller.outcome.remote(release.app, release.id)), str):
        raise DeployError(f"Deploying the application {release.app!r} failed. {outcome}")
    return Deployed(controller, *outcome)


class DeployError(RayServeException, RuntimeError):
    pass


def _adopt(controller: ActorHandle[Any], snapshot: Snapshot) -> None:
    """So that this process's next call sees what it has just done."""
    handles = client.connect(controller)
    handles.soon(handles.update, snapshot)


def delete(name: str, _blocking: bool = True) -> None:
    """Remove an application, if there is one. Its replicas finish the requests that they have."""
    if controller := directory.find():
        _adopt(controller, skate.get(controller.delete.remote(name, _blocking)))


def shutdown() -> None:
    """Stop listening, finish the requests that have been accepted, and remove every application."""
    if controller := directory.find():
        with contextlib.suppress(RayActorError):  # another program was doing the same
            skate.get(controller.shutdown.remote())
        skate.kill(controller)
        skate.get(actor_death(controller))
    client.disconnect()


def status() -> ServeStatus:
    found: ServeStatus = skate.get(controller.status.remote()) if (controller := directory.find()) else ServeStatus()
    return found


def get_url() -> str:
    """Where this node's proxy listens, or else the head's, as in "http://127.0.0.1:8000"."""
    if not (urls := status().urls):
        raise RayServeException("Serve has no HTTP proxy. Call serve.run(), or serve.start() without disabling it.")
    return urls.get(skate.get_runtime_context().get_node_id()) or next(iter(urls.values()))


def get_app_handle(name: str) -> DeploymentHandle[Any]:
    return DeploymentHandle(_release(name).ingress, name)


def get_deployment_handle(deployment_name: str, app_name: str | None = None) -> DeploymentHandle[Any]:
    """Inside a deployment, `app_name` is its own by default."""
    if app_name is None:
        if context.this_replica is None:
            raise RayServeException("Outside a deployment, get_deployment_handle() needs an app_name.")
        app_name = context.this_replica.app_name
    known = client.existing()
    if known is None or (app_name, deployment_name) not in known.snapshot.table.targets:
        plans = _release(app_name).plans
        if deployment_name not in plans:
            advice = suggest(deployment_name, plans)
            raise RayServeException(f"The application {app_name!r} has no deployment {deployment_name!r}. {advice}")
    return DeploymentHandle(deployment_name, app_name)


def releases() -> dict[str, Release]:
    found: dict[str, Release] = skate.get(controller.releases.remote()) if (controller := directory.find()) else {}
    return found


def _release(name: str) -> Release:
    skate.get_runtime_context()  # joins the cluster, if need be
    if name not in (known := releases()):
        raise RayServeException(f"There is no application {name!r}. {suggest(name, known)}")
    return known[name]


def leave(names: list[str]) -> None:
    """Remove these applications, and Serve too if it has no others."""
    if releases().keys() <= set(names):
        shutdown()
    for name in names:
        delete(name)
