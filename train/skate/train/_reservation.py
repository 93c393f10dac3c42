"""Reserves room for all of a group's workers, or for none."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Iterator, Mapping
from typing import Any

import skate
from skate.train._config import ScalingConfig, worker_bundle
from skate.train.error import TrainingFailedError
from skate.util import get_current_placement_group, placement_group, remove_placement_group
from skate.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

logger = logging.getLogger("skate.train")

_RETHINK_S = 1.0
_WARN_S = 10.0

Bundle = Mapping[str, float]
Options = dict[str, Any]


@contextlib.contextmanager
def reserve(scaling: ScalingConfig) -> Iterator[list[Options]]:
    """Wait for room, and give the actor options of each worker."""
    bundle = worker_bundle(scaling)
    with contextlib.ExitStack() as held:
        if not bundle:
            yield [_options(bundle, "DEFAULT")] * scaling.max_workers
        else:
            yield _in_own_group(scaling, bundle) or _in_new_group(scaling, bundle, held)


def room_for_more(scaling: ScalingConfig) -> bool:
    """Whether one more worker would fit now."""
    bundle = worker_bundle(scaling)
    return bool(bundle) and _fit(bundle, skate.available_resources()) > 0


def capacity(scaling: ScalingConfig) -> int:
    """How many workers the living nodes could hold, if they ran nothing else."""
    bundle = worker_bundle(scaling)
    if not bundle:
        return scaling.max_workers
    fits = [_fit(bundle, node["Resources"]) for node in skate.nodes() if node["Alive"]]
    if scaling.placement_strategy == "STRICT_PACK":
        return max(fits, default=0)
    return sum(map(bool, fits)) if scaling.placement_strategy == "STRICT_SPREAD" else sum(fits)


def _fit(bundle: Bundle, resources: Bundle) -> int:
    def times(name: str, amount: float) -> int:
        have = resources.get(name, 0)
        if name == "GPU" and amount < 1:  # a share cannot span two GPUs
            return int(have) * int(1 / amount + 1e-9) + int(have % 1 / amount + 1e-9)
        return int(have / amount + 1e-9)

    return min(times(name, amount) for name, amount in bundle.items())


def _in_own_group(scaling: ScalingConfig, bundle: Bundle) -> list[Options]:
    """A trial may have had bundles reserved for its workers, after the first, which is its own."""
    group = get_current_placement_group()
    if group is None:
        return []
    takes_first = not skate.get_runtime_context().get_assigned_resources()
    roomy = [index for index, spec in enumerate(group.bundle_specs) if (index or takes_first) and _fit(bundle, spec)]
    if len(roomy) < scaling.min_workers:
        return []
    return [_options(bundle, PlacementGroupSchedulingStrategy(group, index)) for index in roomy[-scaling.max_workers :]]


def _in_new_group(scaling: ScalingConfig, bundle: Bundle, held: contextlib.ExitStack) -> list[Options]:
    count = max(scaling.min_workers, min(scaling.max_workers, capacity(scaling)))
    warn_at = time.monotonic() + _WARN_S
    while bundle:
        with contextlib.ExitStack() as attempt:
            group = _request(scaling, count, bundle)
            attempt.callback(_release, group)
            ready = group.ready()
            while not skate.wait([ready], timeout=_RETHINK_S)[0]:
                if count > scaling.min_workers:
                    count = max(scaling.min_workers, min(count - 1, _fit(bundle, skate.available_resources())))
                    break
                if "CPU" in bundle and capacity(scaling) >= count and _take_turn_without_cpus(held):
                    bundle = {name: amount for name, amount in bundle.items() if name != "CPU"}
                    break
                if time.monotonic() > warn_at:
                    logger.warning("Still waiting for %s", _shortage(count, bundle))
                    warn_at += 6 * _WARN_S
            else:
                skate.get(ready)
                held.push(attempt.pop_all())
                return [_options(bundle, PlacementGroupSchedulingStrategy(group, index)) for index in range(count)]
    here = NodeAffinitySchedulingStrategy(skate.get_runtime_context().get_node_id(), soft=False)
    return [_options(bundle, here)] * count


def _request(scaling: ScalingConfig, count: int, bundle: Bundle) -> Any:
    try:
        return placement_group([dict(bundle)] * count, scaling.placement_strategy)
    except skate.exceptions.TaskUnschedulableError as error:
        raise TrainingFailedError(
            f"There can never be room for {_shortage(count, bundle)} Change the ScalingConfig, or declare more "
            "resources in skate.init()."
        ) from error


def _shortage(count: int, bundle: Bundle) -> str:
    def amounts(resources: Bundle) -> str:
        return ", ".join(f"{resources.get(name, 0):g} {name}" for name in bundle)

    return (
        f"{count} worker{'s' * (count > 1)} with {amounts(bundle)} each. "
        f"The cluster has {amounts(skate.cluster_resources())}, with {amounts(skate.available_resources())} free."
    )


class _Turn:
    """Holds a name for as long as its creator lives, or until it is killed."""


def _take_turn_without_cpus(held: contextlib.ExitStack) -> bool:
    """An actor keeps its CPUs while it waits, so actors that each wait for workers could wait for ever.

    One of them at a time may therefore run its workers without CPUs of their own. A task lends its CPUs instead.
    """
    context = skate.get_runtime_context()
    if context.get_actor_id() is None and get_current_placement_group() is None:
        return False
    try:
        turn = skate.remote(_Turn).options(name="skate.train.turn", num_cpus=0, scheduling_strategy="DEFAULT").remote()
    except ValueError:
        return False
    held.callback(skate.kill, turn)
    return True


def _release(group: Any) -> None:
    if skate.is_initialized():
        remove_placement_group(group)


def _options(bundle: Bundle, strategy: Any) -> Options:
    custom = {name: amount for name, amount in bundle.items() if name not in ("CPU", "GPU", "memory")}
    standard = {"num_cpus": bundle.get("CPU", 0), "num_gpus": bundle.get("GPU", 0), "memory": bundle.get("memory")}
    return standard | {"resources": custom, "scheduling_strategy": strategy}
