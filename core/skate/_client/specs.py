"""Puts users' options in the node's terms."""

from __future__ import annotations

from collections.abc import Mapping

import cloudpickle

from skate._definitions import Interface, Routine
from skate._options import Options, check_fits
from skate._wire.messages import STREAMING, UNITS, ActorMode, Amounts, Env, Needs, Placement, Work

_ASYNC_CONCURRENCY = 1000


def amounts_of(demand: Mapping[str, float]) -> Amounts:
    return tuple(sorted((name, round(amount * UNITS)) for name, amount in demand.items() if amount))


def work_of(routine: Routine) -> Work:
    options = routine.options
    method = routine.target if isinstance(routine.target, str) else ""
    retry_on = options.retry_exceptions
    return Work(
        name=routine.name,
        returns=STREAMING if routine.returns == "streaming" else int(routine.returns),
        max_retries=int(options.max_task_retries if method else options.max_retries),
        retry_on=retry_on if isinstance(retry_on, bool) else bool(retry_on) and cloudpickle.dumps(tuple(retry_on)),
        backpressure=max(0, int(options._generator_backpressure_num_objects)),
        method=method,
        concurrency_group=options.concurrency_group,
        max_calls=options.calls_per_process,
        timeout_s=None if options.timeout_s is None else float(options.timeout_s),
        is_listed=bool(options.enable_task_events),
    )


def needs_of(name: str, options: Options, env: Env, for_actor: bool) -> Needs:
    demand = options.demand(for_actor)
    strategy = options.scheduling_strategy
    placement = None
    if (group := getattr(strategy, "placement_group", None)) is not None:
        index = int(strategy.placement_group_bundle_index)
        check_fits(name, demand, strategy)
        placement = Placement(group.id.binary(), index, bool(strategy.placement_group_capture_child_tasks))
    return Needs(
        amounts_of(demand),
        env,
        placement,
        follows_parent=strategy is None,
        node=getattr(strategy, "node_id", None),
        soft=bool(getattr(strategy, "soft", False)),
        spread=strategy == "SPREAD",
        wants_cpus_present=for_actor and options.num_cpus is None,
    )


def concurrency_of(options: Options, interface: Interface) -> tuple[ActorMode, dict[str, int]]:
    default = options.max_concurrency or (_ASYNC_CONCURRENCY if interface.is_async else 1)
    sizes = {"": int(default), **{name: int(size) for name, size in options.concurrency_groups.items()}}
    return "async" if interface.is_async else "serial" if sizes == {"": 1} else "threaded", sizes
