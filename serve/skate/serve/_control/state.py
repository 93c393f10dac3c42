"""What the controller knows of an application. It is stored at each change, and read back after a restart."""

from __future__ import annotations

import enum

import msgspec

from skate.serve._records import Address, Plan, Release


class Phase(str, enum.Enum):
    STARTING = "STARTING"
    RUNNING = "RUNNING"
    STOPPING = "STOPPING"


ACTIVE = (Phase.STARTING, Phase.RUNNING)


class Replica(msgspec.Struct):
    id: str
    version: str
    release: str
    """The release whose settings it has, or is taking. It is empty after a failure to take them."""
    created_at: float
    phase: Phase = Phase.STARTING
    is_placed: bool = False
    is_configuring: bool = False
    address: Address | None = None
    is_stuck: bool = False
    """Whether it is leaving because it got nothing done. It stays while a client waits for it."""
    is_hurried: bool = False
    """Whether it has been told that it is in the way, so that streams which may never end cannot keep it."""


class Trouble(msgspec.Struct):
    """The failures of a version's replicas, since one last started."""

    message: str
    failed_starts: int = 0
    retry_at: float = 0


class Strikes(msgspec.Struct):
    """How many of a version's replicas have failed after starting, each in the place of the one before."""

    count: int
    last_at: float
    message: str


class App(msgspec.Struct):
    name: str
    live: Release | None = None
    """The release that has the traffic."""
    staged: Release | None = None
    """The release that gets it once all its replicas are ready."""
    failed: tuple[Release, str] | None = None
    """The latest release and why, if it did not start or was rolled back."""
    previous: Release | None = None
    """The release to go back to, until the live one has proved itself."""
    calm_since: float | None = None
    """Since when the live release has had no failure to make up for."""
    outgoing: dict[str, Plan] = {}
    """By version: what is in neither release, and still has replicas."""
    replicas: dict[str, Replica] = {}
    scales: dict[str, int] = {}
    """By version: what the autoscaler last decided."""
    evicted: dict[str, int] = {}
    """By version: how many live replicas have made room for staged ones."""
    troubles: dict[str, Trouble] = {}
    strikes: dict[str, Strikes] = {}

    @property
    def releases(self) -> list[Release]:
        return [release for release in (self.live, self.staged) if release is not None]

    @property
    def current(self) -> dict[str, tuple[Release, Plan]]:
        """By version. One that is in both releases has the staged settings."""
        return {plan.version: (release, plan) for release in self.releases for plan in release.plans.values()}

    @property
    def plans(self) -> dict[str, Plan]:
        return self.outgoing | {version: plan for version, (_, plan) in self.current.items()}

    @property
    def launchers(self) -> set[str]:
        """Those that hold code which may still be needed."""
        kept = self.previous.plans.values() if self.previous else ()
        return {plan.launcher for plan in (*self.plans.values(), *kept)}

    @property
    def is_rolling_back(self) -> bool:
        return self.staged is not None and self.failed is not None

    def replicas_of(self, version: str, *phases: Phase) -> list[Replica]:
        """In any of these phases, or by default in any at all."""
        return [one for one in self.replicas.values() if one.version == version and one.phase in (phases or Phase)]

    def count(self, plan: Plan) -> int:
        """How many replicas the plan should have."""
        if (config := plan.settings.autoscaling_config) is None:
            count = plan.settings.num_replicas
        else:
            count = min(max(self.scales.get(plan.version, 0), config.min_replicas), config.max_replicas)
        return max(0, count - self.evicted.get(plan.version, 0))

    def failure_of(self, plan: Plan) -> str:
        """Why its replicas cannot start, once they have had all their attempts."""
        trouble = self.troubles.get(plan.version)
        return trouble.message if trouble and trouble.failed_starts >= plan.settings.max_constructor_retry_count else ""
