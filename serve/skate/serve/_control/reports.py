"""What the controller's state means for routers, and for people."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from skate.serve._control.state import App, Phase
from skate.serve._records import Key, Plan, Table, Target
from skate.serve.schema import (
    ApplicationStatus,
    ApplicationStatusOverview,
    DeploymentStatus,
    DeploymentStatusOverview,
)


def routing_table(apps: Iterable[App]) -> Table:
    table = Table()
    for app in apps:
        live = app.live.plans if app.live else {}
        staged = app.staged.plans if app.staged else {}
        for name, plan in (staged | live).items():
            # Once a live replica has made room, the staged ones share the traffic.
            helpers = [staged[name]] if name in staged and app.evicted.get(plan.version) else []
            table.targets[app.name, name] = _target(app, plan, *helpers)
        if app.live and app.live.route_prefix is not None:
            table.routes[app.live.route_prefix] = app.name, app.live.ingress
        plans = app.plans
        for version in plans.keys() - {plan.version for plan in live.values()}:
            view: dict[Key, Target] = {}
            for name, called in plans[version].dependencies.items():
                if called in plans and (
                    (target := _target(app, plans[called])).replicas or version not in app.outgoing
                ):
                    view[app.name, name] = target
            table.views[version] = view
    return table


def _target(app: App, plan: Plan, *helpers: Plan) -> Target:
    running = [replica for source in (plan, *helpers) for replica in app.replicas_of(source.version, Phase.RUNNING)]
    addresses = tuple(replica.address for replica in running if replica.address is not None)
    return Target(addresses, plan.settings, "" if addresses else app.failure_of(plan))


def overview(app: App) -> ApplicationStatusOverview:
    release = app.staged or app.live or (app.failed[0] if app.failed else None)
    plans = (release.plans if app.releases and release else {}) or {plan.name: plan for plan in app.outgoing.values()}
    deployments = {name: _deployment(app, plan) for name, plan in plans.items()}
    sick = [name for name, deployment in deployments.items() if deployment.status is DeploymentStatus.UNHEALTHY]
    status, message = ApplicationStatus.RUNNING, ""
    if app.failed:
        status, message = ApplicationStatus.DEPLOY_FAILED, app.failed[1]
    elif app.staged:
        status = ApplicationStatus.DEPLOYING
    elif not app.live:
        status = ApplicationStatus.DELETING
    elif sick:
        status, message = ApplicationStatus.UNHEALTHY, f"Unhealthy: {', '.join(sick)}."
    return ApplicationStatusOverview(
        status=status,
        message=message,
        route_prefix=release.route_prefix if release else None,
        last_deployed_time_s=release.created_at if release else 0,
        deployments=deployments,
    )


def _deployment(app: App, plan: Plan) -> DeploymentStatusOverview:
    plans = app.plans
    phases = Counter(one.phase.value for one in app.replicas.values() if plans[one.version].name == plan.name)
    own = app.replicas_of(plan.version)
    is_short = sum(replica.phase is Phase.RUNNING for replica in own) < app.count(plan)
    trouble = app.troubles.get(plan.version)
    message = trouble.message if trouble and is_short else ""
    if app.staged or not app.live:
        status = DeploymentStatus.UPDATING
    elif is_short:
        status = DeploymentStatus.UNHEALTHY if trouble else DeploymentStatus.UPSCALING
    elif plan.settings.autoscaling_config and any(replica.phase is Phase.STOPPING for replica in own):
        status = DeploymentStatus.DOWNSCALING
    else:
        status = DeploymentStatus.HEALTHY
    if waiting := sum(replica.phase is Phase.STARTING and not replica.is_placed for replica in own):
        message = message or f"Waiting for {waiting} processes" + (f", each with {plan.needs}." if plan.needs else ".")
    if (leaving := phases[Phase.STOPPING.value]) and (is_short or not app.live):
        message = f"{message} Waiting for {leaving} leaving replicas to finish their requests.".lstrip()
    return DeploymentStatusOverview(status=status, replica_states=dict(phases), message=message)
