"""Hyperparameter search that can always be resumed. Importing this package loads no torch."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from skate.train import (
    Checkpoint,
    CheckpointConfig,
    FailureConfig,
    Result,
    RunConfig,
    SyncConfig,
    get_checkpoint,
    get_context,
)
from skate.train import TrainContext as TuneContext
from skate.tune._reporting import (
    checkpoint_dir,
    get_trial_dir,
    get_trial_id,
    get_trial_name,
    get_trial_resources,
    is_session_enabled,
    report,
)
from skate.tune._wrappers import with_parameters, with_resources
from skate.tune.error import TuneError
from skate.tune.execution.placement_groups import PlacementGroupFactory
from skate.tune.registry import register_env, register_trainable
from skate.tune.trainable import Trainable

__all__ = [
    "CLIReporter",
    "Callback",
    "Checkpoint",
    "CheckpointConfig",
    "ExperimentAnalysis",
    "FailureConfig",
    "JupyterNotebookReporter",
    "PlacementGroupFactory",
    "ProgressReporter",
    "Result",
    "ResultGrid",
    "RunConfig",
    "Stopper",
    "SyncConfig",
    "Trainable",
    "TuneConfig",
    "TuneContext",
    "TuneError",
    "Tuner",
    "checkpoint_dir",
    "choice",
    "get_checkpoint",
    "get_context",
    "get_trial_dir",
    "get_trial_id",
    "get_trial_name",
    "get_trial_resources",
    "grid_search",
    "is_session_enabled",
    "lograndint",
    "loguniform",
    "qlograndint",
    "qloguniform",
    "qrandint",
    "qrandn",
    "quniform",
    "randint",
    "randn",
    "register_env",
    "register_trainable",
    "report",
    "run",
    "sample_from",
    "uniform",
    "with_parameters",
    "with_resources",
]

_HOMES = {
    "CLIReporter": "progress_reporter",
    "Callback": "callback",
    "ExperimentAnalysis": "analysis",
    "JupyterNotebookReporter": "progress_reporter",
    "ProgressReporter": "progress_reporter",
    "ResultGrid": "result_grid",
    "Stopper": "stopper",
    "TuneConfig": "tune_config",
    "Tuner": "tuner",
    "run": "_run",
}
_SUBMODULES = (
    "analysis callback experiment integration logger progress_reporter result result_grid sample schedulers search "  # noqa: SIM905
    "stopper suggest tune_config tuner".split()
)

if TYPE_CHECKING:
    from skate.tune._run import run
    from skate.tune.analysis import ExperimentAnalysis
    from skate.tune.callback import Callback
    from skate.tune.progress_reporter import CLIReporter, JupyterNotebookReporter, ProgressReporter
    from skate.tune.result_grid import ResultGrid
    from skate.tune.search.sample import (
        choice,
        grid_search,
        lograndint,
        loguniform,
        qlograndint,
        qloguniform,
        qrandint,
        qrandn,
        quniform,
        randint,
        randn,
        sample_from,
        uniform,
    )
    from skate.tune.stopper import Stopper
    from skate.tune.tune_config import TuneConfig
    from skate.tune.tuner import Tuner
else:

    def __getattr__(name: str) -> Any:
        """Load the driver's side on first use, since each trial's process imports this package."""
        if name in _SUBMODULES:
            return importlib.import_module(f"skate.tune.{name}")
        if name in __all__:
            return getattr(importlib.import_module(f"skate.tune.{_HOMES.get(name, 'search.sample')}"), name)
        raise AttributeError(f"module 'skate.tune' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
