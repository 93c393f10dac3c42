"""Decides which replicas to start and stop. It touches no actor and no clock: events come in, and actions go out."""

from __future__ import annotations

import uuid
from collections import Counter, defaultdict
from collections.abc import Generator, Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from skate.serve._control.autoscaler import Autoscaler
from skate.serve._control.state import App, Phase, Replica, Trouble
from skate.serve._records import Address, Key, Plan, Release, Resources
from skate.serve.exceptions import RayServeException

_SETTLE_S = 0.25
"""The cluster's account of free resources may be this far behind."""
_PLACEMENT_S = 10.0
"""A replica that has no process after this long has no room, although the sum of what is free said otherwise."""
_LONGEST_BACKOFF_S = 30.0

_ACTIVE = (Phase.STARTING, Phase.RUNNING)


@dataclass(frozen=True)
class Action:
    app: App
    replica: Replica
    plan: Plan


class Launch(Action):
    pass


class Configure(Action):
    pass


class Stop(Action):
    """Drain the replica if it has started, and end it."""


@dataclass(frozen=True)
class Capacity:
    free: Resources
    nodes: list[Resources]
    """What each has in all."""


class Reconciler:
    def __init__(self, apps: dict[str, App]) -> None:
        self.apps = apps
        self._autoscalers: defaultdict[Key, Autoscaler] = defaultdict(Autoscaler)
        self._changed_at = float("-inf")
        """When resources were last taken or given back."""

    def deploy(self, release: Release, limit: Resources | None = None) -> None:
        """`limit` is all that the cluster will ever have, if it cannot grow."""
        app = self.apps.get(release.app) or App(release.app)
        if any(known.id == release.id for known in (*app.releases, *(app.failed or ())[:1])):
            return  # the call was made again after a restart
        self._check(release, limit)
        self.apps[app.name] = app
        self._unstage(app)
        app.staged, app.failed = _keeping_replicas(release, app.live), None
        for plan in app.staged.plans.values():
            app.troubles.pop(plan.version, None)
            if config := plan.settings.autoscaling_config:
                old = app.live.plans.get(plan.name) if app.live else None
                # An update starts at least one, or a broken constructor would only show once the old code had gone.
                scale = max(app.count(old), old.version != plan.version) if old else config.initial_replicas or 0
                app.scales[plan.version] = scale

    def delete(self, name: str) -> None:
        if app := self.apps.get(name):
            app.outgoing = app.plans
            app.live = app.staged = app.failed = None

    def on_placed(self, replica: Replica, now: float) -> None:
        replica.is_placed, self._changed_at = True, now

    def on_started(self, app: App, replica: Replica, address: Address) -> None:
        if replica.phase is Phase.STARTING:
            replica.phase, replica.address = Phase.RUNNING, address
            app.troubles.pop(replica.version, None)

    def on_configured(self, app: App, replica: Replica, failure: str | None) -> None:
        replica.is_configuring = False
        if failure is None:
            return
        if app.staged and replica.release == app.staged.id:
            self._fail(app, failure)
        elif app.live and replica.release == app.live.id:
            self.on_unhealthy(app, replica, failure)
        replica.release = ""

    def on_unhealthy(self, app: App, replica: Replica, why: str) -> None:
        """Its supervisor is ending it already."""
        if replica.phase is Phase.RUNNING:
            app.troubles.setdefault(replica.version, Trouble(why))
            replica.phase = Phase.STOPPING

    def on_ended(self, app: App, replica: Replica, why: str, now: float) -> None:
        del app.replicas[replica.id]
        self._changed_at = now
        if replica.phase is Phase.STOPPING:
            return
        trouble = app.troubles.setdefault(replica.version, Trouble(why))
        if replica.phase is Phase.STARTING:
            trouble.message = why
            trouble.failed_starts += 1
            trouble.retry_at = now + min(0.05 * 2 ** min(trouble.failed_starts, 10), _LONGEST_BACKOFF_S)

    def on_load(self, key: Key, router: str, load: float, now: float) -> None:
        self._autoscalers[key].report(router, load, now)

    def autoscale(self, now: float) -> None:
        scaled = set()
        for app in self.apps.values():
            for plan in app.live.plans.values() if app.live else ():
                if (config := plan.settings.autoscaling_config) and not app.evicted.get(plan.version):
                    scaled.add(key := (app.name, plan.name))
                    app.scales[plan.version] = self._autoscalers[key].decide(config, app.count(plan), now)
        for key in self._autoscalers.keys() - scaled:
            del self._autoscalers[key]

    def step(self, capacity: Capacity, now: float) -> list[Action]:
        actions: list[Action] = []
        for app in list(self.apps.values()):
            self._conclude(app)
            for release, plan in app.current.values():
                actions += self._reconcile(app, release, plan, capacity, now)
            actions += self._retire(app)
            if not (app.releases or app.failed or app.replicas):
                del self.apps[app.name]
        return actions

    def _check(self, release: Release, limit: Resources | None) -> None:
        others = [app for app in self.apps.values() if app.name != release.app]
        for app in others:
            if release.route_prefix and any(other.route_prefix == release.route_prefix for other in app.releases):
                raise RayServeException(
                    f"The application {app.name!r} has the route prefix {release.route_prefix!r} already. "
                    "Choose another route_prefix, or use that name to replace it."
                )
        asked: defaultdict[str, float] = defaultdict(float)
        for other in (release, *(app.releases[-1] for app in others if app.releases)):
            for plan in other.plans.values():
                config = plan.settings.autoscaling_config
                least = plan.settings.num_replicas if config is None else config.min_replicas
                if config is not None and other is release:
                    least = config.initial_replicas or least
                for name, amount in plan.needs.items():
                    asked[name] += amount * least
        if limit is not None and (short := _lacking(asked, limit)):
            name = min(short)
            raise RayServeException(
                f"The replicas of {release.app!r}{' and the other applications' if others else ''} ask for "
                f"{asked[name]:g} {name} together, and this cluster has {limit.get(name, 0):g}. "
                "Lower num_replicas or ray_actor_options, or declare more in skate.init()."
            )

    def _conclude(self, app: App) -> None:
        """Give the staged release the traffic, or give it up."""
        if (staged := app.staged) is None:
            return
        for plan in staged.plans.values():
            if failure := app.failure_of(plan):
                return self._fail(app, failure)
        for plan in staged.plans.values():
            running = app.replicas_of(plan.version, Phase.RUNNING)
            if len(running) < app.count(plan) or any(one.release != staged.id or one.is_configuring for one in running):
                return
        app.live, app.staged = staged, app.live
        self._unstage(app)

    def _fail(self, app: App, why: str) -> None:
        assert app.staged is not None
        app.failed = app.staged, why
        self._unstage(app)

    def _unstage(self, app: App) -> None:
        before, app.staged, app.evicted = app.plans, None, {}
        current = app.current
        app.outgoing = {version: plan for version, plan in before.items() if version not in current}

    def _reconcile(self, app: App, release: Release, plan: Plan, capacity: Capacity, now: float) -> Iterator[Action]:
        active = app.replicas_of(plan.version, *_ACTIVE)
        missing = app.count(plan) - len(active)
        # Those that serve nobody yet go first, and then the newest.
        active.sort(key=lambda replica: (replica.phase is Phase.STARTING, replica.created_at), reverse=True)
        for replica in active[: max(0, -missing)]:
            yield _stop(app, replica, plan)
        for replica in active:
            if replica.phase is Phase.RUNNING and replica.release != release.id and not replica.is_configuring:
                replica.release, replica.is_configuring = release.id, True
                yield Configure(app, replica, plan)
        trouble = app.troubles.get(plan.version)
        if trouble is not None and trouble.failed_starts:
            is_trying = any(replica.phase is Phase.STARTING for replica in active)
            missing = 0 if is_trying or now < trouble.retry_at else min(missing, 1)
        if release is app.staged and self._rivals(app, set(plan.needs)) and _fits(plan.needs, capacity):
            missing = yield from self._make_room(app, plan, missing, capacity, now)
        for _ in range(missing):
            replica = Replica(uuid.uuid4().hex[:10], plan.version, release.id, now)
            app.replicas[replica.id] = replica
            yield Launch(app, replica, plan)

    def _make_room(
        self, app: App, plan: Plan, missing: int, capacity: Capacity, now: float
    ) -> Generator[Action, None, int]:
        """Return how many replicas can start beside the live ones. If none can, stop one of those."""
        plans, wanted = app.plans, set(plan.needs)
        alike = [replica for replica in app.replicas.values() if wanted & set(plans[replica.version].needs)]
        unplaced = [replica for replica in alike if not replica.is_placed and replica.phase is Phase.STARTING]
        if now - self._changed_at < _SETTLE_S or any(now - replica.created_at < _PLACEMENT_S for replica in unplaced):
            return 0
        starting = app.replicas_of(plan.version, Phase.STARTING)
        is_stuck = any(not replica.is_placed for replica in starting)
        room = min(int(capacity.free.get(name, 0) / amount + 1e-6) for name, amount in plan.needs.items())
        if not is_stuck and (missing <= 0 or room):
            return min(missing, room)
        if (starting and not is_stuck) or any(replica.phase is Phase.STOPPING for replica in alike):
            return 0
        if not (rivals := self._rivals(app, wanted if is_stuck else _lacking(plan.needs, capacity.free))):
            return missing  # they wait for what others hold
        victim = min(rivals, key=lambda replica: (plans[replica.version].name != plan.name, replica.is_placed))
        app.evicted[victim.version] = app.evicted.get(victim.version, 0) + 1
        yield _stop(app, victim, plans[victim.version])
        return 0

    def _rivals(self, app: App, resources: set[str]) -> list[Replica]:
        """The live replicas that hold any of these, and that the staged release will not keep."""
        assert app.staged is not None
        kept = {staged.version for staged in app.staged.plans.values()}
        live = app.live.plans.values() if app.live else ()
        holders = [old for old in live if old.version not in kept and resources & set(old.needs)]
        return [replica for old in holders for replica in app.replicas_of(old.version, *_ACTIVE)]

    def _retire(self, app: App) -> Iterator[Action]:
        """Callers go before the deployments that they call, so that the requests which they have can finish."""
        population = Counter(replica.version for replica in app.replicas.values())
        app.outgoing = {version: plan for version, plan in app.outgoing.items() if population[version]}
        callers = {replica.version for replica in app.replicas.values() if replica.address is not None}
        needed = {
            name for version in callers & set(app.outgoing) for name in app.outgoing[version].dependencies.values()
        }
        for version, plan in app.outgoing.items():
            for replica in app.replicas_of(version, *_ACTIVE):
                if version not in needed or replica.phase is Phase.STARTING:
                    yield _stop(app, replica, plan)
        current = app.current
        app.scales = {version: scale for version, scale in app.scales.items() if version in current}
        app.troubles = {version: trouble for version, trouble in app.troubles.items() if version in current}


def _stop(app: App, replica: Replica, plan: Plan) -> Stop:
    replica.phase = Phase.STOPPING
    return Stop(app, replica, plan)


def _lacking(needs: Resources, there: Resources) -> set[str]:
    return {name for name, amount in needs.items() if amount > there.get(name, 0) + 1e-6}


def _fits(needs: Resources, capacity: Capacity) -> bool:
    return any(not _lacking(needs, node) for node in capacity.nodes)


def _keeping_replicas(release: Release, live: Release | None) -> Release:
    """Give the live versions to the plans whose replicas can stay."""
    old = live.plans if live else {}
    same = [plan for plan in release.plans.values() if plan.name in old and old[plan.name].digest == plan.digest]
    is_retuned = any(plan.settings != old[plan.name].settings for plan in same)
    kept = {plan.name: old[plan.name] for plan in same if is_retuned or plan.is_versioned}
    sources = release.plans | kept
    plans = {
        name: replace(
            plan,
            version=sources[name].version,
            launcher=sources[name].launcher,
            dependencies={other: sources[other].version for other in plan.dependencies},
        )
        for name, plan in release.plans.items()
    }
    return replace(release, plans=plans)
