"""Lets programs import Skate under Ray's names. Nothing outside this package imports it statically."""

from __future__ import annotations

import os
import sys

import skate
from skate._compat import finder

__all__ = ["alias_ray"]

_ENABLED = "SKATE_ALIAS_RAY"
"""The workers of a driver that has this variable call `alias_ray` as they start."""


def alias_ray() -> None:
    """Make `import ray` give Skate: here, in workers, and in the Python subprocesses of either.

    Call it before `import ray` and before `skate.init()`. Calling it again does no harm.
    """
    loaded = sys.modules.get("ray")
    if loaded is not None and getattr(loaded, "__file__", None) != finder.PROXY_FILE:
        raise RuntimeError(
            f"Cannot make `ray` stand for Skate, because {loaded!r} has been imported already. "
            "Restart Python, or the notebook's kernel, and call skate.alias_ray() before `import ray`."
        )
    if skate.is_initialized() and os.environ.get(_ENABLED) != "1":
        raise RuntimeError(
            "Cannot make `ray` stand for Skate in workers that have started already. "
            "Call skate.alias_ray() before skate.init(), or call skate.shutdown() first."
        )
    finder.install()
    if finder.PROXY_PATH not in sys.path:
        sys.path.insert(1, finder.PROXY_PATH)  # a child of `multiprocessing` takes this list in place of its own
    os.environ[_ENABLED] = "1"
    search_path = os.environ.get("PYTHONPATH", "")
    if finder.PROXY_PATH not in search_path.split(os.pathsep):
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [finder.PROXY_PATH, search_path]))
