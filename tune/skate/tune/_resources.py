"""What trials ask for, and how many of them fit."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from skate._common.checks import check_type
from skate.train._config import ScalingConfig, worker_bundle
from skate.tune.execution.placement_groups import PlacementGroupFactory

_MOST_WEIGHTLESS_TRIALS = 64
"""How many run at once if they ask for nothing, and nothing else sets a limit."""

Amounts = Mapping[str, float]


def as_request(resources: Any) -> PlacementGroupFactory:
    if isinstance(resources, PlacementGroupFactory):
        return resources
    if isinstance(resources, ScalingConfig):
        return for_workers(resources, resources.max_workers)
    check_type("resources", resources, Mapping, 'a dict such as {"cpu": 2}, or a PlacementGroupFactory')
    amounts = {name: amount for name, amount in resources.items() if amount is not None}
    amounts |= amounts.pop("custom_resources", {})
    extra = {name.removeprefix("extra_"): amounts.pop(name) for name in ("extra_cpu", "extra_gpu") if name in amounts}
    return PlacementGroupFactory([amounts, extra] if any(extra.values()) else [amounts])


def for_workers(scaling: ScalingConfig, count: int) -> PlacementGroupFactory:
    """The trial itself only waits for its workers, so it holds nothing."""
    bundle = worker_bundle(scaling)
    return PlacementGroupFactory([{}, *[bundle] * (count if bundle else 0)], scaling.placement_strategy)


class Room:
    """Keeps an experiment from asking for more than the cluster has, so that no config is chosen before it can run."""

    def __init__(self, nodes: Sequence[Amounts], most_running: int | None = None) -> None:
        self._most_running = most_running
        self._taken: Counter[PlacementGroupFactory] = Counter()
        self.resize(nodes)

    def resize(self, nodes: Sequence[Amounts]) -> None:
        self._nodes = nodes
        self._copies: dict[PlacementGroupFactory, float] = {}
        self._total: Counter[str] = Counter()
        for node in nodes:
            self._total.update(node)

    @property
    def is_full(self) -> bool:
        return self._taken.total() >= (self._most_running or math.inf)

    def admits(self, request: PlacementGroupFactory) -> bool:
        """The first is always admitted. If it can never fit, the cluster says so."""
        if not self._taken:
            return True
        if request not in self._copies:
            self._copies[request] = self._count_copies(request)
        if self.is_full or self._taken[request] >= self._copies[request]:
            return False
        return all(
            amount + sum(other.required_resources.get(name, 0) * count for other, count in self._taken.items())
            <= self._total[name] + 1e-9
            for name, amount in request.required_resources.items()
        )

    def take(self, request: PlacementGroupFactory) -> None:
        self._taken[request] += 1

    def give_back(self, request: PlacementGroupFactory) -> None:
        self._taken -= Counter([request])

    def _count_copies(self, request: PlacementGroupFactory) -> float:
        bundles = [request.required_resources] if request.strategy == "STRICT_PACK" else request.bundles
        kinds = Counter(tuple(sorted(bundle.items())) for bundle in bundles if bundle)
        copies = [sum(_fit(dict(kind), node) for node in self._nodes) // count for kind, count in kinds.items()]
        return min(copies, default=self._most_running or _MOST_WEIGHTLESS_TRIALS)


def _fit(bundle: Amounts, node: Amounts) -> int:
    return min(
        int(node.get(name, 0)) * int(1 / amount + 1e-9)  # a share cannot span two GPUs
        if name == "GPU" and amount < 1
        else int(node.get(name, 0) / amount + 1e-9)
        for name, amount in bundle.items()
    )
