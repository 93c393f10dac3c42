"""The one way in which the engine cancels a task."""

from __future__ import annotations

from typing import Any

import ray


def cancel_unfinished(native: Any, **options: bool) -> None:
    """Ray aborts the caller if it is asked to cancel a task between storing its result and marking it finished."""
    if not ray.wait([native], timeout=0, fetch_local=False)[0]:
        ray.cancel(native, **options)
