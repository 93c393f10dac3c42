"""All that an experiment was asked to do, in the form that is stored with it."""

from __future__ import annotations

import importlib
import inspect
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from skate._common.checks import check_type, listed
from skate.train import Checkpoint, CheckpointConfig, FailureConfig, RunConfig, ScalingConfig, SyncConfig
from skate.train._retention import settle_order
from skate.tune import schedulers
from skate.tune._goals import check_mode_carries_over
from skate.tune._progress import ANONYMOUS_METRIC
from skate.tune._resources import as_request, for_workers
from skate.tune._wrappers import is_class, name_of, resources_of
from skate.tune.callback import Callback
from skate.tune.execution.placement_groups import PlacementGroupFactory
from skate.tune.progress_reporter import ProgressReporter
from skate.tune.registry import get_trainable_cls
from skate.tune.search import BasicVariantGenerator, Searcher
from skate.tune.search._space import has_variables, refuse_grids
from skate.tune.stopper import Stopper, as_stopper, seconds
from skate.tune.trainable import Trainable, can_be_saved
from skate.tune.tune_config import TuneConfig

_SYNC_PERIOD_S = 30
_SEARCHERS = {
    "random": "basic_variant.BasicVariantGenerator",
    "variant_generator": "basic_variant.BasicVariantGenerator",
    "optuna": "optuna.OptunaSearch",
    "hyperopt": "hyperopt.HyperOptSearch",
}
_SCHEDULERS: dict[str, Callable[[], schedulers.TrialScheduler]] = {
    "fifo": schedulers.FIFOScheduler,
    "asha": schedulers.ASHAScheduler,
    "async_hyperband": schedulers.ASHAScheduler,
    "asynchyperband": schedulers.ASHAScheduler,
    "hyperband": schedulers.HyperBandScheduler,
    "median_stopping_rule": schedulers.MedianStoppingRule,
}


class Subject:
    """What is tuned. It is never stored, and is given again to restore an experiment."""

    def __init__(self, given: Any) -> None:
        self.trainer = given if not isinstance(given, type) and hasattr(given, "scaling_for") else None
        trainable = get_trainable_cls(given) if isinstance(given, str) else given
        self.trainable: Any = self.trainer.as_trainable() if self.trainer else trainable
        self.name = given if isinstance(given, str) else name_of(self.trainable)
        self.is_class = is_class(self.trainable)
        self.can_be_saved = self.is_class and can_be_saved(self.trainable)
        if not self.is_class:
            _check_function(self.trainable)

    def resources(self, override: Any) -> PlacementGroupFactory | Callable[[dict[str, Any]], Any]:
        """What each trial holds, or a function of its config."""
        if (given := resources_of(self.trainable) if override is None else override) is not None:
            return given if callable(given) else as_request(given)
        if self.trainer is not None:
            return self._for_trainer
        if self.is_class and self.trainable.default_resource_request.__func__ is not _NO_REQUEST:
            return lambda config: self.trainable.default_resource_request(config) or {"CPU": 1}
        return PlacementGroupFactory([{"CPU": 1}])

    def _for_trainer(self, config: dict[str, Any]) -> PlacementGroupFactory:
        from skate.train._reservation import capacity

        assert self.trainer is not None
        scaling = self.trainer.scaling_for(config)
        return for_workers(scaling, max(scaling.min_workers, min(scaling.max_workers, capacity(scaling))))


_NO_REQUEST = vars(Trainable)["default_resource_request"].__func__


def _check_function(function: Any) -> None:
    if not callable(function) or isinstance(function, type):
        raise TypeError(f"Tune needs a function, a subclass of tune.Trainable or a trainer, not {function!r}.")
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(f"{name_of(function)} is async. Tune a plain function that calls asyncio.run().")
    signature = inspect.signature(function)
    try:
        signature.bind({}, **({"checkpoint_dir": None} if "checkpoint_dir" in signature.parameters else {}))
    except TypeError:
        raise ValueError(
            f"{name_of(function)} must take one argument, its config, but its signature is {signature}. "
            "Pass the others with tune.with_parameters()."
        ) from None


@dataclass
class Options:
    """The part that is stored as JSON."""

    metric: str | None
    mode: str | None
    num_samples: int
    max_concurrent_trials: int | None
    time_budget_s: float | None
    trial_timeout_s: float | None
    reuse_actors: bool
    chdir_to_trial_dir: bool
    verbose: int
    log_files: tuple[str, str] | None
    checkpoints: CheckpointConfig
    failures: FailureConfig
    sync: SyncConfig

    @staticmethod
    def from_json(stored: dict[str, Any]) -> Options:
        kinds: dict[str, Any] = {"checkpoints": CheckpointConfig, "failures": FailureConfig, "sync": SyncConfig}
        return Options(**stored | {name: kind(**stored[name]) for name, kind in kinds.items()})


@dataclass
class Plan:
    """Each field but `options` is pickled by itself."""

    options: Options
    param_space: dict[str, Any]
    search_alg: Searcher
    scheduler: schedulers.TrialScheduler
    stop: Stopper
    callbacks: list[Callback] = field(default_factory=list)
    progress_reporter: ProgressReporter | None = None
    trial_name_creator: Callable[..., str] | None = None
    trial_dirname_creator: Callable[..., str] | None = None
    resources_per_trial: Any = None
    first_checkpoint: Checkpoint | None = None

    def introduce(self) -> None:
        """Tell a new experiment's searcher and scheduler what it is about."""
        options, searcher = self.options, self.search_alg
        for plug_in in searcher, self.scheduler:
            metric, mode = plug_in.metric, searcher.mode if plug_in is searcher else self.scheduler._mode
            if isinstance(metric, str) and not mode and options.metric and options.mode:
                check_mode_carries_over(options.mode, options.metric, metric, f"Give {type(plug_in).__name__} a mode.")
        takes_space = searcher.set_search_properties(options.metric, options.mode, self.param_space)
        if not takes_space:
            refuse_grids(self.param_space, type(searcher).__name__)
            if has_variables(self.param_space):
                raise ValueError(
                    f"param_space has search spaces, but this {type(searcher).__name__} has a space of its own or "
                    "cannot read them. Keep only constants in param_space, or leave the searcher's own space out."
                )
        self.stop._forget_trials()
        self.scheduler._forget_trials()
        spec = {"num_samples": options.num_samples}
        takes_spec = len(inspect.signature(self.scheduler.set_search_properties).parameters) > 2
        self.scheduler.set_search_properties(options.metric, options.mode, **spec if takes_spec else {})
        self.options = replace(options, checkpoints=settle_order(options.checkpoints, self.modes()))

    def objectives(self) -> list[tuple[str, str]]:
        """The metrics and modes that the experiment, or else its searcher or scheduler, is after."""
        return next(iter(self._goals()), [])

    def modes(self) -> dict[str, str]:
        """The mode of each metric that any of the three is after."""
        return {metric: mode for goal in reversed(self._goals()) for metric, mode in goal}

    def _goals(self) -> list[list[tuple[str, str]]]:
        searcher, scheduler = self.search_alg, self.scheduler
        return [
            list(zip(listed(metric), listed(mode), strict=True))
            for metric, mode in (
                (self.options.metric, self.options.mode),
                (searcher.metric, searcher.mode),
                (scheduler._metric, scheduler._mode),
            )
            if metric and mode
        ]

    def compared_metrics(self) -> dict[str, str]:
        """Those that must be numbers, each with the option that names it."""
        clock = dict.fromkeys(listed(self.scheduler._time_attr), "time_attr")
        goals = {name: f"The metric of {needer}" for name, needer in self.required_metrics().items()}
        return dict.fromkeys(self.stop._limited_metrics(), "stop") | clock | goals

    def required_metrics(self) -> dict[str, str]:
        """Each with who needs it."""
        searcher = self.search_alg.metric
        return {
            name: needer
            for needer, names in (
                (type(self.scheduler).__name__, [self.scheduler.metric]),
                ("the searcher", searcher if isinstance(searcher, list) else [searcher]),
                ("the experiment", [self.options.metric]),
            )
            for name in names
            if name
        }


def make_plan(subject: Subject, param_space: Any, tune: TuneConfig, run: RunConfig) -> Plan:
    check_callbacks(run.callbacks)
    check_type("progress_reporter", run.progress_reporter, (ProgressReporter, type(None)), "a ProgressReporter")
    if run.worker_runtime_env and subject.trainer is None:
        raise ValueError("worker_runtime_env is for a trainer's workers. Give trials theirs in init(runtime_env=...).")
    options = Options(
        metric=tune.metric,
        mode=tune.mode,
        num_samples=tune.num_samples,
        max_concurrent_trials=tune.max_concurrent_trials or None,
        time_budget_s=None if tune.time_budget_s is None else seconds("time_budget_s", tune.time_budget_s),
        trial_timeout_s=None if tune.trial_timeout_s is None else seconds("trial_timeout_s", tune.trial_timeout_s),
        reuse_actors=bool(tune.reuse_actors),
        chdir_to_trial_dir=tune.chdir_to_trial_dir and os.environ.get("RAY_CHDIR_TO_TRIAL_DIR") != "0",
        verbose=2 if run.verbose is None else int(run.verbose),
        log_files=_log_files(run.log_to_file),
        checkpoints=_checkpoints(subject, run.checkpoint_config),
        failures=run.failure_config,
        sync=run.sync_config or SyncConfig(sync_period=_SYNC_PERIOD_S),
    )
    searcher, scheduler = _searcher(tune.search_alg), _scheduler(tune.scheduler)
    if options.mode and not (options.metric or searcher.metric or scheduler.metric):
        options.metric = ANONYMOUS_METRIC
    return Plan(
        options,
        as_space(subject, param_space),
        searcher,
        scheduler,
        as_stopper(run.stop),
        list(run.callbacks or ()),
        run.progress_reporter,
        tune.trial_name_creator,
        tune.trial_dirname_creator,
    )


def check_callbacks(callbacks: Any) -> None:
    check_type("callbacks", callbacks, (list, tuple, type(None)), "a list")
    for callback in callbacks or ():
        check_type("Each of an experiment's callbacks", callback, Callback, "an instance of tune.Callback")


def as_space(subject: Subject, given: Any) -> dict[str, Any]:
    space = {} if given is None else given.to_dict() if hasattr(given, "to_dict") else given
    check_type("param_space", space, Mapping, "a dict")
    if isinstance(scaling := space.get("scaling_config"), ScalingConfig) and (
        subject.trainer or has_variables(vars(scaling))
    ):
        return {**space, "scaling_config": dict(vars(scaling))}
    return dict(space)


def _checkpoints(subject: Subject, config: CheckpointConfig) -> CheckpointConfig:
    if (config.checkpoint_frequency or config.checkpoint_at_end) and not subject.can_be_saved:
        raise ValueError(
            "checkpoint_frequency and checkpoint_at_end need a Trainable class that has save_checkpoint(). "
            "A function makes its checkpoints with tune.report(metrics, checkpoint=...)."
        )
    at_end = subject.can_be_saved if config.checkpoint_at_end is None else config.checkpoint_at_end
    return replace(config, checkpoint_at_end=at_end)


def _log_files(given: Any) -> tuple[str, str] | None:
    if isinstance(given, bool):
        return ("stdout", "stderr") if given else None
    names = [given] * 2 if isinstance(given, str) else given
    if len(names) != 2 or not all(isinstance(name, str) and name for name in names):
        raise ValueError(f"log_to_file must be a bool, a file's name or two names, not {given!r}.")
    return names[0], names[1]


def _searcher(given: Searcher | str | None) -> Searcher:
    if not isinstance(given, str):
        return BasicVariantGenerator() if given is None else given
    if given not in _SEARCHERS:
        raise ValueError(f"Skate has no searcher {given!r}. Use 'optuna', or another of {list(_SEARCHERS)}.")
    module, _, name = _SEARCHERS[given].partition(".")
    searcher: Searcher = getattr(importlib.import_module(f"skate.tune.search.{module}"), name)()
    return searcher


def _scheduler(given: schedulers.TrialScheduler | str | None) -> schedulers.TrialScheduler:
    if not isinstance(given, str):
        return schedulers.FIFOScheduler() if given is None else given
    if given not in _SCHEDULERS:
        raise ValueError(f"Skate has no scheduler {given!r}. Give an instance, or one of {list(_SCHEDULERS)}.")
    return _SCHEDULERS[given]()
