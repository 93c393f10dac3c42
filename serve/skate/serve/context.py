"""What code in a replica can learn about where it runs, and for whom."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from skate.serve.exceptions import RayServeException

if TYPE_CHECKING:
    from skate.serve._routing.calls import Call

__all__ = ["ReplicaContext", "get_multiplexed_model_id", "get_replica_context", "get_request_id"]


@dataclass
class ReplicaContext:
    app_name: str
    deployment: str
    replica_tag: str
    servable_object: Any = None
    """The deployment's instance or function, once it has been constructed."""


class RequestContext:
    __slots__ = ("calls", "id", "model_id")

    def __init__(self, id: bytes, model_id: str) -> None:
        self.id, self.model_id = id, model_id
        self.calls: set[Call] = set()
        """The unfinished calls that it has made through handles, which are cancelled with it."""


this_replica: ReplicaContext | None = None
this_request: ContextVar[RequestContext | None] = ContextVar("request", default=None)


def get_replica_context() -> ReplicaContext:
    if this_replica is None:
        raise RayServeException("get_replica_context() can only be called inside a deployment.")
    return this_replica


def get_multiplexed_model_id() -> str:
    """The model that the current request asked for, or "" if it named none."""
    return request.model_id if (request := this_request.get()) else ""


def get_request_id() -> str:
    """The id that the current request has in the access log and in `X-Request-ID`, or "" outside a request."""
    return request.id.decode() if (request := this_request.get()) else ""
