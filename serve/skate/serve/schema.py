"""Logging options, and what `status` returns."""

from __future__ import annotations

import enum
import logging
from typing import Literal

import msgspec

__all__ = [
    "ApplicationStatus",
    "ApplicationStatusOverview",
    "DeploymentStatus",
    "DeploymentStatusOverview",
    "LoggingConfig",
    "ProxyStatus",
    "ServeStatus",
]


class LoggingConfig(msgspec.Struct, frozen=True, kw_only=True):
    enable_access_log: bool = True
    log_level: int | str = "INFO"
    encoding: Literal["TEXT", "JSON"] = "TEXT"

    def __post_init__(self) -> None:
        if not isinstance(self.level, int):
            raise ValueError(f'log_level must be a level such as "INFO" or logging.INFO, not {self.log_level!r}.')

    @property
    def level(self) -> int:
        return self.log_level if isinstance(self.log_level, int) else logging.getLevelName(self.log_level.upper())


class _Word(str, enum.Enum):
    def __str__(self) -> str:
        return self.name


class ApplicationStatus(_Word):
    NOT_STARTED = "NOT_STARTED"
    DEPLOYING = "DEPLOYING"
    RUNNING = "RUNNING"
    DEPLOY_FAILED = "DEPLOY_FAILED"
    UNHEALTHY = "UNHEALTHY"
    DELETING = "DELETING"


class DeploymentStatus(_Word):
    UPDATING = "UPDATING"
    HEALTHY = "HEALTHY"
    UNHEALTHY = "UNHEALTHY"
    UPSCALING = "UPSCALING"
    DOWNSCALING = "DOWNSCALING"


class ProxyStatus(_Word):
    STARTING = "STARTING"
    HEALTHY = "HEALTHY"
    UNHEALTHY = "UNHEALTHY"


class DeploymentStatusOverview(msgspec.Struct, kw_only=True):
    status: DeploymentStatus
    replica_states: dict[str, int]
    message: str = ""


class ApplicationStatusOverview(msgspec.Struct, kw_only=True):
    status: ApplicationStatus
    route_prefix: str | None
    last_deployed_time_s: float
    deployments: dict[str, DeploymentStatusOverview]
    message: str = ""


class ServeStatus(msgspec.Struct, kw_only=True):
    proxies: dict[str, ProxyStatus] = {}
    """By node id."""
    urls: dict[str, str] = {}
    """Where each node's proxy listens, by node id. The head's comes first."""
    applications: dict[str, ApplicationStatusOverview] = {}
