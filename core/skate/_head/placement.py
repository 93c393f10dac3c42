"""The four strategies for laying a group's bundles over nodes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping

from skate._node.groups import largest_first
from skate._node.resources import Pool
from skate._wire.messages import Amounts

Plan = dict[int, bytes]


def plan(strategy: str, bundles: Mapping[int, Amounts], pools: Mapping[bytes, Pool], taken: list[bytes]) -> Plan | None:
    """Give each bundle a node, or none of them. `taken` has the nodes of the group's other bundles.

    The pools are used up.
    """
    if strategy == "STRICT_SPREAD":
        return _match(bundles, {node: pool for node, pool in pools.items() if node not in taken})
    if strategy != "SPREAD":
        ordered = largest_first(list(bundles.values()))
        for node in sorted(pools, key=lambda node: node not in taken):
            if pools[node].acquire_all(ordered) is not None:
                return dict.fromkeys(bundles, node)
    if strategy == "STRICT_PACK":
        return None
    return _one_by_one(bundles, pools, taken, 1 if strategy == "SPREAD" else -1) or _tightly(bundles, pools)


def _hardest_first(bundles: Mapping[int, Amounts], pools: Collection[Pool]) -> list[int]:
    homes = {amounts: sum(pool.room_for(amounts) for pool in pools) for amounts in set(bundles.values())}
    return sorted(bundles, key=lambda index: homes[bundles[index]])


def _one_by_one(
    bundles: Mapping[int, Amounts], pools: Mapping[bytes, Pool], taken: list[bytes], sign: int
) -> Plan | None:
    """Each goes to the node with the fewest of the group's bundles, or with a negative sign, the most."""
    counts, chosen, grants = Counter(taken), Plan(), []
    for index in _hardest_first(bundles, pools.values()):
        for node in sorted(pools, key=lambda node: sign * counts[node]):
            if (grant := pools[node].acquire(bundles[index])) is not None:
                grants.append(grant)
                chosen[index] = node
                counts[node] += 1
                break
        else:
            for grant in grants:
                grant.release()
            return None
    return chosen


def _tightly(bundles: Mapping[int, Amounts], pools: Mapping[bytes, Pool]) -> Plan | None:
    """Each goes where it leaves the least over, which fits some groups that the preferred layout does not."""
    chosen = Plan()
    for index in _hardest_first(bundles, pools.values()):
        amounts = bundles[index]
        leftovers = {
            node: sum(pool.free[name] / amount for name, amount in amounts)
            for node, pool in pools.items()
            if pool.room_for(amounts)
        }
        if not leftovers:
            return None
        chosen[index] = min(leftovers, key=leftovers.__getitem__)
        pools[chosen[index]].acquire(amounts)
    return chosen


def _match(bundles: Mapping[int, Amounts], pools: Mapping[bytes, Pool]) -> Plan | None:
    """A node for each, by augmenting paths, so that a way is found whenever there is one."""
    if len(bundles) > len(pools):
        return None
    homes = {shape: [node for node, pool in pools.items() if pool.room_for(shape)] for shape in set(bundles.values())}
    chosen, tenant = Plan(), dict[bytes, int]()
    for first in bundles:
        reached_from: dict[bytes, int] = {}
        frontier, free = [first], None
        for index in frontier:
            fresh = [node for node in homes[bundles[index]] if node not in reached_from]
            reached_from.update(dict.fromkeys(fresh, index))
            if (free := next((node for node in fresh if node not in tenant), None)) is not None:
                break
            frontier += (tenant[node] for node in fresh)
        if free is None:
            return None
        while free is not None:
            index = tenant[free] = reached_from[free]
            chosen[index], free = free, chosen.get(index)
    return chosen
