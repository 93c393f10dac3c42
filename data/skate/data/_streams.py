"""Runs a plan in this process, and yields its tables."""

from __future__ import annotations

from collections.abc import Generator, Iterator

import pyarrow as pa

import skate
from skate.data._execution.blocks import Block
from skate.data._execution.run import Downstream, Run
from skate.data._execution.stats import StageStats, describe
from skate.data._plan import Plan


class PlanStream:
    """Each pass runs the plan again."""

    def __init__(self, plan: Plan, earlier: str = "") -> None:
        self.plan, self._earlier = plan, earlier
        self._stages: list[StageStats] = []

    def start(self, plan: Plan) -> Run:
        """A run of this plan, or of one that is built on it. `stats` will describe it."""
        run = Run(plan.demands())
        self._stages = run.stages
        return run

    def tables(self, prefetches: bool = True, plan: Plan | None = None) -> Generator[pa.Table]:
        with self.start(plan := plan or self.plan) as run:
            blocks = plan.blocks(run, Downstream())
            for block in _sent_for(blocks, run.node) if prefetches else blocks:
                yield run.fetch(block)

    def schema(self) -> pa.Schema | None:
        if (known := self.plan.known_schema()) is not None:
            return known
        found = [table.schema for table in PlanStream(self.plan.limit(1)).tables() if table.num_columns]
        return found[-1] if found else None

    def stats(self) -> str:
        return "\n".join(filter(None, [self._earlier, describe(self._stages)]))


def _sent_for(blocks: Iterator[Block], here: str) -> Iterator[Block]:
    """A block on another node starts to travel while the one before it is in use."""
    held = None
    for block in blocks:
        if is_remote := block.payload.node not in (None, here):
            skate.wait([block.payload.ref], timeout=0)
        if held:
            yield held
        if not (held := block if is_remote else None):
            yield block
    if held:
        yield held
