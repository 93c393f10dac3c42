"""Where temporary files go, so that a worker that is killed leaves none."""

from __future__ import annotations

import os


def scratch_dir() -> str | None:
    """The `dir` for `tempfile`. In a worker of Skate's it is a folder that is removed after the worker."""
    if folder := os.environ.get("_SKATE_SCRATCH_DIR"):
        os.makedirs(folder, exist_ok=True)
    return folder or None
