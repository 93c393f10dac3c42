"""The way to start, restore and extend an experiment."""

from __future__ import annotations

import os
import time
import uuid
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any

from skate._common.checks import check_count, check_type
from skate.train import RunConfig, UserCallback
from skate.train._storage import Folder
from skate.tune._driver import conduct
from skate.tune._experiment import Restoring, check_same_trainable
from skate.tune._home import locate, reading
from skate.tune._naming import safe_name
from skate.tune._plan import Plan, Subject, as_space, check_callbacks, make_plan
from skate.tune.analysis import ExperimentAnalysis
from skate.tune.callback import Callback
from skate.tune.result_grid import ResultGrid
from skate.tune.stopper import seconds
from skate.tune.tune_config import TuneConfig

__all__ = ["Tuner"]


class Tuner:
    """`trainable` is a function, a `Trainable` class, a trainer, or a registered name."""

    def __init__(
        self,
        trainable: Any,
        *,
        param_space: Any = None,
        tune_config: TuneConfig | None = None,
        run_config: RunConfig | None = None,
    ) -> None:
        check_type("tune_config", tune_config, (TuneConfig, type(None)), "a TuneConfig")
        check_type("run_config", run_config, (RunConfig, type(None)), "a RunConfig")
        self._subject = subject = Subject(trainable)
        if run_config is None and subject.trainer is not None:
            inherited = subject.trainer.run_config
            callbacks = [each for each in inherited.callbacks or () if not isinstance(each, UserCallback)]
            run_config = replace(inherited, callbacks=callbacks)
        run_config = run_config or RunConfig()
        self._folder = folder_for(subject, run_config)
        self._how: Plan | Restoring = make_plan(subject, param_space, tune_config or TuneConfig(), run_config)
        self._results: ResultGrid | None = None

    @classmethod
    def restore(
        cls,
        path: str | os.PathLike[str],
        trainable: Any,
        resume_unfinished: bool = True,
        resume_errored: bool = False,
        restart_errored: bool = False,
        param_space: Any = None,
        storage_filesystem: Any = None,
        *,
        num_samples: int | None = None,
        time_budget_s: float | timedelta | None = None,
        callbacks: Sequence[Callback] | None = None,
    ) -> Tuner:
        """Go on with the experiment in `path`. Its searcher and scheduler are unpickled, which can run code.

        `path` is its folder or, if a later experiment has been given the same name, its `experiment-<time>.db` there.
        `num_samples` and `time_budget_s` are new totals, which extend it. `callbacks` replace the stored ones.
        """
        if resume_errored and restart_errored:
            raise ValueError("A failed trial can go on from its checkpoint or start again. Set only one of the two.")
        tuner = cls.__new__(cls)
        tuner._subject, tuner._results = Subject(trainable), None
        tuner._folder, file = locate(path, storage_filesystem)
        parts: dict[str, Any] = {}
        options: dict[str, Any] = {}
        if param_space is not None:
            parts["param_space"] = as_space(tuner._subject, param_space)
        if callbacks is not None:
            check_callbacks(callbacks)
            parts["callbacks"] = list(callbacks)
        if num_samples is not None:
            check_count("num_samples", num_samples, -1)
            options["num_samples"] = num_samples
        if time_budget_s is not None:
            options["time_budget_s"] = seconds("time_budget_s", time_budget_s)
        with reading(path, storage_filesystem) as (_, database):
            check_same_trainable(database, tuner._folder, tuner._subject)
        tuner._how = Restoring(resume_unfinished, resume_errored, restart_errored, parts, options, file=file)
        return tuner

    @classmethod
    def can_restore(cls, path: str | os.PathLike[str], storage_filesystem: Any = None) -> bool:
        """Whether `path`, as for `restore`, holds an experiment."""
        folder, file = locate(path, storage_filesystem)
        return folder.exists(file)

    def fit(self) -> ResultGrid:
        """Run the experiment. Failed trials raise nothing: they are in the result's `errors`."""
        self._results = ResultGrid(conduct(self._subject, self._folder, self._how))
        return self._results

    def get_results(self) -> ResultGrid:
        """The results of `fit` or, for a restored experiment that has not been run, those that are stored."""
        if self._results is not None:
            return self._results
        if isinstance(self._how, Plan):
            raise RuntimeError("There are no results yet. Call fit() first.")
        return ResultGrid(
            ExperimentAnalysis((self._folder / self._how.file).path, storage_filesystem=self._folder.filesystem)
        )


def folder_for(subject: Subject, run: RunConfig) -> Folder:
    name = run.name or f"{safe_name(subject.name)}_{time.strftime('%F_%H-%M-%S')}_{uuid.uuid4().hex[:4]}"
    return Folder.at(run.storage_path or "", run.storage_filesystem) / name
