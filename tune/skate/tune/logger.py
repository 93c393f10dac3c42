"""Callbacks that log, and a readable form of a result."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from skate._common.packages import require
from skate.train._metrics import to_json
from skate.tune.callback import Callback
from skate.tune.experiment.trial import Trial

__all__ = [
    "DEFAULT_LOGGERS",
    "CSVLoggerCallback",
    "JsonLoggerCallback",
    "Logger",
    "LoggerCallback",
    "TBXLoggerCallback",
    "pretty_print",
]


class LoggerCallback(Callback):
    """A callback whose hooks are about one trial each."""

    def log_trial_start(self, trial: Trial) -> None: ...

    def log_trial_restore(self, trial: Trial) -> None: ...

    def log_trial_save(self, trial: Trial) -> None: ...

    def log_trial_result(self, iteration: int, trial: Trial, result: dict[str, Any]) -> None: ...

    def log_trial_end(self, trial: Trial, failed: bool = False) -> None: ...

    def on_trial_start(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self.log_trial_start(trial)

    def on_trial_restore(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self.log_trial_restore(trial)

    def on_trial_save(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self.log_trial_save(trial)

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict[str, Any], **info: Any
    ) -> None:
        self.log_trial_result(iteration, trial, result)

    def on_trial_complete(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self.log_trial_end(trial, failed=False)

    def on_trial_error(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self.log_trial_end(trial, failed=True)


class JsonLoggerCallback(LoggerCallback):
    """Adds nothing, since `result.json` is always written."""


class CSVLoggerCallback(LoggerCallback):
    """Adds nothing, since `progress.csv` is always written."""


class TBXLoggerCallback(LoggerCallback):
    """Adds nothing, since TensorBoard's events are always written."""


class Logger:
    """The older kind, for `tune.run(loggers=[...])`. Each trial gets an instance."""

    def __init__(self, config: dict[str, Any], logdir: str, trial: Trial | None = None) -> None:
        self.config, self.logdir, self.trial = config, logdir, trial
        self._init()

    def _init(self) -> None: ...

    def on_result(self, result: dict[str, Any]) -> None: ...

    def flush(self) -> None: ...

    def close(self) -> None: ...


DEFAULT_LOGGERS: tuple[type[Logger], ...] = ()
"""Empty, since Ray's default files are always written."""


class _Loggers(LoggerCallback):
    def __init__(self, classes: Sequence[type[Logger]]) -> None:
        self._classes = classes
        self._open: dict[Trial, list[Logger]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Loggers, (self._classes,)

    def log_trial_start(self, trial: Trial) -> None:
        if trial not in self._open:
            self._open[trial] = [cls(trial.config, trial.path, trial) for cls in self._classes]

    def log_trial_result(self, iteration: int, trial: Trial, result: dict[str, Any]) -> None:
        for logger in self._open[trial]:
            logger.on_result(result)

    def log_trial_end(self, trial: Trial, failed: bool = False) -> None:
        for logger in self._open.pop(trial, ()):
            logger.close()

    def on_experiment_end(self, trials: list[Trial], **info: Any) -> None:
        for trial in list(self._open):
            self.log_trial_end(trial)


def pretty_print(result: Mapping[str, Any], exclude: Collection[str] | None = None) -> str:
    """A result as YAML, without its config."""
    hidden = {"config", "hist_stats", *(exclude or ())}
    shown = {key: value for key, value in result.items() if key not in hidden and value is not None}
    return str(require("yaml", "tune").safe_dump(json.loads(to_json(shown)), default_flow_style=False))
