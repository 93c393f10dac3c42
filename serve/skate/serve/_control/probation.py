"""Decides whether a release that has started is to blame for its replicas' failures, and when it has proved itself."""

from __future__ import annotations

from skate.serve._control.health import FAILED_CHECKS
from skate.serve._control.state import App, Phase, Replica, Strikes
from skate.serve._records import Release

CALM_S = 300.0
"""A release has proved itself after this long without a failure, or longer if its health checks are that slow."""
_STRIKES = 3


def strike(app: App, replica: Replica, why: str, now: float) -> None:
    """Replicas that fail together count once, since a lost node says nothing of their code."""
    strikes = app.strikes.get(replica.version)
    if strikes is None or replica.created_at >= strikes.last_at:
        app.strikes[replica.version] = Strikes(strikes.count + 1 if strikes else 1, now, why)
    app.calm_since = None


def verdict(app: App, release: Release, before: Release | None) -> str:
    """Why `release` should be given up, if it should. Deployments that it left as they were do not count."""
    for name, plan in release.plans.items():
        old = before.plans.get(name) if before else None
        if old and (old.version, old.settings.user_config) == (plan.version, plan.settings.user_config):
            continue
        if (strikes := app.strikes.get(plan.version)) and strikes.count >= _STRIKES:
            return f"{strikes.count} replicas in a row failed soon after starting. {strikes.message}"
        if (failure := app.failure_of(plan)) and not app.replicas_of(plan.version, Phase.RUNNING):
            return failure
    return ""


def is_in_doubt(app: App) -> bool:
    """Whether the live release has failed in a way that it has not lived down. One lost replica may be chance."""
    plans = app.live.plans.values() if app.live else ()
    repeated = {version for version, strikes in app.strikes.items() if strikes.count > 1}
    return any(plan.version in repeated or app.failure_of(plan) for plan in plans)


def observe(app: App, now: float) -> None:
    """Forget the previous release and all strikes, once the live one has been calm for long enough."""
    if app.live is None or not (app.previous or app.strikes):
        return
    plans = app.live.plans.values()
    troubled = (plan for plan in plans if plan.version in app.troubles)
    if app.staged or any(len(app.replicas_of(plan.version, Phase.RUNNING)) < app.count(plan) for plan in troubled):
        app.calm_since = None
    elif app.calm_since is None:
        app.calm_since = now
    else:
        check_s = max(plan.settings.health_check_period_s + plan.settings.health_check_timeout_s for plan in plans)
        if now - app.calm_since > max(CALM_S, (FAILED_CHECKS + 1) * check_s):
            app.previous, app.strikes, app.calm_since = None, {}, None
