"""`timeout_s`, which Ray lacks.

Only `faulthandler`'s timer can end a process whose task holds the GIL. It writes the stack to a file and exits, which
Ray takes for a crash. So a task with a timeout gets one retry more than it asked for, and each run first looks at how
the one before it ended. A run that finds the stack, or no retries left, raises the right error at once.
"""

from __future__ import annotations

import contextlib
import faulthandler
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ray

import skate
from skate._ray.errors import Retryable, carry_own
from skate._ray.options import Work
from skate._ray.tables import Table
from skate._session import connected_engine
from skate.exceptions import RayError, TaskTimeoutError, WorkerCrashedError
from skate.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_RUNS = Table("skate-timed-runs")
"""By task: how many runs have begun, and the last one's node and file."""


class Deadline:
    """Entered for the whole of one run."""

    def __init__(self, work: Work) -> None:
        context = connected_engine().context()
        self._work, self._task, self._node = work, str(context.task_id), context.node_id
        self._path = os.path.join(context.session_dir, f"skate-stack-{self._task}")
        self.may_retry = False

    def __enter__(self) -> Deadline:
        work, runs = self._work, 0
        if record := _RUNS.get(self._task):
            runs, node, path = json.loads(record)
            if stack := _collect(node, path, is_here=node == self._node):
                text = f"{work.name}() ran past its timeout_s of {work.timeout_s:g} s, and was stopped.\n{stack}"
                raise self._end(TaskTimeoutError, text)
            if 0 <= work.max_retries < runs:
                raise self._end(WorkerCrashedError, f"The worker of {work.name}() died, and no retries are left.")
        _RUNS.put(self._task, json.dumps([runs + 1, self._node, self._path]).encode())
        self.may_retry = not 0 <= work.max_retries <= runs
        return self

    def __exit__(self, kind: Any, *_: object) -> None:
        if kind is not Retryable:
            _RUNS.delete(self._task)

    def _end(self, kind: type[RayError], text: str) -> Exception:
        _RUNS.delete(self._task)
        return carry_own(kind, text)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with open(self._path, "w") as file:
            try:
                faulthandler.dump_traceback_later(float(self._work.timeout_s or 0), file=file, exit=True)
                yield
            finally:
                faulthandler.cancel_dump_traceback_later()
                os.unlink(self._path)


def _collect(node: str, path: str, is_here: bool) -> str:
    """The stack that an earlier run left. There is none after a crash, or when its node has died."""
    if is_here:
        return _take(path)
    if not any(found["NodeID"] == node and found["Alive"] for found in ray.nodes()):
        return ""
    there = skate.remote(_take, num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=True))
    return skate.get(there.remote(path))


def _take(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except FileNotFoundError:
        return ""
    finally:
        Path(path).unlink(missing_ok=True)
