"""What drivers, the controller, routers and replicas tell each other about deployments."""

from __future__ import annotations

from typing import Any

import msgspec

from skate.actor import ActorHandle
from skate.serve.config import AutoscalingConfig
from skate.serve.schema import LoggingConfig

NAMESPACE = "serve"
"""Of all Serve's actors."""

Resources = dict[str, float]

_DEFAULT_CAPACITY = 5


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """The options of a deployment that can change while its replicas run."""

    num_replicas: int = 1
    autoscaling_config: AutoscalingConfig | None = None
    user_config: bytes | None = None
    """Pickled."""
    max_ongoing_requests: int | None = None
    max_queued_requests: int | None = None
    max_request_retries: int = 0
    max_constructor_retry_count: int = 3
    health_check_period_s: float = 10
    health_check_timeout_s: float = 30
    startup_timeout_s: float | None = None
    graceful_shutdown_timeout_s: float | None = None
    logging_config: LoggingConfig = LoggingConfig()

    def capacity(self, batch_room: int = 0) -> int:
        """How many requests a replica takes at once, if it takes `batch_room` of them to fill its batches."""
        return self.max_ongoing_requests or max(_DEFAULT_CAPACITY, batch_room)


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    """One deployment of a release."""

    name: str
    version: str
    """Names the replicas that run this plan. A later plan has the same version if they can stay."""
    digest: str
    """Of the `version` that the user stated, and the resources and environment. Without one, no two are alike."""
    launcher: str = ""
    actor_options: dict[str, Any] = {}
    dependencies: dict[str, str] = {}
    """The versions of the deployments that it has handles to, by name."""
    settings: Settings = Settings()

    @property
    def needs(self) -> Resources:
        options = self.actor_options
        named = {"CPU": options.get("num_cpus"), "GPU": options.get("num_gpus"), "memory": options.get("memory")}
        return {name: amount for name, amount in (named | options.get("resources", {})).items() if amount}


class Release(msgspec.Struct, frozen=True, kw_only=True):
    """What one `run` asked for."""

    id: str
    app: str
    ingress: str
    plans: dict[str, Plan]
    route_prefix: str | None = None
    created_at: float = 0
    source: dict[str, Any] | None = None
    """Its entry in a configuration file, if it came from one."""
    displaces: list[str] = []
    """The applications that its file leaves out. It may take their routes and resources."""
    summary: str = ""
    """What it changes, in words. The controller fills this in."""


class Address(msgspec.Struct, frozen=True):
    replica: str
    node_id: str
    folder: str


class Target(msgspec.Struct, frozen=True):
    """Where the requests for a deployment go."""

    replicas: tuple[Address, ...]
    settings: Settings
    failure: str = ""
    """Why there is no replica, if waiting for one is pointless."""


Key = tuple[str, str]
"""An application's name, and a deployment's."""


class Table(msgspec.Struct, frozen=True):
    """All that routers need, so that they can go on without the controller."""

    routes: dict[str, Key] = {}
    targets: dict[Key, Target] = {}
    views: dict[str, dict[Key, Target]] = {}
    """By a caller's version: the targets of its own release, while that is arriving or leaving."""


class Snapshot(msgspec.Struct, frozen=True):
    serial: int
    table: Table
    actors: dict[str, ActorHandle[Any]]
    """By replica."""
    is_last: bool = False
