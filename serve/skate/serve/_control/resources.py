"""Decides who holds the resources that an application's replicas need, and who waits for them."""

from __future__ import annotations

from dataclasses import dataclass

from skate.serve._control.state import ACTIVE, App, Replica
from skate.serve._records import Plan, Resources

PLACEMENT_S = 10.0
"""A replica that has no process after this long has no room, although the sum of what is free said otherwise."""


@dataclass(frozen=True)
class Capacity:
    free: Resources
    nodes: list[Resources]
    """What each has in all."""


def lacking(needs: Resources, there: Resources) -> set[str]:
    return {name for name, amount in needs.items() if amount > there.get(name, 0) + 1e-6}


def fits(needs: Resources, capacity: Capacity) -> bool:
    return any(not lacking(needs, node) for node in capacity.nodes)


def rivals(app: App, resources: set[str]) -> list[Replica]:
    """The live replicas that hold any of these, and that the staged release will not keep."""
    assert app.staged is not None
    kept = {staged.version for staged in app.staged.plans.values()}
    live = app.live.plans.values() if app.live else ()
    holders = [old for old in live if old.version not in kept and resources & set(old.needs)]
    return [replica for old in holders for replica in app.replicas_of(old.version, *ACTIVE)]


def is_wanted_by_staged(app: App, live: Plan) -> bool:
    """Whether the staged release has replicas yet to launch that need any of the live plan's resources."""
    plans = app.staged.plans.values() if app.staged else ()
    unlaunched = (plan for plan in plans if len(app.replicas_of(plan.version, *ACTIVE)) < app.count(plan))
    return any(plan.needs.keys() & live.needs.keys() for plan in unlaunched)


def awaited(app: App, capacity: Capacity, now: float) -> set[str]:
    """The resources for lack of which some of the application's replicas cannot start."""
    names: set[str] = set()
    for _, plan in app.current.values():
        active = app.replicas_of(plan.version, *ACTIVE)
        if any(not replica.is_placed and now - replica.created_at > PLACEMENT_S for replica in active):
            names |= set(plan.needs)
        elif len(active) < app.count(plan):
            names |= lacking(plan.needs, capacity.free)
    return names
