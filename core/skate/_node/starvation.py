"""Warns about work that waits for resources which other work holds."""

from __future__ import annotations

import math
from collections import Counter

from skate._node.groups import Groups
from skate._node.lanes import Lane
from skate._node.resources import Pool, describe
from skate._node.scheduler import Scheduler

PATIENCE_S = 5.0
_NAMED = 8


def warn_of_starvation(scheduler: Scheduler, groups: Groups, pool: Pool, now: float) -> None:
    """Each stall is reported once. Waiting behind tasks of the same lane is ordinary queueing, and is not."""
    for lane in scheduler.waiting.firsts():
        if not lane.queue or _is_moving(lane, scheduler) or (lane.group is not None and not lane.group.pools):
            lane.stalled_since = None
        elif lane.stalled_since is None:
            lane.stalled_since = now
        elif now - lane.stalled_since > PATIENCE_S:
            lane.stalled_since = math.inf
            name = next(iter(lane.queue.values())).work.name
            who = f"The actor {name}" if lane.shape.for_actors else f"The task {name}()"
            others = f" (with {len(lane.queue) - 1:,} more behind it)" if len(lane.queue) > 1 else ""
            wanted = {name for name, _ in lane.shape.resources}
            holders = _holders(scheduler, groups, wanted, lane)
            lane.shape.job.warn(_warning(who + others, describe(lane.shape.resources), holders, pool))
    for bundles, line in groups.pending.items():
        group = next(iter(line.values()))
        if now - group.created_at > PATIENCE_S:
            group.created_at = math.inf
            holders = _holders(scheduler, groups, {name for bundle in bundles for name, _ in bundle}, None)
            who = f"The placement group {group.request.name or group.id.hex()}"
            group.job.warn(_warning(who, ", ".join(map(describe, bundles[:_NAMED])), holders, pool))


def _is_moving(lane: Lane, scheduler: Scheduler) -> bool:
    return lane.leases > 0 and any(lease.lane is lane and not lease.is_blocked for lease in scheduler.leases.values())


def _holders(scheduler: Scheduler, groups: Groups, wanted: set[str], lane: Lane | None) -> Counter[str]:
    within = None if lane is None else lane.group
    holders: Counter[str] = Counter()
    for worker, lease in scheduler.leases.items():
        held = [(name, amount) for name, amount in lease.grant.amounts if name != "CPU" or not lease.grant.lent_cpu]
        if lease.lane.group is within and wanted & dict(held).keys():
            task = worker.running()
            who = f"actor {lease.name}" if lease.name else f"task {task.work.name}()" if task else "an exiting worker"
            holders[f"{who} {describe(held)}"] += 1
    for group in groups.live.values() if within is None else ():
        for grant in group.grants:
            if wanted & dict(grant.amounts).keys():
                holders[f"placement group {group.request.name or group.id.hex()} {describe(grant.amounts)}"] += 1
    return holders


def _warning(who: str, asked: str, holders: Counter[str], pool: Pool) -> str:
    held = "; ".join(f"{count} x {holder}" for holder, count in holders.most_common(_NAMED))
    cause = f"Held by: {held}." if held else "It is held back to limit the number of processes, or their memory."
    return (
        f"{who} has waited over {PATIENCE_S:g} s for {asked}. {cause} The node has {describe(pool.total.items())}. "
        "It will start when they are released. If they never are, ask for less, or give the cluster more."
    )
