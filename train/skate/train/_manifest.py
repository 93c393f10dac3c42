"""A run's manifest. A checkpoint counts from the moment that it is listed here."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any

from skate._common.checks import check_folder_name
from skate.train._metrics import to_json
from skate.train._storage import Folder

FILE = "run.json"
FORMAT_VERSION = 1


@dataclass
class Entry:
    name: str
    metrics: dict[str, Any]
    report: int
    """How many reports the run had made, with this checkpoint's."""


@dataclass
class Manifest:
    settings: dict[str, Any]
    """What must stay the same for the run to go on."""
    options: dict[str, Any]
    """What may change, as it last was. Its `inputs` may not while it has `is_complete`."""
    status: str = "running"
    checkpoints: list[Entry] = field(default_factory=list)
    """Oldest first."""
    checkpoints_made: int = 0
    discarded: list[str] = field(default_factory=list)
    """Checkpoints that no longer count, and whose folders may not have been deleted yet."""
    metrics: dict[str, Any] | None = None
    """The last report when this was written."""

    @staticmethod
    def read(folder: Folder) -> Manifest | None:
        if not folder.exists(FILE):
            return None
        try:
            stored = json.loads(folder.read(FILE))
            if (version := stored.pop("format_version")) > FORMAT_VERSION:
                raise RuntimeError(
                    f"{folder / FILE} has format version {version}, and this Skate reads up to {FORMAT_VERSION}. "
                    "Upgrade Skate."
                )
            manifest = Manifest(**stored | {"checkpoints": [Entry(**entry) for entry in stored["checkpoints"]]})
            for name in [*manifest.discarded, *(entry.name for entry in manifest.checkpoints)]:
                check_folder_name("A checkpoint's name", name)
            return manifest
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(
                f"{folder / FILE} is not the manifest of a Skate run ({error!r}). Restore it, or use another name."
            ) from None

    def write(self, folder: Folder) -> None:
        entries = [vars(entry) for entry in self.checkpoints]
        folder.write(FILE, to_json({"format_version": FORMAT_VERSION, **vars(self), "checkpoints": entries}).encode())
