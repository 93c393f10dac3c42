"""Counts what each stage of a run did."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Sequence

from skate.data._execution.worker import Report


class StageStats:
    def __init__(self, parts: Sequence[str], name: str) -> None:
        """`parts` names the opener and then each step."""
        self.parts, self.name = parts, name
        self.expected_tasks: int | None = None
        self.rows, self.seconds = [0] * len(parts), [0.0] * len(parts)
        self.blocks = self.size_bytes = self.retries = self.backups = 0
        self.nodes: Counter[str] = Counter()
        self.began = self.ended = 0.0

    @property
    def tasks(self) -> int:
        return self.nodes.total()

    def note_start(self) -> None:
        self.began = self.began or time.monotonic()

    def note_report(self, report: Report) -> None:
        self.ended = time.monotonic()
        self.nodes[report.node] += 1
        self.blocks += len(report.outputs)
        self.size_bytes += sum(output.size_bytes for output in report.outputs)
        if len(report.rows) == len(self.parts):
            self.rows = [sum(pair) for pair in zip(self.rows, report.rows, strict=True)]
            self.seconds = [sum(pair) for pair in zip(self.seconds, report.seconds, strict=True)]

    def describe(self) -> str:
        facts = [
            f"{_some(self.rows[-1], 'row')} in {_some(self.blocks, 'block')} ({self.size_bytes / 2**20:,.1f} MiB)",
            f"{self.ended - self.began:.3f} s",
            f"{_some(self.tasks, 'task')} on {_some(len(self.nodes), 'node')}",
            *([f"{self.retries} retried"] if self.retries else []),
            *([f"{self.backups} backed up"] if self.backups else []),
        ]
        width = max(map(len, self.parts))
        lines = [
            f"  {name:{width}} {rows:>13,} rows out {seconds:9.3f} s of work"
            for name, rows, seconds in zip(self.parts, self.rows, self.seconds, strict=True)
            if name
        ]
        return "\n".join([f"{self.name}: {', '.join(facts)}", *lines])


def describe(stages: Sequence[StageStats]) -> str:
    if not (ran := sorted((stage for stage in stages if stage.tasks), key=lambda stage: stage.began)):
        return ""
    total_s = max(stage.ended for stage in ran) - ran[0].began
    lines = (f"Stage {number} {stage.describe()}" for number, stage in enumerate(ran, 1))
    return "\n".join([*lines, f"Total: {total_s:.3f} s"])


def _some(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
