"""`tune.run`, the older way to start an experiment."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

from skate._common.checks import check_choice
from skate.train import Checkpoint, CheckpointConfig, FailureConfig, RunConfig, SyncConfig
from skate.train._checkpoint import folder_of
from skate.tune._database import FILE
from skate.tune._driver import conduct
from skate.tune._experiment import Restoring
from skate.tune._plan import Plan, Subject, make_plan
from skate.tune._resources import as_request
from skate.tune.analysis import ExperimentAnalysis
from skate.tune.error import TuneError
from skate.tune.experiment.trial import Trial
from skate.tune.logger import Logger, _Loggers
from skate.tune.tune_config import TuneConfig
from skate.tune.tuner import folder_for

_WAYS_TO_RESUME: dict[str, dict[str, Any]] = {
    "": {},
    "ERRORED": {"resume_errored": True},
    "RESTART_ERRORED": {"restart_errored": True},
    "ERRORED_ONLY": {"resume_unfinished": False, "resume_errored": True},
    "RESTART_ERRORED_ONLY": {"resume_unfinished": False, "restart_errored": True},
}


def run(
    run_or_experiment: Any,
    name: str | None = None,
    metric: str | None = None,
    mode: str | None = None,
    stop: Any = None,
    time_budget_s: float | timedelta | None = None,
    config: Any = None,
    resources_per_trial: Any = None,
    num_samples: int = 1,
    *,
    storage_path: str | os.PathLike[str] | None = None,
    storage_filesystem: Any = None,
    search_alg: Any = None,
    scheduler: Any = None,
    checkpoint_config: CheckpointConfig | None = None,
    verbose: int | None = None,
    progress_reporter: Any = None,
    log_to_file: bool | str | Sequence[str] = False,
    trial_name_creator: Callable[[Trial], str] | None = None,
    trial_dirname_creator: Callable[[Trial], str] | None = None,
    sync_config: SyncConfig | None = None,
    max_failures: int = 0,
    fail_fast: bool | str = False,
    restore: str | os.PathLike[str] | Checkpoint | None = None,
    resume: bool | str | None = None,
    reuse_actors: bool | None = False,
    raise_on_failed_trial: bool = True,
    callbacks: Sequence[Any] | None = None,
    max_concurrent_trials: int | None = None,
    trial_timeout_s: float | timedelta | None = None,
    keep_checkpoints_num: int | None = None,
    checkpoint_score_attr: str | None = None,
    checkpoint_freq: int = 0,
    checkpoint_at_end: bool | None = None,
    chdir_to_trial_dir: bool = True,
    local_dir: str | os.PathLike[str] | None = None,
    loggers: Sequence[type[Logger]] | None = None,
    queue_trials: bool | None = None,
) -> ExperimentAnalysis:
    """Run an experiment, and raise `TuneError` at its end if a trial failed.

    `resume` goes on with the experiment called `name`, and `restore` starts every trial from one checkpoint.
    """
    subject = Subject(run_or_experiment)
    tune_config = TuneConfig(
        mode=mode,
        metric=metric,
        search_alg=search_alg,
        scheduler=scheduler,
        num_samples=num_samples,
        max_concurrent_trials=max_concurrent_trials,
        time_budget_s=time_budget_s,
        reuse_actors=reuse_actors,
        trial_name_creator=trial_name_creator,
        trial_dirname_creator=trial_dirname_creator,
        chdir_to_trial_dir=chdir_to_trial_dir,
        trial_timeout_s=trial_timeout_s,
    )
    keeping = _checkpoints(keep_checkpoints_num, checkpoint_score_attr, checkpoint_freq, checkpoint_at_end)
    run_config = RunConfig(
        name=name or (subject.name if resume else None),
        storage_path=storage_path,
        storage_filesystem=storage_filesystem,
        local_dir=local_dir,
        failure_config=FailureConfig(max_failures, fail_fast),
        checkpoint_config=CheckpointConfig(**vars(checkpoint_config or CheckpointConfig()) | keeping),
        sync_config=sync_config,
        verbose=verbose,
        stop=stop,
        callbacks=[*(callbacks or ()), *([_Loggers(loggers)] if loggers else [])],
        progress_reporter=progress_reporter,
        log_to_file=log_to_file,
    )
    plan = make_plan(subject, config, tune_config, run_config)
    if resources_per_trial is not None:
        plan.resources_per_trial = (
            resources_per_trial if callable(resources_per_trial) else as_request(resources_per_trial)
        )
    if restore is not None:
        plan.first_checkpoint = restore if isinstance(restore, Checkpoint) else Checkpoint(restore)
        if not folder_of(plan.first_checkpoint).exists():
            raise FileNotFoundError(f"There is no checkpoint to restore at {restore}.")
    folder = folder_for(subject, run_config)
    analysis = conduct(subject, folder, _how(plan, resume, folder.exists(FILE)))
    if raise_on_failed_trial and (failed := [trial for trial in analysis.trials if trial.error is not None]):
        raise TuneError("Trials did not complete", failed) from failed[0].error
    return analysis


def _checkpoints(keep: int | None, attribute: str | None, frequency: int, at_end: bool | None) -> dict[str, Any]:
    given = {
        "num_to_keep": keep or None,
        "checkpoint_score_attribute": attribute.removeprefix("min-") if attribute else None,
        "checkpoint_score_order": "min" if attribute and attribute.startswith("min-") else None,
        "checkpoint_frequency": frequency or None,
        "checkpoint_at_end": at_end,
    }
    return {name: value for name, value in given.items() if value is not None}


def _how(plan: Plan, resume: bool | str | None, exists: bool) -> Plan | Restoring:
    """A resumed experiment keeps what has learned from its trials, and takes the rest from this call."""
    if not resume:
        return plan
    source, _, way = ("LOCAL" if resume is True else str(resume)).partition("+")
    if source in _WAYS_TO_RESUME:
        source, way = "LOCAL", source
    check_choice("resume", source, ("AUTO", "LOCAL", "REMOTE"))
    check_choice("What follows '+' in resume", way, list(_WAYS_TO_RESUME))
    if source == "AUTO" and not exists:
        return plan
    kept = ["options", "search_alg", "scheduler"]
    kept += ([] if plan.param_space else ["param_space"]) + ([] if plan.stop._limited_metrics() else ["stop"])
    parts = {name: value for name, value in vars(plan).items() if name not in kept}
    options = {name: value for name, value in vars(plan.options).items() if name not in ("metric", "mode")}
    return Restoring(parts=parts, options=options, modes=plan.modes(), **_WAYS_TO_RESUME[way])
