"""Holds a release's code, and starts its replicas.

The program that deploys makes this actor, so it has that program's import path and runtime environment, which the
replicas inherit from it. As the core keeps a detached actor's arguments, the code outlives both.
"""

from __future__ import annotations

from typing import Any

import skate
from skate.actor import ActorHandle
from skate.serve._control import directory
from skate.serve._records import Plan


def replica_name(app: str, plan: Plan, replica: str) -> str:
    return f"{app}/{plan.name}/{replica}"


class Launcher:
    def __init__(self, definitions: dict[str, bytes]) -> None:
        self._definitions = {name: skate.put(definition) for name, definition in definitions.items()}

    def launch(self, app: str, plan: Plan, replica: str) -> tuple[ActorHandle[Any], skate.ObjectRef[bytes]]:
        from skate.serve._replica.actor import ACTOR_OPTIONS, Replica

        # A replica that names no resource holds none. One that names any would also hold a CPU unasked.
        options = ({"num_cpus": 0} if plan.actor_options else {}) | plan.actor_options | ACTOR_OPTIONS
        options["scheduling_strategy"] = "SPREAD"  # so that the loss of one node does not take them all
        actor = directory.start_actor(Replica, replica_name(app, plan, replica), app, plan, replica, **options)
        return actor, self._definitions[plan.name]
