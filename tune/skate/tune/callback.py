"""Hooks that run in the process that called `fit`."""

from __future__ import annotations

from typing import Any

from skate.train import Checkpoint
from skate.tune.experiment.trial import Trial

__all__ = ["Callback"]


class Callback:
    """Each hook is called with keyword arguments, once its event is recorded. An exception ends the experiment.

    `iteration` counts the turns of the experiment's loop, and `trials` lists every trial so far.
    """

    def setup(self, **info: Any) -> None:
        """Before the first trial, with `stop`, `num_samples` and `total_num_samples`."""

    def on_step_begin(self, iteration: int, trials: list[Trial], **info: Any) -> None: ...

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None: ...

    def on_trial_start(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """Also after each pause or failure."""

    def on_trial_restore(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """After `on_trial_start`, if the trial goes on from a checkpoint."""

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict[str, Any], **info: Any
    ) -> None: ...

    def on_trial_save(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None: ...

    def on_checkpoint(
        self, iteration: int, trials: list[Trial], trial: Trial, checkpoint: Checkpoint, **info: Any
    ) -> None: ...

    def on_trial_complete(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None: ...

    def on_trial_recover(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """A trial has failed, and will be retried."""

    def on_trial_error(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """A trial has failed for good."""

    def on_experiment_end(self, trials: list[Trial], **info: Any) -> None: ...

    def get_state(self) -> dict[str, Any] | None:
        """What `set_state` is to be given when the experiment is restored."""
        return None

    def set_state(self, state: dict[str, Any]) -> None: ...
