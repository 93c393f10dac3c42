"""A lazy plan: a source of rows, and the steps that run in the same tasks as it. Fusing and pushdown happen here."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import pyarrow as pa

from skate.data import _tables as tables
from skate.data._execution.blocks import Block, Call, bundle, count_rows, schema_of
from skate.data._execution.demands import DEFAULT, Demand
from skate.data._execution.run import BARRIER, Downstream, Run
from skate.data._steps import Filter, Head, Step, Wanted
from skate.data._tables import Chunk


@dataclass(frozen=True)
class Need:
    """What the steps ask of their source. It may give more columns and rows than these."""

    columns: Wanted = None
    least_rows: int = 1
    """The rows that each task should have, to fill a batch."""
    most_rows: int | None = None
    """The rows after which each task stops."""

    def plus(self, columns: Iterable[str]) -> Wanted:
        return None if self.columns is None else self.columns.union(columns)


class Source:
    """Its tasks begin a stage."""

    is_exact: ClassVar[bool] = False
    """Whether each of its calls is to give one block, whatever the size."""

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def inputs(self) -> tuple[Plan, ...]:
        return ()

    def known_rows(self) -> int | None:
        return None

    def known_schema(self) -> pa.Schema | None:
        return None

    def known_files(self) -> list[str]:
        return [name for plan in self.inputs for name in plan.source.known_files()]

    def describe(self, need: Need) -> str:
        return self.name

    def asks(self, need: Need) -> Wanted:
        """The columns that it reads from its inputs."""
        return None

    def calls(self, run: Run, after: Downstream, need: Need) -> Iterable[Call]:
        raise NotImplementedError


class Relay(Source):
    """A source that only passes blocks on or cuts them, and so needs no task of its own."""

    def asks(self, need: Need) -> Wanted:
        return need.columns

    def blocks(self, run: Run, after: Downstream, wanted: Wanted) -> Iterator[Block]:
        raise NotImplementedError

    def calls(self, run: Run, after: Downstream, need: Need) -> Iterable[Call]:
        return _calls_over(self.blocks(run, after, need.columns), need)


def _calls_over(blocks: Iterable[Block], need: Need) -> Iterator[Call]:
    return map(Call, bundle(blocks, rows=need.least_rows))


@dataclass(frozen=True, eq=False)
class Plan:
    source: Source
    steps: tuple[Step, ...] = ()
    demand: Demand = DEFAULT

    def then(self, step: Step, demand: Demand = DEFAULT) -> Plan:
        """Steps share a task where they ask for the same resources. A pool takes on only light ones."""
        if isinstance(self.source, Relay) and not self.steps:
            return Plan(self.source, (step,), demand)
        if demand == DEFAULT if step.is_light else demand == self.demand and not demand.is_pool:
            return replace(self, steps=(*self.steps, step))
        return Plan(Feed(self), (step,), demand)

    def limit(self, rows: int) -> Plan:
        return Plan(Limit(self._stopping_at(rows), rows))

    def _stopping_at(self, rows: int) -> Plan:
        """Each task stops early, and before any steps that give a row for a row."""
        at = len(self.steps)
        while at and self.steps[at - 1].keeps_rows:
            at -= 1
        if not at and isinstance(self.source, Feed):
            return replace(self, source=Limit(self.source.plan._stopping_at(rows), rows))
        if not at and isinstance(self.source, Relay):
            return replace(self, source=Limit(Plan(self.source), rows))
        return replace(self, steps=(*self.steps[:at], Head(rows), *self.steps[at:]))

    def known_rows(self) -> int | None:
        """A user's function is run even where it cannot change the count, since it may have effects."""
        rows = self.source.known_rows()
        return rows if all(step.keeps_rows and not step.function for step in self.steps) else None

    def known_schema(self) -> pa.Schema | None:
        steps = [step for step in self.steps if not isinstance(step, Filter | Head)]
        if (schema := self.source.known_schema()) is None or any(step.function for step in steps):
            return None
        chunks: Iterator[Chunk] = iter([Chunk(tables.empty(schema))])
        for step in steps:
            chunks = step.apply(chunks, 1)
        return tables.concat([chunk.table for chunk in chunks]).schema

    def _need(self, wanted: Wanted) -> Need:
        for step in reversed(self.steps):
            wanted = step.needs(wanted)
        most_rows = self.steps[0].rows if self.steps and isinstance(self.steps[0], Head) else None
        return Need(wanted, max((step.least_rows for step in self.steps), default=1), most_rows)

    def demands(self) -> list[Demand]:
        return [self.demand, *(demand for plan in self.source.inputs for demand in plan.demands())]

    def blocks(self, run: Run, after: Downstream, wanted: Wanted = None) -> Iterator[Block]:
        source, need = self.source, self._need(wanted)
        if isinstance(source, Relay) and not self.steps:
            yield from source.blocks(run, after, wanted)
            return
        before = Downstream((self.demand, *after.demands), after.may_stop_early)
        name, calls = "" if isinstance(source, Relay) else source.name, source.calls(run, before, need)
        is_narrow = isinstance(calls, list) and any(call.parts > 1 for call in calls)
        if is_narrow and any(step.function for step in self.steps) and not after.may_stop_early:
            # Fused with a read that cannot be divided, a user's function would leave CPUs idle.
            read = run.stage(name, calls, before, (), self.demand)
            name, calls = "", _calls_over(itertools.chain.from_iterable(read), need)
        is_exact = source.is_exact and not self.steps
        for blocks in run.stage(name, calls, after, self.steps, self.demand, is_exact=is_exact):
            yield from blocks

    def collect(self, run: Run, wanted: Wanted = None) -> list[Block]:
        return list(self.blocks(run, BARRIER, wanted))

    def explain(self, wanted: Wanted = None) -> list[str]:
        """A line for each stage, with its inputs indented below it."""
        need = self._need(wanted)
        parts = [self.source.describe(need), *(step.name for step in self.steps)]
        line = " -> ".join(filter(None, parts)) + self.demand.describe()
        below = [line for plan in self.source.inputs for line in plan.explain(self.source.asks(need))]
        return [line, *(f"  {line}" for line in below)]


@dataclass(eq=False)
class Stored(Relay):
    held: Sequence[Block]

    def known_rows(self) -> int:
        return count_rows(self.held)

    def known_schema(self) -> pa.Schema:
        return schema_of(self.held)

    def known_files(self) -> list[str]:
        return [name for block in self.held for name in block.sources]

    def describe(self, need: Need) -> str:
        return f"Blocks({len(self.held)})"

    def blocks(self, run: Run, after: Downstream, wanted: Wanted) -> Iterator[Block]:
        return iter(self.held)


@dataclass(eq=False)
class Derived(Source):
    """A source whose rows come from one plan."""

    plan: Plan

    @property
    def inputs(self) -> tuple[Plan, ...]:
        return (self.plan,)


class Rearranged(Derived):
    """It has all of the plan's rows, and no others."""

    def known_rows(self) -> int | None:
        return self.plan.known_rows()

    def known_schema(self) -> pa.Schema | None:
        return self.plan.known_schema()

    def asks(self, need: Need) -> Wanted:
        return need.columns


class Feed(Rearranged, Relay):
    """The border between two stages."""

    def describe(self, need: Need) -> str:
        return ""

    def blocks(self, run: Run, after: Downstream, wanted: Wanted) -> Iterator[Block]:
        return self.plan.blocks(run, after, wanted)


@dataclass(eq=False)
class Limit(Derived, Relay):
    rows: int

    def known_rows(self) -> int | None:
        steps = tuple(step for step in self.plan.steps if not (isinstance(step, Head) and step.rows >= self.rows))
        rows = replace(self.plan, steps=steps).known_rows()
        return None if rows is None else min(rows, self.rows)

    def known_schema(self) -> pa.Schema | None:
        return self.plan.known_schema()

    def describe(self, need: Need) -> str:
        return f"Limit({self.rows})"

    def blocks(self, run: Run, after: Downstream, wanted: Wanted) -> Iterator[Block]:
        left = self.rows
        with run.scope():
            for block in self.plan.blocks(run, Downstream(after.demands, may_stop_early=True), wanted):
                if block.rows >= left:
                    break
                left -= block.rows
                yield block
            else:
                return
        yield block.cut(0, left)


@dataclass(eq=False)
class Union(Relay):
    plans: tuple[Plan, ...]

    @property
    def inputs(self) -> tuple[Plan, ...]:
        return self.plans

    def known_rows(self) -> int | None:
        counts = [plan.known_rows() for plan in self.plans]
        return None if None in counts else sum(filter(None, counts))

    def known_schema(self) -> pa.Schema | None:
        schemas = [plan.known_schema() for plan in self.plans]
        return None if any(schema is None for schema in schemas) else tables.common_schema(schemas)

    def blocks(self, run: Run, after: Downstream, wanted: Wanted) -> Iterator[Block]:
        for plan in self.plans:
            yield from plan.blocks(run, after, wanted)
