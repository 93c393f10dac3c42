"""What the driver and a trial's process tell each other."""

from __future__ import annotations

from typing import Any, NamedTuple

from skate.train import Checkpoint, TrainContext
from skate.train._delivery import Parcel
from skate.tune._artifacts import Shipment, WorkingFolder


class Greeting(NamedTuple):
    sees_storage: bool
    folder: WorkingFolder | None
    """Where the trial will run, unless that is its folder in the storage."""


class Assignment(NamedTuple):
    context: TrainContext
    config: dict[str, Any]
    dirname: str
    checkpoint: Checkpoint | Parcel | None
    counters: dict[str, Any]
    """The iteration and time of that checkpoint."""
    checkpoints_made: int
    earlier_files: Parcel | list[str]
    """What to put in its working folder."""


class Saved(NamedTuple):
    name: str
    parcel: Parcel


class Step(NamedTuple):
    """Any of these may be missing: a function can end without a report, and a class can be asked only to save."""

    result: dict[str, Any] | None = None
    saved: Saved | None = None
    is_last: bool = False
    edits: dict[str, Any] | None = None
    """What the function had changed in its config by the time of this report."""
    files: Shipment | None = None
