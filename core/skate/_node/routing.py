"""Finds the lane for a definition's tasks, or the reason that they could never run."""

from __future__ import annotations

from weakref import WeakValueDictionary

from skate._node.clients import Client
from skate._node.groups import Groups, removal
from skate._node.lanes import Definition, Lane, Route, Shape
from skate._node.resources import Pool, describe
from skate._wire import limits
from skate._wire.messages import Failure

_ROUTES_KEPT = 256


class Router:
    def __init__(self, node_id: str, pool: Pool, groups: Groups) -> None:
        self._node_id, self._pool, self._groups = node_id, pool, groups
        self._lanes: WeakValueDictionary[Shape, Lane] = WeakValueDictionary()

    def route(self, definition: Definition, caller: Client) -> Route:
        key = caller.depth, caller.placement
        if (route := definition.routes.get(key)) is None:
            if len(definition.routes) > _ROUTES_KEPT:
                definition.routes.clear()
            route = definition.routes[key] = self._plan(definition, caller)
        return route

    def _plan(self, definition: Definition, caller: Client) -> Route:
        shape = Shape.of(definition.needs, caller, for_actors=definition.house is not None)
        if (lane := self._lanes.get(shape)) is None:
            lane = self._lanes[shape] = self._new_lane(shape)
        if shape.depth > limits.NESTING_DEPTH:
            name = definition.work.name
            text = f"{name}() is nested over {limits.NESTING_DEPTH:,} calls deep. Look for endless recursion."
            return Route(definition, lane, Failure("RaySystemError", text))
        return Route(definition, lane, self._refusal(definition, lane))

    def _new_lane(self, shape: Shape) -> Lane:
        return Lane(shape, self._groups.live.get(shape.placement.group) if shape.placement else None)

    def _refusal(self, definition: Definition, lane: Lane) -> Failure | None:
        needs, shape, name = definition.needs, lane.shape, definition.work.name
        kind = "ActorUnschedulableError" if shape.for_actors else "TaskUnschedulableError"
        if needs.node not in (None, self._node_id) and not needs.soft:
            return Failure(kind, f"{name}() must run on the node {needs.node}, which is not in skate.nodes().")
        if shape.placement is None and needs.wants_cpus_present and "CPU" not in self._pool.total:
            return Failure(kind, f"{name}() needs a node with a CPU, and there is none. Give it num_cpus=0.")
        if shape.placement is None:
            pools, where, remedy = [self._pool], "the cluster has", "declare more in skate.init()"
        elif lane.group is None:
            return removal(shape.placement.group, shape.for_actors)
        else:
            bundles = [Pool.like(bundle) for bundle in lane.group.request.bundles]
            pools, where, remedy = lane.bundles(bundles), "its placement group offers", "make the bundles larger"
        if any(pool.emptied().acquire(shape.resources) for pool in pools):
            return None
        offered = ", ".join(describe(pool.total.items()) for pool in pools[:20])
        return Failure(
            kind,
            f"{name}() can never be scheduled: it asks for {describe(shape.resources)}, and {where} {offered}. "
            f"Ask for less, or {remedy}.",
        )
