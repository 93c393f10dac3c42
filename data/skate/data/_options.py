"""Turns the options of `map` and its kin into a function and a demand."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import skate
from skate._common.checks import check_optional_count
from skate.data._checks import refuse
from skate.data._execution.demands import DEFAULT, Demand
from skate.data._execution.worker import perform
from skate.data._steps import Function

_PASSED_ON = ("memory", "resources", "runtime_env", "scheduling_strategy", "accelerator_type", "enable_task_events")
_RETRIES = ("max_retries", "max_task_retries", "max_restarts")
_IGNORED = ("max_concurrency", "udf_modifying_row_count")


@dataclass(kw_only=True)
class ActorPoolStrategy:
    """Runs a class on `size` actors, or on between `min_size` and `max_size`."""

    size: int | None = None
    min_size: int | None = None
    max_size: int | None = None
    initial_size: int | None = None
    max_tasks_in_flight_per_actor: int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            check_optional_count(name, value)
        if self.size and (self.min_size or self.max_size):
            raise ValueError("Give either size, or min_size and max_size.")
        self.min_size, self.max_size = self.size or self.min_size or 1, self.size or self.max_size
        if self.max_size and self.max_size < self.min_size:
            raise ValueError(f"min_size is {self.min_size}, which is above max_size, {self.max_size}.")


@dataclass
class TaskPoolStrategy:
    """Runs a function on at most `size` tasks at once."""

    size: int | None = None

    def __post_init__(self) -> None:
        check_optional_count("size", self.size)


def function_and_demand(method: str, target: Any, options: Mapping[str, Any]) -> tuple[Function, Demand]:
    if not callable(target):
        raise TypeError(f"{method}() takes a function or a class, not {target!r}.")
    rest = {name: value for name, value in options.items() if value is not None}
    if (is_class := inspect.isclass(target)) and not any("__call__" in vars(base) for base in target.__mro__):
        raise TypeError(f"The class {target.__name__} needs a __call__ method, which {method}() will call.")
    if not is_class and rest.keys() & {"fn_constructor_args", "fn_constructor_kwargs"}:
        raise ValueError(
            "fn_constructor_args and fn_constructor_kwargs go only with a class. Use fn_args or fn_kwargs."
        )
    function = Function(
        target,
        tuple(rest.pop("fn_args", ())),
        dict(rest.pop("fn_kwargs", {})),
        tuple(rest.pop("fn_constructor_args", ())),
        dict(rest.pop("fn_constructor_kwargs", {})),
    )
    return function, make_demand(method, rest, is_class)


def make_demand(method: str, options: Mapping[str, Any], is_class: bool = False) -> Demand:
    given = {**(options.get("ray_remote_args") or {}), **options, "ray_remote_args": None}
    rest = {name: value for name, value in given.items() if value is not None and name not in _IGNORED}
    strategy = _strategy(rest.pop("compute", None), rest.pop("concurrency", None), is_class)
    amounts = {name: rest.pop(name) for name in ("num_cpus", "num_gpus") if name in rest}
    passed = {name: rest.pop(name) for name in _PASSED_ON if name in rest}
    retries = [rest.pop(name) for name in _RETRIES if name in rest] or [DEFAULT.max_retries]
    chosen, speculative = rest.pop("retry_exceptions", False), bool(rest.pop("speculative", False))
    refuse(method, rest)
    skate.remote(perform).options(**amounts, **passed, max_retries=retries[0], retry_exceptions=chosen)  # checks them
    if isinstance(strategy, ActorPoolStrategy):
        least, most = strategy.initial_size or strategy.min_size or 1, strategy.max_size
    else:
        least, most = 1, strategy.size
    return Demand(
        **amounts,
        options=passed,
        is_pool=isinstance(strategy, ActorPoolStrategy),
        least=least,
        most=most or math.inf,
        max_retries=retries[0],
        retry_exceptions=chosen if isinstance(chosen, bool) else tuple(chosen),
        speculative=speculative,
    )


def _strategy(compute: Any, concurrency: Any, is_class: bool) -> ActorPoolStrategy | TaskPoolStrategy:
    if compute is not None and concurrency is not None:
        raise ValueError("Give either compute or concurrency, not both.")
    if isinstance(concurrency, tuple | list):
        if not is_class or len(concurrency) not in (2, 3):
            raise ValueError(f"concurrency must be a number, or (least, most) for a class, not {concurrency!r}.")
        return ActorPoolStrategy(**dict(zip(("min_size", "max_size", "initial_size"), concurrency, strict=False)))
    if compute is None:
        check_optional_count("concurrency", concurrency)
        return ActorPoolStrategy(size=concurrency) if is_class else TaskPoolStrategy(concurrency)
    if compute in ("actors", "tasks"):
        compute = ActorPoolStrategy() if compute == "actors" else TaskPoolStrategy()
    if not isinstance(compute, ActorPoolStrategy | TaskPoolStrategy):
        raise TypeError(f"compute must be an ActorPoolStrategy or a TaskPoolStrategy, not {compute!r}.")
    if is_class and isinstance(compute, TaskPoolStrategy):
        raise ValueError("A class runs on actors. Give an ActorPoolStrategy, or leave compute out.")
    return compute
