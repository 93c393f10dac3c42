"""Decides which replicas to start and stop. It touches no actor and no clock: events come in, and actions go out."""

from __future__ import annotations

import uuid
from collections import Counter, defaultdict
from collections.abc import Generator, Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from skate.serve._control import probation, resources
from skate.serve._control.autoscaler import Autoscaler
from skate.serve._control.changes import keeping_replicas
from skate.serve._control.deadlines import Deadlines
from skate.serve._control.resources import Capacity
from skate.serve._control.state import ACTIVE, App, Phase, Replica, Trouble
from skate.serve._records import Address, Key, Plan, Release, Resources
from skate.serve.exceptions import RayServeException

_SETTLE_S = 0.25
"""The cluster's account of free resources may be this far behind."""
_LONGEST_BACKOFF_S = 30.0
_STUCK_PER_REPLICA = 3
"""With this many waited for, no more are replaced, or a queue of blocking requests would fill the memory with them."""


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


class Hurry(Action):
    """Tell a replica that is draining that it is in the way."""


class Reconciler:
    def __init__(self, apps: dict[str, App]) -> None:
        self.apps = apps
        self._autoscalers: defaultdict[Key, Autoscaler] = defaultdict(Autoscaler)
        self._deadlines = Deadlines()
        self._changed_at = float("-inf")
        """When resources were last taken or given back."""

    def deploy(self, release: Release, limit: Resources | None = None) -> None:
        """`limit` is all that the cluster will ever have, if it cannot grow."""
        app = self.apps.get(release.app) or App(release.app)
        if any(known.id == release.id for known in (*app.releases, *(app.failed or ())[:1])):
            return  # the call was made again after a restart
        self._check(release, limit)
        self.apps[app.name] = app
        self._stage(app, keeping_replicas(release, app.live))
        app.failed = None

    def delete(self, name: str) -> None:
        if app := self.apps.get(name):
            app.outgoing = app.plans
            app.live = app.staged = app.failed = app.previous = None

    def on_placed(self, replica: Replica, now: float) -> None:
        replica.is_placed, self._changed_at = True, now

    def on_work(self, replica: Replica, now: float) -> None:
        """A replica that is starting or being configured has used some CPU."""
        self._deadlines.on_work(replica, now)

    def on_started(self, app: App, replica: Replica, address: Address) -> None:
        if replica.phase is Phase.STARTING:
            replica.phase, replica.address = Phase.RUNNING, address
            app.troubles.pop(replica.version, None)

    def on_configured(self, app: App, replica: Replica, failure: str | None) -> None:
        replica.is_configuring = False
        self._deadlines.forget(replica)
        if failure is None or replica.phase is Phase.STOPPING:  # its replacement will try the same settings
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

    def on_stuck(self, app: App, replica: Replica, why: str) -> None:
        """It gets nothing done. That may be one long request, so it does not count against its release."""
        replica.is_stuck = True
        self.on_unhealthy(app, replica, why)

    def on_failed(self, app: App, replica: Replica, why: str, now: float) -> None:
        """It has died, failed its health check, or stayed stuck until nobody waited for it."""
        if replica.phase is Phase.RUNNING or replica.is_stuck:
            probation.strike(app, replica, why, now)
        self.on_unhealthy(app, replica, why)

    def on_ended(self, app: App, replica: Replica, why: str, now: float) -> None:
        if replica.phase is Phase.STARTING:
            _note_failed_start(app, replica, why, now)
        elif replica.phase is Phase.RUNNING:
            self.on_failed(app, replica, why, now)
        del app.replicas[replica.id]
        self._deadlines.forget(replica)
        self._changed_at = now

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
            actions += self._expire(app, now)
            self._conclude(app)
            self._review(app, now)
            for release, plan in app.current.values():
                actions += self._reconcile(app, release, plan, capacity, now)
            actions += self._retire(app)
            if not (app.releases or app.failed or app.replicas):
                del self.apps[app.name]
        return [*actions, *self._clear_the_way(capacity, now)]

    def _check(self, release: Release, limit: Resources | None) -> None:
        others = [app for app in self.apps.values() if app.name not in (release.app, *release.displaces)]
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
        if limit is not None and (short := resources.lacking(asked, limit)):
            name = min(short)
            raise RayServeException(
                f"The replicas of {release.app!r}{' and the other applications' if others else ''} ask for "
                f"{asked[name]:g} {name} together, and this cluster has {limit.get(name, 0):g}. "
                "Lower num_replicas or ray_actor_options, or declare more in skate.init()."
            )

    def _stage(self, app: App, release: Release) -> None:
        self._unstage(app)
        app.staged = release
        for plan in release.plans.values():
            app.troubles.pop(plan.version, None)
            app.strikes.pop(plan.version, None)
            if config := plan.settings.autoscaling_config:
                old = app.live.plans.get(plan.name) if app.live else None
                # An update starts at least one, or a broken constructor would only show once the old code had gone.
                scale = max(app.count(old), old.version != plan.version) if old else config.initial_replicas or 0
                app.scales[plan.version] = scale

    def _expire(self, app: App, now: float) -> Iterator[Action]:
        """One that is overdue uses up all its attempts, since the service may be down for as long as they take."""
        for replica in app.replicas.values():
            if why := self._deadlines.overdue(app, replica, now):
                plan = app.plans[replica.version]
                if replica.phase is Phase.STARTING:
                    _note_failed_start(app, replica, why, now, plan.settings.max_constructor_retry_count)
                else:
                    self.on_configured(app, replica, why)
                yield _stop(app, replica, plan)

    def _conclude(self, app: App) -> None:
        """Give the staged release the traffic, or give it up."""
        if (staged := app.staged) is None:
            return
        for failure in (*map(app.failure_of, staged.plans.values()), probation.verdict(app, staged, app.live)):
            if failure:
                return self._fail(app, failure)
        for plan in staged.plans.values():
            running = app.replicas_of(plan.version, Phase.RUNNING)
            if len(running) < app.count(plan) or any(one.release != staged.id or one.is_configuring for one in running):
                return
        if not app.is_rolling_back and not (app.previous and probation.is_in_doubt(app)):
            app.previous = app.live
        app.live, app.staged, app.calm_since = staged, app.live, None
        self._unstage(app)
        for other in self._displaced_by(staged):
            if staged.route_prefix and any(one.route_prefix == staged.route_prefix for one in other.releases):
                self.delete(other.name)

    def _review(self, app: App, now: float) -> None:
        """Go back to the previous release if the live one fails. It gets the traffic only once it is ready."""
        live, previous = app.live, app.previous
        if live and previous and not app.staged and (why := probation.verdict(app, live, previous)):
            # Its own route may be another application's by now.
            self._stage(app, replace(previous, route_prefix=live.route_prefix, displaces=[]))
            app.previous, app.failed = None, (live, f"The release is rolled back. {why}")
        probation.observe(app, now)

    def _fail(self, app: App, why: str) -> None:
        assert app.staged is not None
        if app.failed:
            app.failed = app.failed[0], f"{app.failed[1]}\nThe release before it failed too, so this one stays. {why}"
        else:
            app.failed = app.staged, why
        self._unstage(app)

    def _unstage(self, app: App) -> None:
        before, app.staged, app.evicted = app.plans, None, {}
        current = app.current
        app.outgoing = {version: plan for version, plan in before.items() if version not in current}

    def _reconcile(self, app: App, release: Release, plan: Plan, capacity: Capacity, now: float) -> Iterator[Action]:
        active = app.replicas_of(plan.version, *ACTIVE)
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
        if trouble is not None and missing > 0 and release is app.live and resources.is_wanted_by_staged(app, plan):
            # Or replicas that keep failing would keep the room from the release that is to mend them.
            app.evicted[plan.version] = app.evicted.get(plan.version, 0) + missing
            return
        if trouble is not None and trouble.failed_starts:
            is_trying = any(replica.phase is Phase.STARTING for replica in active)
            missing = 0 if is_trying or now < trouble.retry_at else min(missing, 1)
        stuck = sum(replica.is_stuck for replica in app.replicas_of(plan.version))
        missing = min(missing, (_STUCK_PER_REPLICA + 1) * app.count(plan) - stuck - len(active))
        if release is app.staged and resources.rivals(app, set(plan.needs)) and resources.fits(plan.needs, capacity):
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
        if now - self._changed_at < _SETTLE_S or any(
            now - replica.created_at < resources.PLACEMENT_S for replica in unplaced
        ):
            return 0
        starting = app.replicas_of(plan.version, Phase.STARTING)
        is_waiting = any(not replica.is_placed for replica in starting)
        room = min(int(capacity.free.get(name, 0) / amount + 1e-6) for name, amount in plan.needs.items())
        if not is_waiting and (missing <= 0 or room):
            return min(missing, room)
        if (starting and not is_waiting) or any(replica.phase is Phase.STOPPING for replica in alike):
            return 0
        if not (
            rivals := resources.rivals(app, wanted if is_waiting else resources.lacking(plan.needs, capacity.free))
        ):
            return missing  # they wait for what others hold
        victim = min(rivals, key=lambda replica: (plans[replica.version].name != plan.name, replica.is_placed))
        app.evicted[victim.version] = app.evicted.get(victim.version, 0) + 1
        yield _stop(app, victim, plans[victim.version])
        return 0

    def _retire(self, app: App) -> Iterator[Action]:
        """Callers go before the deployments that they call, so that the requests which they have can finish."""
        population = Counter(replica.version for replica in app.replicas.values())
        app.outgoing = {version: plan for version, plan in app.outgoing.items() if population[version]}
        callers = {replica.version for replica in app.replicas.values() if replica.address is not None}
        needed = {
            name for version in callers & set(app.outgoing) for name in app.outgoing[version].dependencies.values()
        }
        for version, plan in app.outgoing.items():
            for replica in app.replicas_of(version, *ACTIVE):
                if version not in needed or replica.phase is Phase.STARTING:
                    yield _stop(app, replica, plan)
        current = app.current
        app.scales = {version: scale for version, scale in app.scales.items() if version in current}
        app.troubles = {version: trouble for version, trouble in app.troubles.items() if version in current}
        app.strikes = {version: strikes for version, strikes in app.strikes.items() if version in current}

    def _displaced_by(self, release: Release) -> list[App]:
        return [self.apps[name] for name in release.displaces if name in self.apps]

    def _clear_the_way(self, capacity: Capacity, now: float) -> Iterator[Action]:
        """Remove or hurry what is due to leave, where it holds resources that other replicas wait for."""
        awaited: set[str] = set()
        for app in self.apps.values():
            awaited |= (own := resources.awaited(app, capacity, now))
            for other in self._displaced_by(app.staged) if app.staged else ():
                if any(own & set(plan.needs) for plan in other.plans.values()):
                    self.delete(other.name)
        for app in self.apps.values():
            for replica in app.replicas.values():
                if replica.phase is Phase.STOPPING and not replica.is_hurried:
                    plan = app.plans[replica.version]
                    # The deployments that it calls stay for as long as it does.
                    held = app.outgoing.values() if replica.version in app.outgoing else [plan]
                    if not app.releases or any(awaited & set(one.needs) for one in held):
                        replica.is_hurried = True
                        yield Hurry(app, replica, plan)


def _note_failed_start(app: App, replica: Replica, why: str, now: float, attempts: int = 1) -> None:
    trouble = app.troubles.setdefault(replica.version, Trouble(why))
    trouble.message = why
    trouble.failed_starts += attempts
    trouble.retry_at = now + min(0.05 * 2 ** min(trouble.failed_starts, 10), _LONGEST_BACKOFF_S)


def _stop(app: App, replica: Replica, plan: Plan) -> Stop:
    replica.phase = Phase.STOPPING
    return Stop(app, replica, plan)
