"""What a stage asks for, and how the stages of a run share a cluster without waiting on each other for ever.

This file only decides. Four rules keep a run from deadlocking:

- A pool holds no CPUs unless it asks for them.
- A stage takes only its share of what is left, so that each later stage has room for one worker. Where even one
  each does not fit, it runs to its end before the next begins.
- Where pools may come to hold every CPU, tasks that asked for nothing run without one.
- A run inside a task or actor, which may hold the last CPUs itself, reserves none and limits its own width.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

Amounts = Mapping[str, float]


@dataclass(frozen=True)
class Demand:
    num_cpus: float | None = None
    num_gpus: float = 0
    options: Mapping[str, Any] = field(default_factory=dict)
    """The core's other options for tasks and actors."""
    is_pool: bool = False
    least: int = 1
    most: float = math.inf
    max_retries: int = 3
    retry_exceptions: bool | tuple[type[BaseException], ...] = False
    speculative: bool = False

    def shape(self) -> dict[str, float]:
        """What one worker holds by request. Shares of a GPU are rounded up to the room that they really take."""
        gpus = 1 / int(1 / self.num_gpus + 1e-9) if 0 < self.num_gpus < 1 else self.num_gpus
        amounts = {"CPU": self.num_cpus, "GPU": gpus, "memory": self.options.get("memory")}
        return {name: amount for name, amount in (amounts | dict(self.options.get("resources", {}))).items() if amount}

    def describe(self) -> str:
        facts = [f"{amount:g} {name}" for name, amount in self.shape().items()]
        if self.is_pool or self.most < math.inf:
            sizes = dict.fromkeys([f"{self.least}", f"{self.most:g}".replace("inf", "many")])
            facts.insert(0, f"{' to '.join(sizes)} {'actor' if self.is_pool else 'task'}{'s' * (self.most > 1)}")
        return f" [{', '.join(facts)}]" if facts else ""


DEFAULT = Demand()


@dataclass(frozen=True)
class Caller:
    """The task or actor that a run is inside."""

    held: Amounts
    free_cpus: float
    least_width: int = 1


@dataclass(frozen=True)
class Grant:
    width: int
    """How many tasks or actors work at once."""
    num_cpus: float
    held: Amounts = field(default_factory=dict)
    is_self_limited: bool = False
    """Whether only `width` keeps more from running, so that none may be queued."""
    runs_alone: bool = False
    shares_callers_gpus: bool = False


class Ledger:
    def __init__(self, cluster: Amounts, demands: Iterable[Demand], caller: Caller | None = None) -> None:
        self._cluster, self._caller = cluster, caller
        self.held: Counter[str] = Counter()
        self.cpus = max(1, int(cluster.get("CPU", 1)))
        if caller:
            self.cpus = max(caller.least_width, int(caller.held.get("CPU", 0) + caller.free_cpus))
        pooled = sum(one.most * one.num_cpus for one in demands if one.is_pool and one.num_cpus)
        self._reserves_cpus = caller is None and pooled <= self.cpus - 1

    def grant(self, demand: Demand, later: Iterable[Demand] = ()) -> Grant:
        """`later` are the stages that will start while this one still runs. Pass the result to `release`."""
        shape = self._shape(demand)
        rivals = [one for one in later if demand.is_pool or one.is_pool]
        together: Counter[str] = Counter(shape)
        for rival in rivals:
            together.update({name: amount for name, amount in self._shape(rival).items() if name in shape})
        share = self._times(together)
        width = min(demand.most, (share or self._times(shape)) if demand.is_pool else self._times(shape))
        if width == math.inf:
            width = max(demand.least, (self.cpus - self.held["CPU"]) / (demand.num_cpus or 1))
        if shares_gpus := self._shares_gpus(demand):
            assert self._caller
            width = min(width, min(self._caller.held["GPU"], math.ceil(demand.num_gpus)) / demand.num_gpus + 1e-9)
        width = max(1, int(width))
        held = {name: amount * (width if demand.is_pool else 1) for name, amount in shape.items()}
        self.held.update(held)
        is_plain_task = demand.num_cpus is None and not demand.is_pool and not demand.num_gpus
        num_cpus = 1 if is_plain_task and self._reserves_cpus else shape.get("CPU", 0)
        is_self_limited = not (num_cpus or shape) or width == demand.most
        return Grant(width, num_cpus, held, is_self_limited, not share and together != shape, shares_gpus)

    def release(self, grant: Grant) -> None:
        self.held.subtract(grant.held)

    def _shares_gpus(self, demand: Demand) -> bool:
        return self._caller is not None and 0 < demand.num_gpus <= self._caller.held.get("GPU", 0)

    def _shape(self, demand: Demand) -> dict[str, Any]:
        shape = demand.shape()
        if self._caller:
            shape.pop("CPU", None)
        if self._shares_gpus(demand):
            del shape["GPU"]
        return shape

    def _times(self, shape: Amounts) -> float:
        """How often it fits in what this run has left."""
        room = (max(0, self._cluster.get(name, 0) - self.held[name]) / amount for name, amount in shape.items())
        return min((int(times + 1e-9) for times in room), default=math.inf)
