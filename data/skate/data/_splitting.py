"""Deals one stream of blocks to several readers, through an actor that runs the plan once for each epoch.

No reader waits for another. An epoch's seed is fixed, so one that has been dropped, or whose actor was killed, can be
run again for a reader that comes late or is midway.
"""

from __future__ import annotations

import contextlib
import itertools
import random
from collections import deque
from collections.abc import Generator, Iterator
from typing import Any

import pyarrow as pa

import skate
from skate.data import _tables as tables
from skate.data._execution.blocks import Block, count_rows, take_rows
from skate.data._execution.run import FETCH_ATTEMPTS, Downstream, Run
from skate.data._execution.stats import StageStats, describe
from skate.data._plan import Plan
from skate.data._streams import PlanStream
from skate.data.context import DataContext
from skate.exceptions import ObjectLostError, RayError
from skate.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_RESTARTS = 3


def deal(blocks: Iterator[Block], count: int, is_equal: bool) -> Iterator[list[list[Block]]]:
    """Rounds in which each reader gets as many rows as the others. The last has the few left over, or drops them."""
    held: deque[Block] = deque()
    for block in blocks:
        held.append(block)
        if len(held) >= count and (rows := count_rows(held) // count):
            yield [take_rows(held, rows) for _ in range(count)]
    total = count_rows(held)
    bounds = tables.even_bounds(total - total % count * is_equal, count)
    yield [take_rows(held, stop - start) for start, stop in itertools.pairwise(bounds)]


class _Epoch:
    def __init__(self, run: Run, rounds: Iterator[list[list[Block]]], count: int, done: set[int]) -> None:
        self.run, self._rounds = run, rounds
        self.queues = {reader: deque[Block]() for reader in range(count) if reader not in done}
        self.active: set[int] = set()
        self.is_dealt = False
        self._positions = dict.fromkeys(self.queues, 0)
        self._error: Exception | None = None

    def block_at(self, reader: int, position: int) -> Block | None:
        """The reader's block that begins at this row. It is kept until a later one is asked for."""
        queue = self.queues[reader]
        while True:
            passed = take_rows(queue, position - self._positions[reader])
            self._positions[reader] += count_rows(passed)
            if queue:
                return queue[0]
            if not self._deal_more():
                return None

    def _deal_more(self) -> bool:
        if self._error:
            raise self._error
        try:
            hands = next(self._rounds, None)
        except Exception as error:
            self._error = error
            self.run.close()
            raise
        if hands is None:
            self.is_dealt = True
            return False
        for reader, queue in self.queues.items():
            queue.extend(block for block in hands[reader] if block.rows)
        return True


class Dealer:
    def __init__(self, plan: Plan, count: int, is_equal: bool, seed: int, context: DataContext) -> None:
        self._plan, self._count, self._is_equal, self._seed, self._context = plan, count, is_equal, seed, context
        self._epochs: dict[int, _Epoch] = {}
        self._begun = [0] * count
        self._stages: list[StageStats] = []

    def begin(self, reader: int, least: int) -> int:
        """The number of the reader's next epoch. Any earlier pass of its own ends."""
        number = max(self._begun[reader], least)
        self._begun[reader] = number + 1
        for earlier in [one for one in self._epochs if one < number]:
            self.end(reader, earlier)
        return number

    def next_block(self, reader: int, number: int, position: int, was_lost: bool) -> tuple[Any, int, int] | None:
        if number + 1 < self._begun[reader]:
            raise RuntimeError("A newer pass over this shard has begun. Each shard has one reader at a time.")
        self._begun[reader] = number + 1
        if (epoch := self._epochs.get(number)) is None:
            run = Run(self._plan.demands(), seed=self._seed + number, least_width=self._count, context=self._context)
            rounds = deal(self._plan.blocks(run, Downstream()), self._count, self._is_equal)
            done = {other for other, begun in enumerate(self._begun) if begun > number + 1}
            epoch = self._epochs[number] = _Epoch(run, rounds, self._count, done)
            self._stages = run.stages
        epoch.active.add(reader)
        if (block := epoch.block_at(reader, position)) is None:
            return None
        if was_lost:
            epoch.run.restore([block.payload], ObjectLostError("A block was lost, and cannot be made again."))
        return block.payload.ref, block.start, block.rows

    def end(self, reader: int, number: int) -> None:
        if epoch := self._epochs.get(number):
            epoch.queues.pop(reader, None)
            epoch.active.discard(reader)
            # One that is all dealt holds only blocks, and waits a while for the readers that have not come yet.
            is_awaited = epoch.is_dealt and epoch.queues and number + 1 >= max(self._begun)
            if not (epoch.active or is_awaited):
                self._epochs.pop(number).run.close()

    def schema(self) -> pa.Schema | None:
        return PlanStream(self._plan).schema()

    def stats(self) -> str:
        return describe(self._stages)


class SplitStream:
    """One reader's share. The actor lives as long as any of them does."""

    def __init__(self, dealer: Any, reader: int, schema: pa.Schema | None) -> None:
        self._dealer, self._reader, self._schema = dealer, reader, schema
        self._epochs = 0

    def tables(self, prefetches: bool = True) -> Generator[pa.Table]:
        number = skate.get(self._dealer.begin.remote(self._reader, self._epochs))
        self._epochs, position, failures = number + 1, 0, 0

        def ask() -> Any:
            return self._dealer.next_block.remote(self._reader, number, position, failures > 0)

        try:
            asked = ask()
            while answer := skate.get(asked):
                ref, start, rows = answer
                try:
                    table = skate.get(ref).slice(start, rows)
                except ObjectLostError:
                    if (failures := failures + 1) >= FETCH_ATTEMPTS:
                        raise
                    asked = ask()
                    continue
                position, failures = position + rows, 0
                asked = ask() if prefetches else None
                yield table
                asked = asked or ask()
        finally:
            with contextlib.suppress(RayError):  # the cluster may have gone before an abandoned iterator does
                if skate.is_initialized():
                    self._dealer.end.remote(self._reader, number)

    def schema(self) -> pa.Schema | None:
        return skate.get(self._dealer.schema.remote()) if self._schema is None else self._schema

    def stats(self) -> str:
        return str(skate.get(self._dealer.stats.remote()))


def split_streams(plan: Plan, count: int, is_equal: bool) -> list[SplitStream]:
    here = NodeAffinitySchedulingStrategy(skate.get_runtime_context().get_node_id(), soft=False)
    options = {"num_cpus": 0, "scheduling_strategy": here, "max_restarts": _RESTARTS, "max_task_retries": _RESTARTS}
    seed = random.SystemRandom().getrandbits(64)
    dealer = skate.remote(Dealer).options(**options).remote(plan, count, is_equal, seed, DataContext.get_current())
    return [SplitStream(dealer, reader, plan.known_schema()) for reader in range(count)]
