"""Sees one run through: starts a group, records its reports, and starts another when it fails."""

from __future__ import annotations

import contextlib
import inspect
import logging
import sys
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import skate
from skate.exceptions import ObjectLostError
from skate.train._backend import Backend
from skate.train._callback import RunContext
from skate.train._checkpoint import Checkpoint
from skate.train._delivery import Inbox, Parcel, if_portable, pack
from skate.train._group import HopelessError, Listener, WorkerGroup
from skate.train._merging import Files, contested, destinations
from skate.train._metrics import ScoreError, check_score, flatten, score, variant
from skate.train._progress import ProgressDisplay
from skate.train._rank import Compare, Latest, Report, Upload, rank_session
from skate.train._records import Records
from skate.train._reservation import capacity, room_for_more
from skate.train._result import Result, Unsent
from skate.train._retention import check_rankable
from skate.train._session import TrainContext
from skate.train.error import TrainingFailedError, WorkerGroupError

logger = logging.getLogger("skate.train")


@dataclass(frozen=True)
class Job:
    function: Callable[..., Any]
    backend: Backend
    options: RunContext
    context: TrainContext
    make_shards: Callable[[int], list[dict[str, Any]]]
    first_checkpoint: Checkpoint | None


class _Stopped(Exception):
    """`RunConfig.stop` has been met."""


class _Outgrown(Exception):
    """There is room for more workers, and a checkpoint has just been stored."""


class Controller(Listener):
    def __init__(self, job: Job, records: Records, display: ProgressDisplay) -> None:
        self._job, self._records, self._display = job, records, display
        self._config, self._scaling = job.options.run_config, job.options.scaling_config
        self._packed: Parcel | None = None
        self._reports: list[Report] = []
        self._size, self._sized_at = 0, 0.0
        self._doubted_limits: set[str] = set()

    def run(self) -> Result:
        try:
            return self._end("finished", return_value=self._attempt_until_done())
        except _Stopped:
            return self._end("stopped")
        except TrainingFailedError as error:
            error.result = self._end("failed", error)
            raise
        except BaseException as error:
            with contextlib.suppress(OSError):  # the storage may be what failed
                self._end(*(("failed", error) if isinstance(error, Exception) else ("interrupted", None)))
            raise

    def _end(self, status: str, error: BaseException | None = None, return_value: Any = None) -> Result:
        if isinstance(return_value, Unsent):
            logger.warning("%s", return_value)
        result = self._records.end(status, error, return_value)
        result.config = self._job.options.train_loop_config
        self._display.ended(status, str(self._records.folder))
        return result

    def _attempt_until_done(self) -> Any:
        failures, allowed = 0, self._config.failure_config.max_failures
        while True:
            try:
                return self._attempt()
            except _Outgrown:
                logger.warning("There is room for more than %d workers. Restarting %s.", self._size, self._origin())
            except WorkerGroupError as error:
                failures += 1
                for callback in self._config.callbacks or ():
                    callback.after_exception(self._job.options, error.worker_failures)
                if isinstance(error, HopelessError) or 0 <= allowed < failures:
                    cause = next(iter(error.worker_failures.values()))
                    raise WorkerGroupError(str(error), error.worker_failures) from getattr(cause, "cause", None)
                limit = f" of {allowed}" if allowed > 0 else ""
                logger.warning("%s\nRestarting %s (restart %d%s).", error, self._origin(), failures, limit)

    def _origin(self) -> str:
        return f"from {latest.path}" if (latest := self._checkpoint()) else "from the beginning"

    def _attempt(self) -> Any:
        job = self._job
        self._records.rewind()
        with WorkerGroup(self._scaling, job.backend, job.context, self._config.worker_runtime_env) as group:
            self._note_size(len(group))
            self._display.started(len(group), nodes=group.seats[-1].node_rank + 1)
            config, records = job.options.train_loop_config or {}, self._records
            shared = job.function, config, records.inbox, self._latest(), records.reports_until_latest
            outcomes = group.run_each(_train, [(*shared, own) for own in job.make_shards(len(group))], self)
            self._check_drift([weights for _, weights in outcomes], None)
            returned = outcomes[0][0]
            try:
                return returned if returned is None or isinstance(returned, Unsent) else skate.get(returned)[0]
            except Exception as error:  # training has succeeded, and must not fail for a stray `return`
                return Unsent(str(error))

    def _check_drift(self, weights: Sequence[Any], files: Sequence[Collection[str] | None] | None) -> None:
        if message := self._job.backend.find_drift(weights, files):
            raise HopelessError(message, {0: RuntimeError(message)})

    def _note_size(self, size: int) -> None:
        if size < self._scaling.max_workers:
            logger.warning(
                "There is room for %d of %d workers, so training uses those.", size, self._scaling.max_workers
            )
        self._size, self._sized_at = size, time.monotonic()

    def _checkpoint(self) -> Checkpoint | None:
        return self._records.latest or self._job.first_checkpoint

    def _latest(self) -> Latest | None:
        return Latest(if_portable(checkpoint)) if (checkpoint := self._checkpoint()) else None

    def pack_latest(self) -> Parcel:
        checkpoint = self._checkpoint()
        assert checkpoint is not None
        self._packed = self._packed or pack(checkpoint)
        return self._packed

    def on_reports(self, reports: list[Report]) -> Sequence[Compare | Upload | ScoreError | None]:
        self._reports = reports
        self._check_drift([report.weights for report in reports], [report.files for report in reports])
        if all(report.files is None for report in reports):
            self._announce(self._records.add(reports[0].metrics, [], None))
            return [self._objection(has_checkpoint=False)] * len(reports)
        files = [report.files or {} for report in reports]
        if names := contested(files):
            return [Compare(sorted(names.intersection(own))) for own in files]
        return self._uploads(files)

    def on_digests(self, digests: list[Files]) -> Sequence[Upload]:
        return self._uploads(
            [{**(report.files or {}), **own} for report, own in zip(self._reports, digests, strict=True)]
        )

    def _uploads(self, files: Sequence[Files]) -> list[Upload]:
        name = self._checkpoint_name()
        straight_to = name if self._records.claim(name) else None
        return [Upload(own, straight_to) for own in destinations(files)]

    def on_parcels(self, parcels: list[Parcel]) -> tuple[Latest | None, ScoreError | None]:
        try:
            checkpoint = self._records.add(self._reports[0].metrics, parcels, self._checkpoint_name())
        except ObjectLostError as error:
            raise WorkerGroupError(f"A worker was lost with its part of a checkpoint. {error}", {0: error}) from None
        self._packed = None
        self._announce(checkpoint)
        if self._can_grow():
            raise _Outgrown
        return self._latest(), self._objection(has_checkpoint=True)

    def _objection(self, *, has_checkpoint: bool) -> ScoreError | None:
        """What `report` is to raise. The report has been stored by then, so that no work is lost."""
        row, stop = self._records.history.rows[-1], self._config.stop
        try:
            if has_checkpoint:
                check_rankable(row, self._config.checkpoint_config)
            for metric in flatten(stop) if isinstance(stop, Mapping) else ():
                check_score(row, metric, "stop")
                self._doubt_limit(row, metric)
        except ScoreError as error:
            return error
        return None

    def _doubt_limit(self, row: Mapping[str, Any], metric: str) -> None:
        if metric not in self._doubted_limits and (other := variant(row, metric)):
            self._doubted_limits.add(metric)
            if all(score(each, metric) is None for each in self._records.history.rows):
                logger.warning(
                    "stop names %r, but so far report() gave only %r, which will not stop it.", metric, other
                )

    def _checkpoint_name(self) -> str:
        names = {report.checkpoint_dir_name for report in self._reports if report.files is not None}
        if len(names) > 1:
            message = f"The ranks gave one checkpoint different names: {names}. Use the same checkpoint_dir_name."
            raise HopelessError(message, {0: ValueError(message)})
        return names.pop() or self._records.next_name

    def _announce(self, checkpoint: Checkpoint | None) -> None:
        rows, metrics = self._records.history.rows, [report.metrics for report in self._reports]
        self._display.reported(len(rows), metrics[0])
        for callback in self._config.callbacks or ():
            callback.after_report(self._job.options, metrics, checkpoint)
        if _is_met(self._config.stop, str(self._config.name), rows[-1]):
            self._check_drift([report.weights for report in self._reports], None)
            raise _Stopped

    def _can_grow(self) -> bool:
        scaling = self._scaling
        is_due = time.monotonic() - self._sized_at >= scaling.elastic_resize_monitor_interval_s
        if self._size == scaling.max_workers or not is_due:
            return False
        self._sized_at = time.monotonic()
        return capacity(scaling) > self._size and room_for_more(scaling)


def _is_met(stop: Any, name: str, row: dict[str, Any]) -> bool:
    if isinstance(stop, Mapping):
        limits = flatten(stop).items()
        return any((value := score(row, metric)) is not None and value >= limit for metric, limit in limits)
    return stop is not None and bool(stop(name, row) or (hasattr(stop, "stop_all") and stop.stop_all()))


def takes_config(function: Callable[..., Any]) -> bool:
    signature = inspect.signature(function)
    for args in (["config"], []):
        with contextlib.suppress(TypeError):
            signature.bind(*args)
            return bool(args)
    raise ValueError(
        f"The training function must take no argument or one, its config, but its signature is {signature}. "
        "Put the other values in train_loop_config, or bind them with functools.partial."
    )


def _train(
    function: Callable[..., Any],
    config: dict[str, Any],
    inbox: Inbox,
    latest: Latest | None,
    reports: int,
    shards: dict[str, Any],
) -> tuple[skate.ObjectRef[Any] | Unsent | None, Any]:
    """What each rank runs. It gives rank 0's result, and a sample of the weights."""
    session = rank_session()
    assert session is not None
    session.begin(inbox, latest, reports, shards)
    value = None
    try:
        value = function(config) if takes_config(function) else function()
    except SystemExit as exit:
        if exit.code:
            raise
    is_wanted = value is not None and session.seat.world_rank == 0
    return _put(value) if is_wanted else None, session.backend.sample_weights()


def _put(value: Any) -> skate.ObjectRef[Any] | Unsent:
    try:
        return skate.put([_unwrapped(value)])
    except Exception as error:
        return Unsent(str(error))


def _unwrapped(value: Any) -> Any:
    """Only a rank can unpickle a prepared model, so the driver gets the model inside, as it would from one worker."""
    if type(value) is dict:
        return {key: _unwrapped(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_unwrapped, value))
    parallel = sys.modules.get("torch.nn.parallel")
    return value.module if parallel and isinstance(value, parallel.DistributedDataParallel) else value
