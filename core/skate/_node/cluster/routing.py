"""Finds lanes on a node among others, where what does not fit here may yet fit elsewhere."""

from __future__ import annotations

from skate._node.cluster.targets import could_hold
from skate._node.groups import Groups, removal
from skate._node.lanes import Definition, Lane, Shape
from skate._node.resources import Pool
from skate._node.routing import Router
from skate._wire.messages import Failure
from skate._wire.peers import Member


class ClusterRouter(Router):
    def __init__(self, me: Member, pool: Pool, groups: Groups) -> None:
        super().__init__(me.id.hex(), pool, groups)
        self._me = me

    def _new_lane(self, shape: Shape) -> Lane:
        if shape.is_guest:
            return super()._new_lane(shape)
        lane = Lane(shape, None)
        is_steered = shape.for_actors or shape.spread or shape.node is not None or shape.placement is not None
        lane.is_home = not is_steered and could_hold(self._me, shape.resources, False)
        return lane

    def _refusal(self, definition: Definition, lane: Lane) -> Failure | None:
        shape = lane.shape
        if shape.is_guest and shape.placement is not None and lane.group is None:
            return removal(shape.placement.group, shape.for_actors)
        return None
