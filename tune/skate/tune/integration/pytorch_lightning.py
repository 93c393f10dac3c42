"""Reports a Lightning `Trainer`'s logged metrics to Tune."""

from __future__ import annotations

import importlib.util
import logging
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from skate._common.checks import check_choice
from skate._common.packages import require
from skate._common.scratch import scratch_dir
from skate.train import Checkpoint, report

__all__ = ["TuneReportCallback", "TuneReportCheckpointCallback"]

logger = logging.getLogger("skate.tune")

# Lightning comes as two packages, and each one's Trainer accepts only its own kind of callback.
_PACKAGES = [
    name for name in ("lightning.pytorch", "pytorch_lightning") if importlib.util.find_spec(name.partition(".")[0])
]
_BASES = [require(name).Callback for name in _PACKAGES or ["lightning.pytorch"]]
_HOOKS = [name.removeprefix("on_") for name in vars(_BASES[0]) if name.startswith("on_") and "checkpoint" not in name]

Metrics = str | Sequence[str] | Mapping[str, str] | None


class TuneReportCheckpointCallback(*_BASES):  # type: ignore[misc]
    """`metrics` are names that the model logs, or a dict from the names to report to those. By default, all of them."""

    def __init__(
        self,
        metrics: Metrics = None,
        filename: str = "checkpoint",
        save_checkpoints: bool = True,
        on: str | Sequence[str] = "validation_end",
    ) -> None:
        self._on = [on] if isinstance(on, str) else list(on)
        for hook in self._on:
            check_choice("on", hook, _HOOKS)
        names = [metrics] if isinstance(metrics, str) else metrics or []
        self._metrics = dict(names) if isinstance(names, Mapping) else {name: name for name in names}
        self._filename, self._saves = filename, save_checkpoints

    def _report(self, trainer: Any) -> None:
        if trainer.sanity_checking:
            return
        logged = trainer.callback_metrics
        wanted = self._metrics or {name: name for name in logged}
        if missing := [name for name in wanted.values() if name not in logged]:
            logger.warning("Lightning has not logged %s. It has %s.", missing, sorted(logged))
        if not (metrics := {key: logged[name].item() for key, name in wanted.items() if name in logged}):
            return
        if not self._saves:
            report(metrics)
            return
        with tempfile.TemporaryDirectory(prefix="checkpoint-", dir=scratch_dir()) as folder:
            trainer.save_checkpoint(os.path.join(folder, self._filename))
            report(metrics, Checkpoint(folder))


def _handler(hook: str) -> Callable[..., None]:
    def handle(self: TuneReportCheckpointCallback, trainer: Any, *args: Any, **kwargs: Any) -> None:
        if hook in self._on:
            self._report(trainer)

    return handle


for _hook in _HOOKS:
    setattr(TuneReportCheckpointCallback, f"on_{_hook}", _handler(_hook))


class TuneReportCallback(TuneReportCheckpointCallback):
    """Reports without checkpoints."""

    def __init__(self, metrics: Metrics = None, on: str | Sequence[str] = "validation_end") -> None:
        super().__init__(metrics, save_checkpoints=False, on=on)
