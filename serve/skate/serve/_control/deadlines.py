"""Decides when a replica has taken too long to start, or to take a new `user_config`."""

from __future__ import annotations

from dataclasses import dataclass

from skate.serve._control.state import App, Phase, Replica

# Where no limit is stated. Loading a large model takes long, but keeps the process working.
IDLE_S = 600.0
IDLE_IN_AN_OUTAGE_S = 120.0
"""Once live replicas have been stopped to make room."""
LONGEST_S = 3600.0


@dataclass
class _Timer:
    step: str
    began_at: float
    worked_at: float


class Deadlines:
    """They are not stored, so a controller that restarts gives each replica its whole time again."""

    def __init__(self) -> None:
        self._timers: dict[str, _Timer] = {}

    def on_work(self, replica: Replica, now: float) -> None:
        if timer := self._timers.get(replica.id):
            timer.worked_at = now

    def forget(self, replica: Replica) -> None:
        self._timers.pop(replica.id, None)

    def overdue(self, app: App, replica: Replica, now: float) -> str:
        """What the replica has not done in time, if anything."""
        if (step := _step(app, replica)) is None:
            self.forget(replica)
            return ""
        if (timer := self._timers.get(replica.id)) is None or timer.step != step:
            timer = self._timers[replica.id] = _Timer(step, now, now)
        plan = app.plans[replica.version]
        idle_s = IDLE_IN_AN_OUTAGE_S if app.evicted else IDLE_S
        stated_s = plan.settings.startup_timeout_s
        if now - timer.began_at > (limit_s := stated_s or LONGEST_S):
            how = f"within {limit_s:g} s"
        elif stated_s is None and now - timer.worked_at > idle_s:
            how = f"and was idle for {idle_s:g} s"
        else:
            return ""
        return (
            f"A replica of {plan.name!r} in the application {app.name!r} did not {step} {how}. "
            "If it needs longer, give the deployment a larger startup_timeout_s."
        )


def _step(app: App, replica: Replica) -> str | None:
    if replica.phase is Phase.RUNNING and replica.is_configuring:
        return "finish reconfigure()"
    if replica.phase is not Phase.STARTING:
        return None
    if replica.is_placed:
        return "finish starting"
    # Waiting for a node harms nobody, unless live replicas have gone to make room.
    leaving = (other for other in app.replicas.values() if other.phase is Phase.STOPPING)
    has_room = app.evicted and not any(app.plans[other.version].needs for other in leaving)
    return "get a process" if has_room and app.staged and replica.release == app.staged.id else None
