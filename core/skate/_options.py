"""Checks the options of tasks, actors and methods where they are passed."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from skate._checks import Check, check_keywords, is_amount, is_count, is_flag, is_limit, is_text
from skate._wire import limits
from skate.runtime_env import RuntimeEnv


@dataclass(frozen=True)
class Options:
    """None stands for a default that depends on what the options are for."""

    name: str | None = None
    num_cpus: float | None = None
    num_gpus: float | None = None
    memory: float | None = None
    resources: dict[str, float] = field(default_factory=dict)
    accelerator_type: str | None = None
    runtime_env: dict[str, Any] = field(default_factory=dict)
    scheduling_strategy: Any = None
    enable_task_events: bool = True

    num_returns: int | Literal["streaming"] | None = None
    max_retries: int = 3
    retry_exceptions: bool | Iterable[type[BaseException]] = False
    max_calls: int | None = None
    timeout_s: float | None = None
    _generator_backpressure_num_objects: int = -1

    namespace: str | None = None
    lifetime: str | None = None
    get_if_exists: bool = False
    max_restarts: int = 0
    max_task_retries: int = 0
    max_concurrency: int | None = None
    concurrency_groups: dict[str, int] = field(default_factory=dict)
    concurrency_group: str = ""

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Options:
        """Build from options that have been checked."""
        known = {name: value for name, value in given.items() if value is not None and name in cls.__annotations__}
        if (group := given.get("placement_group", "default")) != "default":
            from skate.util.scheduling_strategies import PlacementGroupSchedulingStrategy

            if "scheduling_strategy" in known and group is not None:
                raise ValueError("Give either placement_group or scheduling_strategy, not both.")
            index = given.get("placement_group_bundle_index")
            capture = given.get("placement_group_capture_child_tasks")
            strategy = PlacementGroupSchedulingStrategy(group, -1 if index is None else index, capture)
            known.setdefault("scheduling_strategy", strategy)
        return cls(**{name: _snapshot(value) for name, value in known.items()})

    def demand(self, for_actor: bool) -> dict[str, float]:
        """The resources to hold. An actor that names none, memory aside, holds no CPU."""
        wants_cpu = not for_actor or self.num_gpus is not None or self.resources or self.accelerator_type
        demand = {
            "CPU": (1 if wants_cpu else 0) if self.num_cpus is None else self.num_cpus,
            "GPU": self.num_gpus,
            "memory": self.memory,
            **self.resources,
        }
        if self.accelerator_type:
            demand[f"accelerator_type:{self.accelerator_type}"] = 0.001
        return {name: float(amount) for name, amount in demand.items() if amount}

    @property
    def calls_per_process(self) -> int:
        """0 is without limit. Libraries keep a GPU's memory until their process ends."""
        return int(bool(self.num_gpus) if self.max_calls is None else self.max_calls)


def _snapshot(value: Any) -> Any:
    """Options are read at the first call, and the caller may have changed its dicts and lists by then."""
    if isinstance(value, Mapping):
        return {key: _snapshot(item) for key, item in value.items()}
    return list(value) if isinstance(value, list) else value


def check_fits(name: str, demand: dict[str, float], strategy: Any) -> None:
    """`strategy` names a placement group."""
    bundles, index = strategy.placement_group.bundle_specs, int(strategy.placement_group_bundle_index)
    bundles = bundles if index < 0 else [bundles[index]]
    if not any(all(bundle.get(key, 0) >= amount for key, amount in demand.items()) for bundle in bundles):
        raise ValueError(
            f"{name} asks for {demand}, which does not fit the bundles {bundles[:20]} of its placement group. "
            "Ask for less (a task asks for one CPU by default), or make the bundles larger."
        )


def check_gpus(name: str, value: Any) -> None:
    is_amount(name, value)
    if value > 1 and value != math.floor(value):
        raise ValueError(f"{name} must be a whole number when it is above 1, not {value}: a share is of one GPU.")


def check_resources(name: str, value: Any) -> None:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise TypeError(f"{name} must be a dict from names to amounts, not {value!r}.")
    for key, amount in value.items():
        if option := {"CPU": "num_cpus", "GPU": "num_gpus"}.get(key):
            raise ValueError(f"{name} cannot contain {key!r}. Use {option}={amount!r} instead.")
        is_amount(f"{name}[{key!r}]", amount)


def _check_returns(name: str, value: Any) -> None:
    if value == "dynamic":
        raise ValueError(f'Skate does not support {name}="dynamic". Use "streaming", the default for generators.')
    if value != "streaming":
        is_count(0, limits.RETURNS)(name, value)


def _check_retry_exceptions(name: str, value: Any) -> None:
    if isinstance(value, bool):
        return
    if not isinstance(value, list | tuple) or not all(
        isinstance(item, type) and issubclass(item, BaseException) for item in value
    ):
        raise TypeError(f"{name} must be True, False or a list of exception classes, not {value!r}.")


def _check_strategy(name: str, value: Any) -> None:
    from skate.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

    if isinstance(value, PlacementGroupSchedulingStrategy | NodeAffinitySchedulingStrategy):
        return
    if value not in ("DEFAULT", "SPREAD"):
        raise ValueError(
            f'{name} must be "DEFAULT", "SPREAD" or a class from skate.util.scheduling_strategies, not {value!r}.'
        )


def check_lifetime(name: str, value: Any) -> None:
    if value not in ("detached", "non_detached"):
        raise ValueError(f'{name} must be None, "detached" or "non_detached", not {value!r}.')


def _check_groups(name: str, value: Any) -> None:
    if not isinstance(value, dict):
        raise TypeError(f"{name} must be a dict from names to sizes, not {value!r}.")
    for key, size in value.items():
        is_text(f"A name in {name}", key)
        is_count(1)(f"{name}[{key!r}]", size)


def _check_timeout(name: str, value: Any) -> None:
    is_amount(name, value)
    if value == 0:
        raise ValueError(f"{name} must be above 0. Leave it out for no limit.")


def _check_backpressure(name: str, value: Any) -> None:
    if value != -1:
        is_count(1)(name, value)


def check_runtime_env(name: str, value: Any) -> None:
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} must be a dict or a RuntimeEnv, not {value!r}.")
    RuntimeEnv(**value)


def _checked_later(name: str, value: Any) -> None:
    """`PlacementGroupSchedulingStrategy` checks these together."""


_PLACED: dict[str, Check] = {
    "enable_task_events": is_flag,
    "name": is_text,
    "num_cpus": is_amount,
    "num_gpus": check_gpus,
    "memory": is_amount,
    "resources": check_resources,
    "accelerator_type": is_text,
    "runtime_env": check_runtime_env,
    "scheduling_strategy": _check_strategy,
    "placement_group": _checked_later,
    "placement_group_bundle_index": _checked_later,
    "placement_group_capture_child_tasks": _checked_later,
}
_CALLED: dict[str, Check] = {
    "enable_task_events": is_flag,
    "num_returns": _check_returns,
    "retry_exceptions": _check_retry_exceptions,
    "_generator_backpressure_num_objects": _check_backpressure,
}
_CHECKS: dict[str, dict[str, Check]] = {
    "task": {**_PLACED, **_CALLED, "max_retries": is_limit, "max_calls": is_count(0), "timeout_s": _check_timeout},
    "actor": {
        **_PLACED,
        "namespace": is_text,
        "lifetime": check_lifetime,
        "get_if_exists": is_flag,
        "max_restarts": is_limit,
        "max_task_retries": is_limit,
        "max_concurrency": is_count(1),
        "concurrency_groups": _check_groups,
    },
    "method": {**_CALLED, "name": is_text, "max_task_retries": is_limit, "concurrency_group": is_text},
}
_UNSUPPORTED = (
    "label_selector",
    "fallback_strategy",
    "object_store_memory",
    "max_pending_calls",
    "allow_out_of_order_execution",
    "enable_tensor_transport",
    "tensor_transport",
)


def check_options(kind: Literal["task", "actor", "method"], given: Mapping[str, Any]) -> None:
    for name in given.keys() - _CHECKS[kind].keys():
        if other := next((other for other, checks in _CHECKS.items() if name in checks), None):
            twins = {"max_retries": "max_task_retries", "max_task_retries": "max_retries"}
            hint = f" Did you mean {twins[name]!r}?" if name in twins else ""
            raise ValueError(f"{name!r} is an option of {other}s, not of {kind}s.{hint}")
    if given.get("max_pending_calls") == -1:  # no limit, as ever
        given = {**given, "max_pending_calls": None}
    check_keywords(f"{kind} option", given, _CHECKS[kind], _UNSUPPORTED)
