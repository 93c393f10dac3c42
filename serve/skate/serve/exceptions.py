"""The errors of Serve. What a deployment raises reaches its caller as a `RayTaskError`."""

from __future__ import annotations

from skate.exceptions import TaskCancelledError

__all__ = ["BackPressureError", "DeploymentUnavailableError", "RayServeException", "RequestCancelledError"]


class RayServeException(Exception):
    """The base of Serve's own errors."""


class BackPressureError(RayServeException):
    """Every replica is busy and the queue is full. The request never began."""


class DeploymentUnavailableError(RayServeException):
    """The deployment has no replica, because none can start. The request never began."""


class RequestCancelledError(RayServeException, TaskCancelledError):
    """The request was cancelled."""
