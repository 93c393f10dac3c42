"""One execution of a plan: its share of the cluster, its stages, and the remaking of lost blocks."""

from __future__ import annotations

import contextlib
import copy
import itertools
import math
import random
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

import skate
from skate.data._execution.blocks import Block, Call, Origin, Payload, drain
from skate.data._execution.crews import Crew, Pool, Ref, Tasks
from skate.data._execution.demands import DEFAULT, Caller, Demand, Grant, Ledger
from skate.data._execution.dispatch import Dispatcher
from skate.data._execution.progress import Progress
from skate.data._execution.stats import StageStats
from skate.data._execution.worker import Work
from skate.data._steps import Step
from skate.data.context import DataContext
from skate.exceptions import ObjectLostError, RaySystemError
from skate.util import get_current_placement_group, preload
from skate.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_WIDTH_WITHOUT_CPUS = 2
_LEAST_BLOCK_BYTES = 2**20
FETCH_ATTEMPTS = 4


@dataclass(frozen=True)
class Downstream:
    """What a stage needs to know of whatever takes its blocks."""

    demands: tuple[Demand, ...] = ()
    """The stages that will run at the same time."""
    may_stop_early: bool = False
    keeps_all: bool = False
    """Whether every block is kept anyway, so that holding tasks back would save no memory."""


BARRIER = Downstream(keeps_all=True)


@dataclass(frozen=True)
class Sizing:
    """How finely to divide data on this cluster."""

    cpus: int
    store_bytes: float
    block_bytes: int

    @staticmethod
    def measure(context: DataContext | None = None) -> Sizing:
        skate.get_runtime_context()  # which starts a cluster, if there is none
        cluster = skate.cluster_resources()
        cpus, store_bytes = max(1, int(cluster.get("CPU", 1))), cluster.get("object_store_memory", math.inf)
        most = (context or DataContext.get_current()).target_max_block_size
        return Sizing(cpus, store_bytes, int(min(most, max(_LEAST_BLOCK_BYTES, store_bytes / (16 * cpus)))))

    def count(self, size_bytes: float) -> int:
        """Enough blocks for their size, and for the CPUs to finish at about the same time."""
        return max(4 * self.cpus, math.ceil(size_bytes / self.block_bytes))

    def sparing_count(self, size_bytes: float) -> int:
        """The same, but few for little data."""
        return min(self.count(size_bytes), max(1, int(size_bytes // min(self.block_bytes, _LEAST_BLOCK_BYTES))))


class Run:
    """Make it on the thread of the task that it belongs to. Any one thread may then use it."""

    def __init__(
        self,
        demands: Iterable[Demand] = (),
        *,
        seed: int | None = None,
        least_width: int = 1,
        context: DataContext | None = None,
    ) -> None:
        context = copy.copy(context or DataContext.get_current())
        self.sizing = Sizing.measure(context)
        preload("skate.data")
        self.stages: list[StageStats] = []
        self._seeds = random.Random(seed)
        self._pools: list[Pool] = []
        self._streams: list[Generator[Any]] = []
        here = skate.get_runtime_context()
        self.node, self._gpus = here.get_node_id(), here.get_accelerator_ids().get("GPU", [])
        caller, self._spare_bundles = None, []
        if here.get_actor_id() or here.get_task_id():
            caller = Caller(here.get_assigned_resources(), skate.available_resources().get("CPU", 0), least_width)
            if (group := get_current_placement_group()) and here.should_capture_child_tasks_in_placement_group:
                self._spare_bundles = group.bundle_specs[1:]
        self._new_ledger: Callable[[], Ledger] = lambda: Ledger(skate.cluster_resources(), demands, caller)
        self._ledger = self._new_ledger()
        self._progress = Progress(self.stages) if context.enable_progress_bars and not caller else None

    def __enter__(self) -> Run:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._close_streams(0)
        if self._progress:
            self._progress.close()

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """The stages that begin inside it end with it."""
        first = len(self._streams)
        try:
            yield
        finally:
            self._close_streams(first)

    def _close_streams(self, first: int) -> None:
        """A traceback may keep the stages' frames alive, so they are closed by name."""
        streams, self._streams[first:] = self._streams[first:], []
        for stream in streams:
            stream.close()

    def draw_seed(self) -> int:
        return self._seeds.getrandbits(64)

    def tick(self) -> None:
        if not skate.is_initialized():
            raise RaySystemError("The dataset's cluster has been shut down.")
        if self._progress:
            self._progress.tick()

    def stage(
        self,
        opener_name: str,
        calls: Iterable[Call],
        after: Downstream,
        steps: tuple[Step, ...] = (),
        demand: Demand = DEFAULT,
        *,
        is_exact: bool = False,
    ) -> Iterator[list[Block]]:
        """Run the calls, and yield each one's blocks in order."""
        parts = [opener_name, *(step.name for step in steps)]
        self.stages.append(stats := StageStats(parts, "->".join(filter(None, parts))))
        work = skate.put(Work(steps, self.sizing.block_bytes, is_exact))
        self._streams.append(stream := self._stream(stats, work, calls, after, demand, self._ledger))
        return stream

    def _stream(
        self,
        stats: StageStats,
        work: Ref,
        calls: Iterable[Call],
        after: Downstream,
        demand: Demand,
        ledger: Ledger,
    ) -> Generator[list[Block]]:
        if isinstance(calls, list):
            stats.expected_tasks, calls = len(calls), drain(calls)
        calls = iter(calls)
        # Earlier stages take their share first, and one that runs alone has ended by now.
        if not (first := list(itertools.islice(calls, 1))):
            return
        grant = ledger.grant(demand, after.demands)
        if not demand.shape() and not demand.is_pool and _is_pinned_without_cpus(demand):
            grant = replace(grant, width=min(grant.width, _WIDTH_WITHOUT_CPUS), num_cpus=0, is_self_limited=True)
        options = self._options(stats.name, demand, grant)
        crew: Crew = Pool(work, grant, options, demand) if demand.is_pool else Tasks(work, grant, options)
        if isinstance(crew, Pool):
            self._pools.append(crew)
        keeps_all = after.keeps_all or grant.runs_alone
        budget = math.inf if keeps_all else self.sizing.store_bytes / 4 / (1 + len(after.demands))
        starts_slowly = after.may_stop_early and not keeps_all
        dispatcher = Dispatcher(self, stats, work, demand, crew, grant.width, budget, starts_slowly)
        kept: list[list[Block]] = []
        try:
            with contextlib.closing(dispatcher.results(itertools.chain(drain(first), calls))) as results:
                if grant.runs_alone:
                    kept += results
                else:
                    yield from results
        finally:
            ledger.release(grant)
        stats.expected_tasks = stats.tasks
        yield from drain(kept)

    def _options(self, name: str, demand: Demand, grant: Grant) -> dict[str, Any]:
        options = {"num_cpus": grant.num_cpus, "num_gpus": demand.num_gpus}
        chosen: dict[str, Any] = {} if demand.is_pool else {"name": name}
        # A trial's placement group is used only for what it has set aside beyond the trial's own bundle.
        needs = {resource for resource in demand.shape() if resource != "CPU"}
        if not (needs and any(needs <= bundle.keys() for bundle in self._spare_bundles)):
            chosen["scheduling_strategy"] = "DEFAULT"
        chosen |= demand.options
        if grant.shares_callers_gpus:
            environment = dict(chosen.get("runtime_env", {}))
            devices = {"CUDA_VISIBLE_DEVICES": ",".join(self._gpus[: math.ceil(demand.num_gpus)])}
            environment["env_vars"] = environment.get("env_vars", {}) | devices
            here = NodeAffinitySchedulingStrategy(self.node, soft=False)
            chosen |= {"num_gpus": 0, "runtime_env": environment, "scheduling_strategy": here}
        return options | chosen

    def fetch(self, block: Block) -> pa.Table:
        for attempts_left in reversed(range(FETCH_ATTEMPTS)):
            try:
                return skate.get(block.payload.ref).slice(block.start, block.rows)
            except ObjectLostError as error:
                if not attempts_left:
                    raise
                self.restore([block.payload], error)

    def restore(self, suspects: Sequence[Payload], error: Exception) -> None:
        """Some of these have been lost. Run the tasks that made them again, and so on back."""
        alive = {node["NodeID"] for node in skate.nodes() if node["Alive"]}
        lost = [payload for payload in suspects if payload.node is not None and payload.node not in alive]
        self._remake([(payload.origin, payload.index) for payload in lost], alive, error)

    def _remake(self, wanted: Sequence[tuple[Origin | None, int]], alive: set[str], error: Exception) -> list[Payload]:
        """Return what was made, since nothing else may hold it."""
        stages: dict[Ref, dict[Origin, None]] = {}
        made: list[Payload] = []
        for origin, index in wanted:
            if origin is None:
                raise error
            if (payload := origin.living.get(index)) and payload.node in alive:
                made.append(payload)
            else:
                stages.setdefault(origin.work, {})[origin] = None
        for origins in stages.values():
            inputs = [(one.source, one.output) for origin in origins for one in origin.ingredients]
            _held = self._remake([(source, at) for source, at in inputs if isinstance(source, Origin)], alive, error)
            made += self._rerun(list(origins), alive)
        return made

    def _rerun(self, origins: list[Origin], alive: set[str]) -> list[Payload]:
        first = origins[0]
        if first.demand.shape():  # it may need what the pools hold. They start again when they are next given work
            for pool in self._pools:
                pool.dismiss()
        self.stages.append(stats := StageStats([""], f"{first.name} (again)"))
        calls = [Call(_inputs(origin), origin.opener) for origin in origins]
        results = self._stream(stats, first.work, calls, BARRIER, first.demand, self._new_ledger())
        made = []
        for origin, blocks in zip(origins, list(results), strict=True):
            if [block.rows for block in blocks] != origin.rows:
                raise ObjectLostError(
                    f"A block of the stage {origin.name} was lost with its node, and running the stage again gave "
                    "other rows. Make its functions repeatable, for example by seeding them from their input."
                )
            for index, block in enumerate(blocks):
                payload = origin.living.get(index) or replace(block.payload, origin=origin, index=index)
                if payload.node not in alive:
                    payload.ref, payload.node = block.payload.ref, block.payload.node
                made.append(payload)
        return made


def _inputs(origin: Origin) -> list[Block]:
    return [
        Block(source.living[output] if isinstance(source, Origin) else source, rows, 0, None, sources, start)
        for source, output, (start, rows, sources) in origin.ingredients
    ]


def _is_pinned_without_cpus(demand: Demand) -> bool:
    """As when a `local://` path is on a head that offers none."""
    strategy = demand.options.get("scheduling_strategy")
    if not isinstance(strategy, NodeAffinitySchedulingStrategy) or strategy.soft:
        return False
    return any(node["NodeID"] == strategy.node_id and node["Resources"].get("CPU", 0) < 1 for node in skate.nodes())
