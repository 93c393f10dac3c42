"""What `@serve.deployment` makes of a class or function, and what `.bind` makes of that."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, NoReturn, TypeVar

import msgspec

import skate
from skate import cloudpickle
from skate.serve._parsing import (
    Amount,
    Count,
    PositiveAmount,
    PositiveCount,
    check_name,
    check_route_prefix,
    parse,
    renamed,
)
from skate.serve._records import Settings
from skate.serve.config import AutoscalingConfig
from skate.serve.handle import DeploymentHandle
from skate.serve.schema import LoggingConfig

C = TypeVar("C", bound=type)

ASGI_APP = "_skate_serve_app"
"""The class attribute that holds an ingress's app, in a tuple so that a function is not taken for a method."""

_USER_CONFIG_BYTES = 2**18
_UNSUPPORTED = (
    "gang_scheduling_config",
    "max_replicas_per_node",
    "placement_group_bundles",
    "placement_group_strategy",
    "request_router_config",
)
_OLD_NAMES = {"max_concurrent_queries": "max_ongoing_requests"}
_OLD_AUTOSCALING_NAMES = {
    "target_num_ongoing_requests_per_replica": "target_ongoing_requests",
    "upscale_smoothing_factor": "upscaling_factor",
    "downscale_smoothing_factor": "downscaling_factor",
}


class _ActorOptions(msgspec.Struct, omit_defaults=True):
    num_cpus: Amount | None = None
    num_gpus: Amount | None = None
    memory: Amount | None = None
    resources: dict[str, Amount] | None = None
    accelerator_type: str | None = None
    runtime_env: Any = None


class Options(msgspec.Struct, frozen=True):
    name: str | None = None
    version: str | None = None
    route_prefix: str | None = None
    num_replicas: Count | Literal["auto"] | None = None
    autoscaling_config: Any = None
    ray_actor_options: Any = None
    user_config: Any = None
    logging_config: Any = None
    max_ongoing_requests: PositiveCount | None = None
    max_queued_requests: Annotated[int, msgspec.Meta(ge=-1, le=10**9)] | None = None
    max_request_retries: Count = 0
    max_constructor_retry_count: PositiveCount = 3
    health_check_period_s: PositiveAmount = 10
    health_check_timeout_s: PositiveAmount = 30
    startup_timeout_s: PositiveAmount | None = None
    graceful_shutdown_timeout_s: Amount | None = None
    graceful_shutdown_wait_loop_s: Amount | None = None
    """Ignored: a replica notices at once that it has drained."""

    @property
    def actor_options(self) -> dict[str, Any]:
        fields = msgspec.structs.asdict(parse(_ActorOptions, self.ray_actor_options or {}, "ray_actor_options"))
        return {name: value for name, value in fields.items() if value is not None}

    def settings(self, logging_config: LoggingConfig) -> Settings:
        """`logging_config` is the application's."""
        fields = {name: getattr(self, name) for name in Settings.__struct_fields__}
        fields["autoscaling_config"] = self._autoscaling()
        fields["num_replicas"] = self.num_replicas if isinstance(self.num_replicas, int) else 1
        fields["logging_config"] = parse_logging(self.logging_config, logging_config)
        if self.user_config is not None:
            fields["user_config"] = pickled = cloudpickle.dumps(self.user_config)
            if len(pickled) > _USER_CONFIG_BYTES:
                raise ValueError(
                    f"user_config takes {len(pickled):,} bytes, and the limit is {_USER_CONFIG_BYTES:,}. "
                    "Pass large values to .bind(), or name a file."
                )
        return Settings(**fields)

    def _autoscaling(self) -> AutoscalingConfig | None:
        given = renamed(self.autoscaling_config, _OLD_AUTOSCALING_NAMES)
        if isinstance(given, dict) and (factor := given.pop("smoothing_factor", None)) is not None:
            given |= {name: factor for name in ("upscaling_factor", "downscaling_factor") if given.get(name) is None}
        if self.num_replicas == "auto" and isinstance(given, Mapping | None):
            given = {"max_replicas": 100, **(given or {})}
        if given is None:
            return None
        if isinstance(self.num_replicas, int):
            raise ValueError('num_replicas must be "auto" or left out, where there is an autoscaling_config.')
        return parse(AutoscalingConfig, given, "autoscaling_config", ("policy", "aggregation_function"))


def parse_logging(given: object, default: LoggingConfig) -> LoggingConfig:
    unsupported = ("logs_dir", "additional_log_standard_attrs")
    return default if given is None else parse(LoggingConfig, given, "logging_config", unsupported)


class Deployment:
    """A class or function, with its options. Each option is also an attribute."""

    def __init__(self, target: Any, given: Mapping[str, Any]) -> None:
        self.func_or_class = target
        self._given = renamed(given, _OLD_NAMES)
        self._options = options = parse(Options, self._given, "deployment's options", _UNSUPPORTED)
        self.name: str = target.__name__ if options.name is None else options.name
        check_name("a deployment", self.name)
        check_route_prefix(options.route_prefix)
        skate.remote(type("Replica", (), {}), **options.actor_options)  # the core checks them
        self._settings = options.settings(LoggingConfig())

    def options(self, **options: Any) -> Deployment:
        """Return this deployment with other options."""
        given, options = dict(self._given), renamed(options, _OLD_NAMES)
        if isinstance(options.get("num_replicas"), int):
            given.pop("autoscaling_config", None)
        elif options.get("autoscaling_config") is not None and given.get("num_replicas") != "auto":
            given.pop("num_replicas", None)
        return Deployment(options.pop("func_or_class", None) or self.func_or_class, given | options)

    def bind(self, /, *args: Any, **kwargs: Any) -> Application:
        """Give it its constructor's arguments. Any application among them arrives as a handle."""
        if not inspect.isclass(self.func_or_class) and (args or kwargs):
            raise TypeError(f"{self.name} is a function, so .bind() takes no arguments. Use a class to keep state.")
        return Application(self, args, kwargs)

    def deploy(self, /, *args: Any, **kwargs: Any) -> None:
        """Retired: runs it as an application of the same name, by default at `/NAME`."""
        from skate.serve._api import run

        run(self.bind(*args, **kwargs), name=self.name, route_prefix=self._given.get("route_prefix", f"/{self.name}"))

    def get_handle(self, sync: bool = True) -> DeploymentHandle[Any]:
        """Retired: a handle to what `deploy` ran. Unless `sync`, `.remote()` is awaited to get the response."""
        return (DeploymentHandle if sync else _TwiceAwaitedHandle)(self.name, self.name)

    def __getattr__(self, name: str) -> Any:
        if name not in Options.__struct_fields__:
            raise AttributeError(f"A deployment has no attribute {name!r}. Its class or function is .func_or_class.")
        if name == "max_ongoing_requests":
            return self._settings.capacity()
        is_resolved = name in ("num_replicas", "autoscaling_config")
        return getattr(self._settings if is_resolved else self._options, name)

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"{self.name} is a deployment. Use serve.run({self.name}.bind(...)), and call the handle.")

    def __mro_entries__(self, bases: object) -> NoReturn:
        raise TypeError(f"Cannot inherit from the deployment {self.name}. Inherit from {self.name}.func_or_class.")

    def __repr__(self) -> str:
        return f"Deployment(name={self.name!r})"


class _TwiceAwaitedHandle(DeploymentHandle[Any]):
    async def remote(self, /, *args: Any, **kwargs: Any) -> Any:
        return super().remote(*args, **kwargs)


class Application:
    """A deployment with its arguments, ready for `serve.run` or for another deployment's `bind`."""

    def __init__(self, deployment: Deployment, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._deployment, self._args, self._kwargs = deployment, args, kwargs

    def __repr__(self) -> str:
        return f"Application({self._deployment.name})"


def deployment(func_or_class: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Make a class or function into a deployment. Use it bare, or with the options in docs/serve.md."""
    if func_or_class is None:
        Deployment(deployment, options)  # a bad option is refused on the line that gave it
        return lambda target: deployment(target, **options)
    if not (inspect.isclass(func_or_class) or inspect.isroutine(func_or_class)):
        raise TypeError(f"serve.deployment takes a class or a function, and options by name, not {func_or_class!r}.")
    return Deployment(func_or_class, options)


def ingress(app: Callable[..., Any]) -> Callable[[C], C]:
    """Send a class's HTTP requests to an ASGI app, or to the one that a function makes in each replica."""
    if not callable(app):
        raise TypeError(f"serve.ingress takes an ASGI app, or a function that returns one, not {app!r}.")

    def decorate(cls: C) -> C:
        if not inspect.isclass(cls):
            raise TypeError(f"serve.ingress goes on a class, below @serve.deployment, not on {cls!r}.")
        setattr(cls, ASGI_APP, (app,))
        return cls

    return decorate
