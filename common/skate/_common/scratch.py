"""Where temporary files go, so that a worker that is killed leaves none."""

from __future__ import annotations

import functools
import os
import tempfile
from typing import Any


def scratch_dir() -> str | None:
    """The `dir` for `tempfile`. In a worker of Skate's it is a folder that is removed after the worker."""
    if folder := os.environ.get("_SKATE_SCRATCH_DIR"):
        os.makedirs(folder, exist_ok=True)
    return folder or None


@functools.cache
def adopt_temporary_directories() -> None:
    """Put each `TemporaryDirectory` that this worker makes from now on into its scratch folder.

    Changing `tempfile.tempdir` would also take what `mkdtemp` makes, which a program may mean to outlive the worker.
    """
    if scratch_dir() is None:
        return
    original: Any = tempfile.TemporaryDirectory.__init__

    @functools.wraps(original)
    def initialize(self: Any, suffix: Any = None, prefix: Any = None, dir: Any = None, *args: Any, **more: Any) -> None:
        is_text = not (isinstance(suffix, bytes) or isinstance(prefix, bytes))
        if dir is None and is_text and more.get("delete", True) and tempfile.gettempdir() == default:
            dir = scratch_dir()
        original(self, suffix, prefix, dir, *args, **more)

    default = tempfile.gettempdir()
    tempfile.TemporaryDirectory.__init__ = initialize  # type: ignore[method-assign]
