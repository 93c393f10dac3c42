"""An experiment's loop, which puts the cluster, the clock, the callbacks and Ctrl-C around its sweep."""

from __future__ import annotations

import contextlib
import logging
import math
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

import skate
import skate.util
from skate.exceptions import RayError
from skate.train._delivery import if_portable
from skate.train._storage import Folder
from skate.tune import _endings, registry
from skate.tune._database import FILE
from skate.tune._display import Display
from skate.tune._experiment import Experiment, Restoring, opened
from skate.tune._imports import packages_of
from skate.tune._plan import Plan, Subject
from skate.tune._processes import Processes
from skate.tune._workspace import Surroundings, this_process
from skate.tune.analysis import ExperimentAnalysis
from skate.tune.experiment.trial import Trial
from skate.tune.logger import LoggerCallback

logger = logging.getLogger("skate.tune")

_TICK_S = 0.1
_RESIZE_S = 2.0
_LAST_CLEANUP_S = 30.0
_TRIALS_WORTH_PRELOADING = 8
_FOR_THE_DISPLAY_ALONE = ("on_trial_clone", "on_trial_interrupt")


def conduct(subject: Subject, folder: Folder, how: Plan | Restoring) -> ExperimentAnalysis:
    with opened(subject, folder, how) as experiment:
        _Driver(experiment).run()
    if experiment.sweep.raised is not None:
        raise experiment.sweep.raised
    return ExperimentAnalysis._of(folder, experiment.sweep.trials, experiment.plan.objectives())


class _Driver:
    def __init__(self, experiment: Experiment) -> None:
        skate.get_runtime_context()  # starts a cluster if there is none
        self._plan, self._sweep, self._records = experiment.plan, experiment.sweep, experiment.records
        self._room, self._subject = experiment.room, experiment.subject
        self._preload()
        folder = self._records.folder
        self._processes = Processes(
            self._sweep, self._records, self._subject.trainable, self._surroundings(), folder.name
        )
        self._display = Display(self._plan, self._sweep, folder)
        self._began = time.monotonic() - self._sweep.now
        self._resized_at = -math.inf
        self._turn = 0
        self._is_interrupted = False
        self._started: set[Trial] = set()

    def _preload(self) -> None:
        """Otherwise the first trials would each import what the node is importing for the later ones."""
        left = self._sweep.total - sum(trial.is_finished() for trial in self._sweep.trials)
        if left >= _TRIALS_WORTH_PRELOADING and not self._plan.options.reuse_actors:
            skate.util.preload("skate.tune", *packages_of(self._subject.trainable))

    def _surroundings(self) -> Surroundings:
        options, folder = self._plan.options, self._records.folder
        return Surroundings(
            self._records.inbox,
            if_portable(folder),
            this_process(),
            options.chdir_to_trial_dir,
            options.log_files,
            options.checkpoints,
            options.sync,
            self._plan.compared_metrics(),
            dict(registry._environments),
        )

    def run(self) -> None:
        sweep = self._sweep
        samples = {"num_samples": self._plan.options.num_samples, "total_num_samples": sweep.total}
        self._call("setup", stop=self._plan.stop, **samples)
        try:
            with self._catching_ctrl_c(), self._display:
                self._loop()
                self._records.commit(sweep.now, is_last=True)
                give_up_at = time.monotonic() + _LAST_CLEANUP_S
                while self._processes.is_cleaning_up and time.monotonic() < give_up_at:
                    self._processes.collect(_TICK_S)
        except RayError:
            self._is_interrupted = True
            raise
        finally:
            self._processes.kill_all()
            if self._is_interrupted:
                logger.warning(
                    "The experiment was interrupted. To go on with it, run\n    Tuner.restore(%r, trainable=%s).fit()",
                    self._location(),
                    self._subject.name,
                )
        self._call("on_experiment_end", trials=sweep.trials)

    def _location(self) -> str:
        folder = self._records.folder
        scheme = None if folder.is_local else {"s3": "s3", "gcs": "gs"}.get(folder.filesystem.type_name)
        path = folder.path if (file := self._records.home.database_path.name) == FILE else (folder / file).path
        return f"{scheme}://{path}" if scheme else path

    def _loop(self) -> None:
        sweep = self._sweep
        while True:
            self._call("on_step_begin", iteration=self._turn, trials=sweep.trials)
            self._look_around()
            sweep.fill()
            is_over = sweep.is_over
            self._records.commit(sweep.now)
            self._pass_on_notices()
            self._processes.obey()
            self._call("on_step_end", iteration=self._turn, trials=sweep.trials)
            self._display.refresh()
            self._turn += 1
            if is_over:
                return
            self._processes.collect(0 if sweep.is_over else _TICK_S)

    def _look_around(self) -> None:
        now = time.monotonic()
        if now - self._resized_at >= _RESIZE_S:
            self._resized_at = now
            self._room.resize([node["Resources"] for node in skate.nodes() if node["Alive"]])
        if self._is_interrupted:
            self._sweep.halt(_endings.INTERRUPTED)
        self._sweep.on_time(now - self._began)

    def _pass_on_notices(self) -> None:
        notices, self._sweep.notices = self._sweep.notices, []
        for hook, details in notices:
            self._display.hear(hook, **details)
            if hook == "on_trial_start":
                self._started.add(details["trial"])
            elif hook == "on_trial_interrupt" and details["trial"] in self._started:
                self._close_logs(details["trial"])
            if hook not in _FOR_THE_DISPLAY_ALONE:
                details.pop("error", None)
                self._call(hook, iteration=self._turn, trials=self._sweep.trials, **details)
        if notices and self._plan.callbacks:
            self._records.commit_callbacks()

    def _close_logs(self, trial: Trial) -> None:
        """A trial that is cut short has not completed, but nothing more will be logged of it."""
        for callback in self._plan.callbacks:
            if isinstance(callback, LoggerCallback):
                callback.log_trial_end(trial, failed=False)

    def _call(self, hook: str, **arguments: Any) -> None:
        for callback in self._plan.callbacks:
            getattr(callback, hook)(**arguments)

    @contextlib.contextmanager
    def _catching_ctrl_c(self) -> Iterator[None]:
        """The first asks the loop to stop between two events. The second stops it wherever it is."""
        if threading.current_thread() is not threading.main_thread() or not callable(signal.getsignal(signal.SIGINT)):
            yield
            return

        def interrupt(*_: object) -> None:
            self._is_interrupted = True
            signal.signal(signal.SIGINT, earlier)

        earlier = signal.signal(signal.SIGINT, interrupt)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, earlier)
