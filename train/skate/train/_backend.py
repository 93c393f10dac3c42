"""What a framework supplies to a group of workers."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from types import FrameType
from typing import Any, Protocol

from skate.train._lockstep import Progress
from skate.train._seats import Seat


class UnusableSetup(ValueError):
    """The group cannot start as it was configured, and a restart would not help."""


class Backend(Protocol):
    """It is made in the driver without importing the framework, and each rank gets a copy."""

    package: str
    """The framework's."""
    spins: bool
    """Whether a rank that waits for its peers keeps a CPU busy."""

    def load(self) -> None:
        """On every rank: import the framework."""

    def open_rendezvous(self, seat: Seat) -> Any:
        """On rank 0: return what the ranks need to find each other."""

    def join(self, seat: Seat, rendezvous: Any) -> None:
        """On every rank at once, on the training thread."""

    def leave(self) -> None:
        """Undo `join`, in a process that outlives its group."""

    def progress(self) -> Progress:
        """On any thread."""

    def is_in_collective(self, frame: FrameType) -> bool:
        """Whether a thread whose innermost frame this is may be waiting for peers."""

    def is_peer_failure(self, error: BaseException) -> bool:
        """Whether the error may only be the echo of another rank's trouble."""

    def sample_weights(self) -> Any:
        """On a rank, at each report and when its function returns: a little of what it has trained."""

    def find_drift(self, samples: Sequence[Any], files: Sequence[Collection[str] | None] | None) -> str | None:
        """In the driver: an error's text, if the ranks' samples show that each trains a model of its own by mistake.

        `files` has the names in each rank's checkpoint, or None for a rank without one. It is None when the run ends.
        """
