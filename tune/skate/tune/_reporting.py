"""`tune.report` in all its spellings."""

from __future__ import annotations

import contextlib
import numbers
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

from skate._common.scratch import scratch_dir
from skate.train import Checkpoint, _session, get_context
from skate.train._metrics import plain
from skate.tune._function import FunctionSession, as_metrics


def report(metrics: Any = None, *, checkpoint: Checkpoint | None = None, **named: Any) -> None:
    """Record a dict of metrics, and store a checkpoint. Older programs give one number, or keyword arguments.

    It returns once the report is recorded, and ends the function instead if the trial is not to go on.
    """
    metrics = plain(metrics)
    if not (metrics is None or isinstance(metrics, Mapping | numbers.Real)):
        raise TypeError(f'report() needs a dict such as {{"loss": 0.1}}, or a number, not {metrics!r}.')
    _session.report({**({} if metrics is None else as_metrics(metrics)), **named}, checkpoint)


@contextlib.contextmanager
def checkpoint_dir(step: int | None = None) -> Iterator[str]:
    """The older way to make a checkpoint: write into this folder, and it goes with the next report."""
    folder = tempfile.mkdtemp(prefix="checkpoint-", dir=scratch_dir())
    try:
        yield folder
        if isinstance(session := _session.current(), FunctionSession):
            session.attach(Checkpoint(folder))
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def get_trial_dir() -> str | None:
    return get_context().trial_dir


def get_trial_id() -> str | None:
    return get_context().trial_id


def get_trial_name() -> str | None:
    return get_context().trial_name


def get_trial_resources() -> Any:
    return get_context().trial_resources


def is_session_enabled() -> bool:
    return get_context().trial_id is not None
