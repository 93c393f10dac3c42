"""Puts users' options in Ray's terms, and refuses by name those that Ray cannot honour."""

from __future__ import annotations

import functools
import os
import pickle
from collections.abc import Mapping
from typing import Any, NamedTuple

import cloudpickle
import ray
from ray.util import scheduling_strategies
from ray.util.placement_group import PlacementGroup

from skate._definitions import Routine
from skate._options import Options, check_fits
from skate._ray.errors import Retryable
from skate.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_ONLY_AT_INIT = ("working_dir", "py_modules", "excludes", "worker_process_setup_hook")


class Work(NamedTuple):
    """What a worker must know of a call's options."""

    name: str
    method: str
    returns: Any
    retry_on: bool | tuple[type[BaseException], ...]
    max_retries: int
    timeout_s: float | None

    @staticmethod
    def pack(routine: Routine) -> bytes:
        options, target = routine.options, routine.target
        retry_on = options.retry_exceptions
        fields = (
            *(routine.name, target if isinstance(target, str) else "", routine.returns),
            *(retry_on if isinstance(retry_on, bool) else tuple(retry_on), options.max_retries, options.timeout_s),
        )
        packed: bytes = cloudpickle.dumps(fields)
        return packed

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def unpack(packed: bytes) -> Work:
        return Work(*pickle.loads(packed))

    def retries(self, error: BaseException) -> bool:
        return isinstance(error, Exception if self.retry_on is True else self.retry_on or ())


def task_options(routine: Routine) -> dict[str, Any]:
    options = routine.options
    retries = int(options.max_retries)
    if options.timeout_s is not None:
        if routine.returns == "streaming":
            raise ValueError(f"The Ray engine cannot honour timeout_s for a generator, such as {routine.name}().")
        retries += retries >= 0  # see `deadlines`
    return {**_placed(routine.name, options, for_actor=False), **_called(routine), "max_retries": retries}


def method_options(routine: Routine) -> dict[str, Any]:
    options = routine.options
    return {
        **_called(routine),
        "max_task_retries": int(options.max_task_retries),
        "concurrency_group": options.concurrency_group or None,
    }


def actor_options(class_name: str, options: Options) -> dict[str, Any]:
    names = ("name", "namespace", "lifetime", "get_if_exists", "max_restarts", "max_task_retries", "max_concurrency")
    placed = _placed(class_name, options, for_actor=True)
    return placed | {name: value for name in names if (value := getattr(options, name))}


def runtime_env_of(given: Mapping[str, Any]) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(plain, value))
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    return {"pip" if key == "uv" else key: plain(value) for key, value in given.items() if value}


def group_of(options: Options) -> bytes | None:
    group = getattr(options.scheduling_strategy, "placement_group", None)
    return None if group is None else group.id.binary()


def native_group(id: bytes, bundles: list[dict[str, float]] | None = None) -> Any:
    return PlacementGroup(ray.PlacementGroupID(id), bundles)


def _called(routine: Routine) -> dict[str, Any]:
    options = routine.options
    called: dict[str, Any] = {"name": routine.name, "num_returns": routine.returns}
    if not options.enable_task_events:
        called["enable_task_events"] = False
    if options.retry_exceptions:
        called["retry_exceptions"] = [Retryable]
    if options._generator_backpressure_num_objects > 0:
        called["_generator_backpressure_num_objects"] = int(options._generator_backpressure_num_objects)
    return called


def _placed(name: str, options: Options, for_actor: bool) -> dict[str, Any]:
    demand, strategy = options.demand(for_actor), options.scheduling_strategy
    if is_in_group := group_of(options) is not None:
        check_fits(name, demand, strategy)
    placed = {
        "num_cpus": demand.pop("CPU", 0),
        "num_gpus": demand.pop("GPU", None),
        "memory": demand.pop("memory", None),
        "resources": demand or None,
        "runtime_env": runtime_env_of(options.runtime_env) or None,
        "scheduling_strategy": _strategy_of(strategy),
    }
    if key := next((key for key in _ONLY_AT_INIT if options.runtime_env.get(key)), None):
        raise ValueError(f"The Ray engine takes {key} only in the runtime_env of init(), not of a task or actor.")
    if options.num_cpus is None and not placed["num_cpus"] and not is_in_group:
        del placed["num_cpus"]  # Ray then keeps the actor off nodes that have no CPU, such as most heads
    return {key: value for key, value in placed.items() if value is not None}


def _strategy_of(strategy: Any) -> Any:
    if isinstance(strategy, str | None):
        return strategy
    if isinstance(strategy, NodeAffinitySchedulingStrategy):
        return scheduling_strategies.NodeAffinitySchedulingStrategy(strategy.node_id, strategy.soft)
    if (group := strategy.placement_group) is None:
        return "DEFAULT"
    return scheduling_strategies.PlacementGroupSchedulingStrategy(
        native_group(group.id.binary(), group.bundle_specs),
        int(strategy.placement_group_bundle_index),
        bool(strategy.placement_group_capture_child_tasks),
    )
