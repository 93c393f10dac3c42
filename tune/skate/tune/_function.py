"""Runs a function trainable on a thread of its own, which waits in `report` until the driver has decided."""

from __future__ import annotations

import contextvars
import inspect
import numbers
import os
import threading
import time
from collections.abc import Callable, Mapping
from queue import SimpleQueue
from typing import Any

from skate.train import Checkpoint, _session
from skate.train._metrics import plain
from skate.tune._edits import edits_between, snapshot
from skate.tune._messages import Assignment, Saved, Step
from skate.tune._progress import ANONYMOUS_METRIC, Progress
from skate.tune._workspace import Workspace


class _Dismissed(SystemExit):
    """Unwinds a function whose trial has been stopped or paused, past any `except Exception`."""


class FunctionSession(_session.Session):
    def __init__(self, function: Callable[..., Any], assignment: Assignment, workspace: Workspace) -> None:
        self.context = workspace.context
        self._function, self._config, self._workspace = function, assignment.config, workspace
        self._as_given = snapshot(self._config)
        self._progress = Progress(assignment.counters)
        self._steps: SimpleQueue[Step | BaseException] = SimpleQueue()
        self._may_go_on: SimpleQueue[bool] = SimpleQueue()
        self._one_at_a_time = threading.Lock()
        self._is_dismissed = False
        self._attached: Saved | None = None
        self._began = 0.0
        self._thread = threading.Thread(target=contextvars.copy_context().run, args=[self._main], daemon=True)

    # On the actor's thread

    def advance(self) -> Step:
        if self._thread.ident is None:
            self._thread.start()
        else:
            self._may_go_on.put(True)
        if isinstance(step := self._steps.get(), BaseException):
            raise step
        return step

    def close(self) -> None:
        self._is_dismissed = True
        self._may_go_on.put(False)
        self._thread.join()
        if not self._steps.empty() and isinstance(error := self._steps.get(), Exception):
            raise error  # from one of its `finally` blocks

    # On the function's threads

    def _main(self) -> None:
        try:
            with _session.activate(self):
                self._steps.put(self._call())
        except SystemExit as error:
            failure = RuntimeError(f"The trial called sys.exit({error.code!r}).").with_traceback(error.__traceback__)
            self._steps.put(failure if error.code else self._last_step(None))
        except BaseException as error:
            self._steps.put(error)

    def _call(self) -> Step:
        _use_assigned_threads()
        options = {}
        if "checkpoint_dir" in inspect.signature(self._function).parameters and not _is_bound(self._function):
            options["checkpoint_dir"] = self._local_checkpoint()
        self._began = time.perf_counter()
        returned = self._function(self._config, **options)
        if inspect.isgenerator(returned):
            for metrics in returned:
                _session.report(as_metrics(metrics))
            returned = None
        return self._last_step(returned)

    def _local_checkpoint(self) -> str | None:
        if (checkpoint := self._workspace.latest) is None:
            return None
        return checkpoint.to_directory(self._workspace.temporary_folder())

    def _last_step(self, returned: Any) -> Step:
        if returned is None or (isinstance(returned, Mapping) and not returned):
            return Step(None, self._attached, is_last=True)
        metrics = as_metrics(returned)
        self._workspace.check_scores(metrics, has_checkpoint=self._attached is not None)
        return self._step(metrics, self._attached, is_last=True)

    def _step(self, metrics: dict[str, Any], saved: Saved | None, *, is_last: bool = False) -> Step:
        result = self._progress.stamp(metrics, time.perf_counter() - self._began)
        return Step(result, saved, is_last, edits_between(self._as_given, snapshot(self._config)))

    def report(self, metrics: dict[str, Any], checkpoint: Checkpoint | None, checkpoint_dir_name: str | None) -> None:
        with self._one_at_a_time:
            if not self._is_dismissed:
                self._workspace.check_scores(metrics, has_checkpoint=(checkpoint or self._attached) is not None)
                saved = self._attached if checkpoint is None else self._workspace.send(checkpoint, checkpoint_dir_name)
                self._attached = None
                self._steps.put(self._step(metrics, saved))
                self._may_go_on.get()
            if self._is_dismissed:
                raise _Dismissed
            self._began = time.perf_counter()

    def attach(self, checkpoint: Checkpoint) -> None:
        self._attached = self._workspace.send(checkpoint)

    def get_checkpoint(self) -> Checkpoint | None:
        return self._workspace.latest


def as_metrics(value: Any) -> dict[str, Any]:
    value = plain(dict(value) if isinstance(value, Mapping) else value)
    if isinstance(value, dict):
        return value
    if isinstance(value, numbers.Real):
        return {ANONYMOUS_METRIC: value}
    raise ValueError(f"A trial's function may return or yield a dict or a number, not {value!r}.")


def _is_bound(function: Any) -> bool:
    """Whether `checkpoint_dir` is the program's own argument, rather than the older way to receive a checkpoint."""
    default = inspect.signature(function).parameters["checkpoint_dir"].default
    return default is not None and default is not inspect.Parameter.empty


def _use_assigned_threads() -> None:
    """OpenMP keeps a count for each thread, and a new thread has that of the process that this one was forked from."""
    if (wanted := os.environ.get("OMP_NUM_THREADS", "")).isdigit() and int(wanted) > 1:
        import threadpoolctl

        threadpoolctl.threadpool_limits(int(wanted), "openmp")
