"""Options for the HTTP proxy and for autoscaling. A dict with the same keys does as well as any of them."""

from __future__ import annotations

import enum
from typing import Annotated, NoReturn

import msgspec

from skate.serve._parsing import Amount, Count, PositiveAmount, PositiveCount

__all__ = ["AutoscalingConfig", "HTTPOptions", "ProxyLocation"]


class AutoscalingConfig(msgspec.Struct, frozen=True, kw_only=True):
    min_replicas: Count = 1
    max_replicas: PositiveCount = 1
    initial_replicas: Count | None = None
    target_ongoing_requests: PositiveAmount = 2
    upscale_delay_s: Amount = 30
    downscale_delay_s: Amount = 600
    downscale_to_zero_delay_s: Amount | None = None
    upscaling_factor: PositiveAmount = 1
    downscaling_factor: PositiveAmount = 1
    metrics_interval_s: PositiveAmount = 0.25
    look_back_period_s: PositiveAmount = 2

    def __post_init__(self) -> None:
        if self.min_replicas > self.max_replicas:
            raise ValueError(f"min_replicas ({self.min_replicas}) is above max_replicas ({self.max_replicas}).")
        if self.initial_replicas is not None and not self.min_replicas <= self.initial_replicas <= self.max_replicas:
            raise ValueError(f"initial_replicas ({self.initial_replicas}) is not within min_replicas to max_replicas.")


class ProxyLocation(str, enum.Enum):
    Disabled = "Disabled"
    HeadOnly = "HeadOnly"
    EveryNode = "EveryNode"


class HTTPOptions(msgspec.Struct, frozen=True, kw_only=True):
    host: Annotated[str, msgspec.Meta(min_length=1)] = "127.0.0.1"
    port: Annotated[int, msgspec.Meta(ge=0, le=65535)] = 8000
    location: ProxyLocation = ProxyLocation.EveryNode
    root_path: Annotated[str, msgspec.Meta(pattern=r"^(/[\w.~-]+)*$")] = ""
    request_timeout_s: Amount | None = None
    keep_alive_timeout_s: PositiveAmount = 90
    client_timeout_s: PositiveAmount = 30
    max_body_bytes: Annotated[int, msgspec.Meta(ge=0)] = 2**30
    max_header_bytes: PositiveCount = 2**16
    forwarded_allow_ips: str = "127.0.0.1,::1"


def gRPCOptions(*args: object, **kwargs: object) -> NoReturn:
    """It can be imported, as programs for Ray do, but not used."""
    raise NotImplementedError("Skate does not support Serve's gRPC ingress. Use HTTP, or a handle.")
